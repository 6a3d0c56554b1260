//! A descriptor in reserve, so that a listener that has run out can still tell a peer so.

use std::fs::File;
use std::io;
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;

use crate::Doing;

/// One for all of a process's listeners.
static SPARE: Mutex<Option<File>> = Mutex::new(None);

/// A peer that a listener has accepted.
#[derive(Debug)]
pub struct Accepted<T> {
    /// Its socket.
    pub socket: T,
    /// If it took the spare descriptor, and so has to be refused: the reason.
    pub shortage: Option<io::Error>,
}

/// Sets the descriptor aside, unless that is done or there is none.
fn reserve_spare() {
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    *spare = spare.take().or_else(|| File::open("/").ok());
}

/// Calls `accept`, and if descriptors have run out, again with the spare one given up.
pub fn accept_with_spare<T>(
    accept: impl Fn() -> Result<T, Errno>,
) -> io::Result<Option<Accepted<T>>> {
    let give_up_spare = || SPARE.lock().unwrap_or_else(PoisonError::into_inner).take().is_some();
    let mut shortage = None;
    reserve_spare();
    loop {
        match accept() {
            Err(Errno::CONNABORTED | Errno::INTR) => {}
            Err(error @ (Errno::MFILE | Errno::NFILE)) if give_up_spare() => {
                shortage = Err::<(), _>(error).doing("take another connection").err();
            }
            Err(Errno::AGAIN) => {
                reserve_spare();
                return Ok(None);
            }
            socket => {
                return Ok(Some(Accepted { socket: socket.doing("accept a peer")?, shortage }));
            }
        }
    }
}
