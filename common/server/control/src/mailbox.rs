//! How other threads hand something to a control thread.

use std::io;
use std::sync::mpsc;

use zcstore_os::{Event, Waker};

/// The control thread's end.
#[derive(Debug)]
pub struct Mailbox<T> {
    messages: mpsc::Receiver<T>,
    sender: Sender<T>,
}

/// Any other thread's end.
#[derive(Debug)]
pub struct Sender<T>(mpsc::Sender<T>, Waker);

impl<T> Mailbox<T> {
    /// An empty one.
    pub fn new() -> io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        Ok(Self { messages, sender: Sender(sender, Waker::new()?) })
    }

    /// A way to send to it.
    pub fn sender(&self) -> Sender<T> {
        self.sender.clone()
    }

    /// The oldest message.
    pub fn receive(&self) -> Option<T> {
        self.messages.try_recv().ok()
    }

    /// Signals when there are messages.
    pub fn event(&self) -> Event<'_> {
        self.sender.1.event()
    }
}

impl<T> Sender<T> {
    /// Sends a message. If the mailbox has gone, the message is dropped.
    pub fn send(&self, message: T) {
        let _ = self.0.send(message);
        self.1.wake();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1.clone())
    }
}
