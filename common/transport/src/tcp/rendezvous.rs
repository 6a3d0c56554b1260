//! Brings a stream that has arrived at the target's port to the queue that is waiting for it.

use std::collections::HashMap;

use std::net::{IpAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{DupFlags, dup3};
use zcstore_os::{Doing, host};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::record::Secret;
use crate::{Error, Result};

/// Names a waiting queue. It is random, is given only to that queue's relay, and works once.
pub type Token = [u8; 16];

/// The target's address for a queue whose stream is encrypted. Otherwise it is only the token.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Invitation {
    pub token: Token,
    pub secret: Secret,
}

/// A stream must come from the address that its queue's control link came from.
type Place = (Token, IpAddr);

#[derive(Clone, Debug, Default)]
pub struct Rendezvous(Arc<Mutex<HashMap<Place, Slot>>>);

/// The descriptor is a placeholder until the stream replaces it, so a queue that has been granted
/// cannot fail for want of one.
#[derive(Debug)]
struct Slot {
    descriptor: OwnedFd,
    has_arrived: bool,
}

/// One queue's place, given up when dropped.
#[derive(Debug)]
pub struct ExpectedStream {
    place: Place,
    rendezvous: Rendezvous,
}

impl Rendezvous {
    pub fn expect(&self, relay: IpAddr) -> Result<ExpectedStream> {
        let place = (host::random()?, relay);
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC).doing("take a data stream")?;
        self.places().insert(place, Slot { descriptor, has_arrived: false });
        Ok(ExpectedStream { place, rendezvous: self.clone() })
    }

    /// Gives a stream to its queue.
    pub fn deliver(&self, token: Token, stream: &TcpStream) -> Result<()> {
        let peer = stream.peer_addr().map_err(|_| Error::Closed)?.ip().to_canonical();
        let mut places = self.places();
        let Some(slot) = places.get_mut(&(token, peer)).filter(|slot| !slot.has_arrived) else {
            return Err(Error::peer("opened a data stream that no queue is waiting for"));
        };
        dup3(stream, &mut slot.descriptor, DupFlags::CLOEXEC).doing("take a data stream")?;
        slot.has_arrived = true;
        Ok(())
    }

    fn places(&self) -> MutexGuard<'_, HashMap<Place, Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ExpectedStream {
    pub fn token(&self) -> Token {
        self.place.0
    }

    /// The stream, once it has come.
    pub fn take(&self) -> Option<TcpStream> {
        let mut places = self.rendezvous.places();
        places.get(&self.place).filter(|slot| slot.has_arrived)?;
        Some(places.remove(&self.place)?.descriptor.into())
    }
}

impl Drop for ExpectedStream {
    fn drop(&mut self) {
        self.rendezvous.places().remove(&self.place);
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_stream_needs_the_token_and_the_address_and_is_taken_once() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let rendezvous = Rendezvous::default();
        let [here, elsewhere] = [1, 2].map(|it| rendezvous.expect([127, 0, 0, it].into()).unwrap());
        let tokens = [[0; 16], elsewhere.token(), here.token(), here.token()];
        let taken = tokens.map(|token| rendezvous.deliver(token, &stream).is_ok());
        assert_eq!(taken, [false, false, true, false]);
        assert!(here.take().is_some() && elsewhere.take().is_none());
    }
}
