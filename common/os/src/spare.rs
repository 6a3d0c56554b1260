//! A descriptor in reserve, so that a listener that has run out can still tell a peer so.

use std::fs::File;
use std::io;

use rustix::io::Errno;

use crate::Doing;

/// Holds a place in the descriptor table.
#[derive(Debug)]
pub struct Spare(Option<File>);

/// A peer that a listener has accepted.
#[derive(Debug)]
pub struct Accepted<T> {
    /// Its socket.
    pub socket: T,
    /// If it took the spare descriptor, and so has to be refused: the reason.
    pub shortage: Option<io::Error>,
}

impl Default for Spare {
    fn default() -> Self {
        Self(File::open("/").ok())
    }
}

impl Spare {
    /// Calls `accept`, and if descriptors have run out, again with the spare given up.
    pub fn accept<T>(
        &mut self,
        accept: impl Fn() -> Result<T, Errno>,
    ) -> io::Result<Option<Accepted<T>>> {
        let mut shortage = None;
        let accepted = loop {
            if self.0.is_none() && shortage.is_none() {
                *self = Self::default();
            }
            match accept() {
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error @ (Errno::MFILE | Errno::NFILE)) if self.0.take().is_some() => {
                    shortage = Err::<(), _>(error).doing("take another connection").err();
                }
                accepted => break accepted,
            }
        };
        match accepted {
            Err(Errno::AGAIN) => {
                self.0 = self.0.take().or_else(|| Self::default().0);
                Ok(None)
            }
            socket => Ok(Some(Accepted { socket: socket.doing("accept a peer")?, shortage })),
        }
    }
}
