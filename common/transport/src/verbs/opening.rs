//! A queue pair's life from its creation to its end.

use std::io;
use std::task::Poll;
use std::thread::JoinHandle;

use zcstore_os::spawn_thread;
use zcstore_protocol::control::Blob;
use zcstore_verbs::Path;

use super::messenger::Messenger;
use crate::{Error, Message, Result};

pub struct Opening<Out, In> {
    state: State<Out, In>,
    pub address: Blob,
}

enum State<Out, In> {
    Created(Messenger<Out, In>),
    /// Connecting waits for the network, so it has a thread of its own and holds up no other queue.
    Connecting(JoinHandle<Result<Messenger<Out, In>>>),
    Open(Messenger<Out, In>),
    /// Destroying waits for the firmware, so it has one too.
    Closing(JoinHandle<()>),
    Closed,
}

impl<Out: Message, In: Message> Opening<Out, In> {
    pub fn new(messenger: Messenger<Out, In>, address: Blob) -> Self {
        Self { state: State::Created(messenger), address }
    }

    pub fn connect(&mut self, path: Path) -> Result<()> {
        let State::Created(messenger) = std::mem::replace(&mut self.state, State::Closed) else {
            return Err(Error::local("connected a queue pair twice"));
        };
        let connect = move || match messenger.work.pair().connect(&path) {
            Ok(()) => Ok(messenger),
            Err(error) => Err(unreachable_peer(&error, &messenger.path)),
        };
        self.state = State::Connecting(spawn_thread("connector", connect)?);
        Ok(())
    }

    pub fn poll_open(&mut self) -> Poll<Result<()>> {
        if matches!(&self.state, State::Connecting(thread) if thread.is_finished())
            && let State::Connecting(thread) = std::mem::replace(&mut self.state, State::Closed)
        {
            self.state =
                State::Open(thread.join().map_err(|_| Error::local("could not connect"))??);
        }
        match self.state {
            State::Created(_) | State::Connecting(_) => Poll::Pending,
            State::Open(_) => Poll::Ready(Ok(())),
            State::Closing(_) | State::Closed => Poll::Ready(Err(Error::Closed)),
        }
    }

    pub fn get(&self) -> Option<&Messenger<Out, In>> {
        if let State::Open(messenger) = &self.state { Some(messenger) } else { None }
    }

    #[inline]
    pub fn open(&mut self) -> Result<&mut Messenger<Out, In>> {
        if let State::Open(messenger) = &mut self.state {
            Ok(messenger)
        } else {
            Err(Error::Closed)
        }
    }

    /// Destroys the queue pair. That needs no completion, so it also works with a dead peer.
    pub fn poll_close(&mut self) -> Poll<()> {
        self.state = match std::mem::replace(&mut self.state, State::Closed) {
            State::Closed => return Poll::Ready(()),
            State::Closing(thread) if thread.is_finished() => return Poll::Ready(()),
            State::Closing(thread) => State::Closing(thread),
            State::Connecting(thread) if !thread.is_finished() => State::Connecting(thread),
            // If no thread can be had, the closure is dropped here, and the queue pair with it.
            live => {
                let thread = spawn_thread("closer", || drop(live));
                thread.map_or(State::Closed, State::Closing)
            }
        };
        Poll::Pending
    }
}

fn unreachable_peer(error: &io::Error, path: &str) -> Error {
    Error::local(format_args!(
        "{error}, on the path {path}; check that the two addresses can ping each other, or choose \
         others with --device and --gid-index"
    ))
}
