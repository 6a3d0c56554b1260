//! One queue of a host.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;

use super::{Command, Digests, Pdu};
use crate::PATIENCE;

/// Longer data waits for an R2T, and is then sent in parts of this size.
const IN_CAPSULE_BYTES: usize = 8192;
const PART_BYTES: usize = 100 << 10;

/// How a command has ended.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Its id.
    pub id: u16,
    /// 0 for success.
    pub status: u16,
    /// Whether the host is free to send it again.
    pub may_retry: bool,
    /// Dwords 0 and 1.
    pub result: u64,
    /// What has come for it.
    pub data: Vec<u8>,
}

/// A stream, and the commands that are under way on it.
pub struct Queue {
    input: Box<dyn Read + Send>,
    output: Box<dyn Write + Send>,
    /// Those of its PDUs.
    pub digests: Digests,
    received: Vec<u8>,
    /// By id: the data that has yet to be sent, or that has come.
    data: BTreeMap<u16, Vec<u8>>,
}

impl Queue {
    /// A TCP stream on which nothing has been sent yet.
    pub fn dial(address: &str, digests: Digests) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self::on(stream.try_clone().unwrap(), stream, digests)
    }

    /// The same on any stream.
    pub fn on(
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
        digests: Digests,
    ) -> Self {
        Self {
            input: Box::new(input),
            output: Box::new(output),
            digests,
            received: Vec::new(),
            data: BTreeMap::new(),
        }
    }

    /// Exchanges the first PDUs. `None` if the target hangs up.
    pub fn greet(mut self) -> Option<Self> {
        self.send(&self.digests.greeting());
        assert!(matches!(self.next_pdu()?, Pdu::Greeting));
        Some(self)
    }

    /// Sends any bytes. If the target has hung up, the next read shows that.
    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.output.write_all(bytes).and_then(|()| self.output.flush());
    }

    /// `None` once the target has hung up.
    #[track_caller]
    pub fn next_pdu(&mut self) -> Option<Pdu> {
        loop {
            if let Some(pdu) = self.digests.take(&mut self.received) {
                return Some(pdu);
            }
            let mut buffer = [0; 64 << 10];
            match self.input.read(&mut buffer) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    panic!("the target is silent")
                }
                Ok(0) | Err(_) => return None,
                Ok(bytes) => self.received.extend(&buffer[..bytes]),
            }
        }
    }

    /// Sends a command, with its data if that is short.
    pub fn submit(&mut self, command: &Command, id: u16) {
        let is_short = command.data.len() <= IN_CAPSULE_BYTES;
        self.data.insert(id, if is_short { Vec::new() } else { command.data.clone() });
        self.send(&self.digests.capsule(command, id, is_short));
    }

    /// Waits for any command to end. `None` once the target has hung up.
    #[track_caller]
    pub fn finish(&mut self) -> Option<Outcome> {
        loop {
            match self.next_pdu()? {
                Pdu::Response { id, status, may_retry, result, .. } => {
                    let data = self.data.remove(&id).unwrap_or_default();
                    return Some(Outcome { id, status, may_retry, result, data });
                }
                Pdu::Data { id, data, is_success: true } => {
                    return Some(Outcome { id, data, ..Outcome::default() });
                }
                Pdu::Data { id, data, .. } => _ = self.data.insert(id, data),
                Pdu::ReadyToTransfer { id, tag, bytes } => {
                    let data = self.data.remove(&id).unwrap();
                    assert_eq!(data.len(), bytes);
                    for (index, part) in data.chunks(PART_BYTES).enumerate() {
                        self.send(&self.digests.data(id, tag, index * PART_BYTES, part));
                    }
                }
                Pdu::Termination(_) => return None,
                Pdu::Greeting => panic!("the target has greeted twice"),
            }
        }
    }

    /// Runs one command.
    #[track_caller]
    pub fn call(&mut self, command: &Command) -> Option<Outcome> {
        self.submit(command, 0);
        self.finish()
    }

    /// Runs one that has to succeed.
    #[track_caller]
    pub fn expect(&mut self, command: &Command) -> Outcome {
        let outcome = self.call(command).expect("the target has hung up");
        assert_eq!(outcome.status, 0, "{:#x}", outcome.status);
        outcome
    }

    /// Runs one, and returns its status.
    #[track_caller]
    pub fn status_of(&mut self, command: &Command) -> u16 {
        self.call(command).expect("the target has hung up").status
    }
}
