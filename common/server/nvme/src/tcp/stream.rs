//! The bytes under a TCP wire. A host's first byte tells whether they are under TLS.

use std::io::{self, ErrorKind};
use std::iter::once;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use rustix::io::ioctl_fionread;
use zcstore_openssl::TlsServer;
use zcstore_os::{Event, Span, Splicer, receive_spans, send_spans, widen_receive_buffer};
use zcstore_transport::{Error, Result};

use crate::auth::{Hosts, TlsIdentity};
use crate::nqn::Nqn;

/// A ClientHello starts with this, and no PDU does.
const TLS_HANDSHAKE: u8 = 0x16;

/// A connected stream that never blocks. A call returns how many bytes it has moved, which is 0 if
/// it would have blocked.
pub trait Stream: Send {
    /// Fills `first`, and then `second`. The end of the stream is an error.
    fn receive(&mut self, first: Option<Span<'_>>, second: &mut [u8]) -> Result<usize>;

    /// How much the next [`Self::receive`] is sure to bring, if there is room.
    fn waiting_bytes(&self) -> usize {
        0
    }

    /// Sends `spans`, less their first `skip` bytes.
    fn send(&mut self, spans: &mut dyn Iterator<Item = Span<'_>>, skip: usize) -> Result<usize>;

    /// The same for a copy of `head` and then pages that it may read until the host has them.
    fn send_by_reference(
        &mut self,
        head: &mut [u8],
        pages: Span<'_>,
        skip: usize,
    ) -> Result<usize> {
        self.send(&mut [head.into(), pages].into_iter(), skip)
    }

    /// The host whose TLS key it has proved.
    fn tls_host(&self) -> Option<&Nqn> {
        None
    }

    /// Lets more be on its way.
    fn widen(&mut self) {}

    /// Signals when bytes have come, or there is room again.
    fn event(&self) -> Option<Event<'_>>;

    /// Ends it in both directions.
    fn hang_up(&mut self);
}

pub struct Socket {
    /// Before the stream, whose descriptor it uses.
    layer: Layer,
    stream: TcpStream,
    /// Asked for at its first use, since each thread has its own.
    splicer: Option<Option<Arc<Splicer>>>,
}

enum Layer {
    Unknown(Arc<Hosts>),
    Clear,
    Tls(TlsServer, Option<Nqn>),
}

impl Socket {
    pub fn new(stream: TcpStream, hosts: Arc<Hosts>) -> Self {
        Self { layer: Layer::Unknown(hosts), stream, splicer: None }
    }

    fn choose_layer(&mut self, hosts: Arc<Hosts>) -> Result<()> {
        let mut first = [0];
        self.layer = match self.stream.peek(&mut first) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return Err(error.into()),
            Ok(_) if first != [TLS_HANDSHAKE] => Layer::Clear,
            Ok(_) if !hosts.has_tls() => {
                return Err(Error::Denied(
                    "asked for TLS, but no [[nvme_host]] has a key for it".into(),
                ));
            }
            Ok(_) => {
                let find_key = Box::new(move |identity: &[u8]| hosts.tls_key(identity));
                Layer::Tls(TlsServer::new(&self.stream, find_key).map_err(Error::Local)?, None)
            }
        };
        Ok(())
    }
}

impl Stream for Socket {
    fn receive(&mut self, first: Option<Span<'_>>, second: &mut [u8]) -> Result<usize> {
        if let Layer::Unknown(hosts) = &self.layer {
            self.choose_layer(hosts.clone())?;
        }
        match &mut self.layer {
            Layer::Unknown(_) => Ok(0),
            Layer::Clear => {
                match receive_spans(&self.stream, first.into_iter().chain(once(second.into())), 0)?
                {
                    Some(0) => Err(Error::Closed),
                    received => Ok(received.unwrap_or(0)),
                }
            }
            Layer::Tls(tls, host) => {
                let room = first.unwrap_or(second.into());
                let mut received = 0;
                while received < room.bytes() {
                    match tls.read(room.part(received..room.bytes())).map_err(tls_error)? {
                        0 => break,
                        bytes => received += bytes,
                    }
                }
                if received > 0 && host.is_none() {
                    let identity = tls.identity().and_then(|text| TlsIdentity::parse(&text));
                    let identity = identity.ok_or(Error::Denied("has no TLS key".into()))?;
                    *host = Some(identity.host);
                }
                Ok(received)
            }
        }
    }

    fn send(&mut self, spans: &mut dyn Iterator<Item = Span<'_>>, skip: usize) -> Result<usize> {
        let Layer::Tls(tls, _) = &mut self.layer else {
            return Ok(send_spans(&self.stream, spans, skip)?.unwrap_or(0));
        };
        // Under TLS, a wire sends only one buffer.
        let (Some(span), mut sent) = (spans.next(), skip) else { return Ok(0) };
        while sent < span.bytes() {
            match tls.write(span.part(sent..span.bytes())).map_err(tls_error)? {
                0 => break,
                bytes => sent += bytes,
            }
        }
        Ok(sent - skip)
    }

    fn send_by_reference(
        &mut self,
        head: &mut [u8],
        pages: Span<'_>,
        skip: usize,
    ) -> Result<usize> {
        match self.splicer.get_or_insert_with(Splicer::of_thread) {
            Some(splicer) => Ok(splicer.send(&self.stream, head, once(pages), skip)?.unwrap_or(0)),
            None => self.send(&mut [head.into(), pages].into_iter(), skip),
        }
    }

    fn waiting_bytes(&self) -> usize {
        match self.layer {
            Layer::Clear => ioctl_fionread(&self.stream).unwrap_or(0) as usize,
            _ => 0,
        }
    }

    fn tls_host(&self) -> Option<&Nqn> {
        if let Layer::Tls(_, host) = &self.layer { host.as_ref() } else { None }
    }

    fn widen(&mut self) {
        // Without it, a deep queue is only slower.
        let _ = widen_receive_buffer(&self.stream);
    }

    fn event(&self) -> Option<Event<'_>> {
        Some(Event::input_or_space(&self.stream))
    }

    fn hang_up(&mut self) {
        // It fails only if the stream has ended already.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

fn tls_error(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => Error::Closed,
        ErrorKind::PermissionDenied => Error::Denied(format!(
            "failed the TLS handshake ({error}); check that its NQN and its key are those of its \
             [[nvme_host]]"
        )),
        _ => error.into(),
    }
}
