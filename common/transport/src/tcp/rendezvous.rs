//! Brings a stream that has arrived at the target's port to the queue that is waiting for it.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_os::{Doing, host};

use crate::{Error, Result};

/// Names a waiting queue. It is random, is given only to that queue's relay, and works once.
pub type Token = [u8; 16];

/// A stream must come from the address that its queue's control link came from.
type Place = (Token, IpAddr);

#[derive(Clone, Debug, Default)]
pub struct Rendezvous(Arc<Mutex<HashMap<Place, Option<io::Result<TcpStream>>>>>);

/// One queue's place, given up when dropped.
#[derive(Debug)]
pub struct Appointment {
    place: Place,
    rendezvous: Rendezvous,
}

impl Rendezvous {
    pub fn expect(&self, relay: IpAddr) -> Result<Appointment> {
        let place = (host::random()?, relay);
        self.places().insert(place, None);
        Ok(Appointment { place, rendezvous: self.clone() })
    }

    /// Returns whether the queue has the stream. If not, it has been told of the shortage.
    pub fn deliver(
        &self,
        token: Token,
        stream: &TcpStream,
        shortage: Option<io::Error>,
    ) -> Result<bool> {
        let peer = stream.peer_addr().map_err(|_| Error::Closed)?.ip().to_canonical();
        let mut places = self.places();
        let Some(place @ None) = places.get_mut(&(token, peer)) else {
            return Err(Error::peer("opened a data stream that no queue is waiting for"));
        };
        *place = Some(shortage.map_or_else(|| stream.try_clone().doing("take a data stream"), Err));
        Ok(matches!(place, Some(Ok(_))))
    }

    fn places(&self) -> MutexGuard<'_, HashMap<Place, Option<io::Result<TcpStream>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Appointment {
    pub fn token(&self) -> Token {
        self.place.0
    }

    /// The stream, once it has come.
    pub fn take(&self) -> Option<Result<TcpStream>> {
        let mut places = self.rendezvous.places();
        places.get(&self.place)?.as_ref()?;
        Some(places.remove(&self.place)??.map_err(Error::Local))
    }
}

impl Drop for Appointment {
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
        let taken = tokens.map(|token| rendezvous.deliver(token, &stream, None).is_ok());
        assert_eq!(taken, [false, false, true, false]);
        assert!(here.take().is_some() && elsewhere.take().is_none());
    }
}
