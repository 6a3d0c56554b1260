//! How an administrator's thread has something done on a control thread.

use std::sync::{Arc, mpsc};

use crate::Sender;

/// Work for the control thread of a `Server`. It must not block.
pub type Command<Server> = Box<dyn FnOnce(&mut Server) + Send>;

/// The server has stopped, and has not run a command.
#[derive(Debug, thiserror::Error)]
#[error("the server is stopping")]
pub struct Stopped;

/// Any thread's way to a running `Server`.
pub struct Handle<Server>(Arc<dyn Fn(Command<Server>) + Send + Sync>);

impl<Server: 'static> Handle<Server> {
    /// One whose commands go to this mailbox, each in the message that `wrap` makes.
    pub fn new<Message: Send + 'static>(
        mailbox: Sender<Message>,
        wrap: fn(Command<Server>) -> Message,
    ) -> Self {
        Self(Arc::new(move |command| mailbox.send(wrap(command))))
    }

    /// Runs `command` on the control thread, and waits for its result.
    pub fn call<T: Send + 'static>(
        &self,
        command: impl FnOnce(&mut Server) -> T + Send + 'static,
    ) -> Result<T, Stopped> {
        let (reply, result) = mpsc::channel();
        self.0(Box::new(move |server| drop(reply.send(command(server)))));
        result.recv().map_err(|_| Stopped)
    }
}

impl<Server> Clone for Handle<Server> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
