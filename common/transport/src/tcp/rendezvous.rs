//! Brings a stream that has arrived at the target's port to the queue that is waiting for it.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zcstore_os::{Doing, host};

use crate::{Error, Result};

/// Names a waiting queue. It is random, is given only to that queue's relay, and works once.
pub type Token = [u8; 16];

#[derive(Clone, Debug, Default)]
pub struct Rendezvous(Arc<Mutex<HashMap<Token, Option<Result<TcpStream>>>>>);

/// One queue's place, given up when dropped.
#[derive(Debug)]
pub struct Appointment {
    pub token: Token,
    rendezvous: Rendezvous,
}

impl Rendezvous {
    pub fn expect(&self) -> Result<Appointment> {
        let token = host::random()?;
        self.places().insert(token, None);
        Ok(Appointment { token, rendezvous: self.clone() })
    }

    pub fn deliver(&self, token: Token, stream: &TcpStream) -> Result<()> {
        let mut places = self.places();
        let Some(place @ None) = places.get_mut(&token) else {
            return Err(Error::peer("opened a data stream that no queue is waiting for"));
        };
        *place = Some(stream.try_clone().doing("take a data stream").map_err(Error::Local));
        Ok(())
    }

    fn places(&self) -> MutexGuard<'_, HashMap<Token, Option<Result<TcpStream>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Appointment {
    /// The stream, once it has come.
    pub fn take(&self) -> Option<Result<TcpStream>> {
        let mut places = self.rendezvous.places();
        places.get(&self.token)?.as_ref()?;
        places.remove(&self.token)?
    }
}

impl Drop for Appointment {
    fn drop(&mut self) {
        self.rendezvous.places().remove(&self.token);
    }
}
