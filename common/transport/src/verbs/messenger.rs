//! Requests one way and replies the other, packed into SENDs, for either end.
//!
//! A receive is posted for each credit, and posted again before anything that it brought is
//! answered. Each SEND holds at least one message, so the peer never finds the queue empty.
//!
//! The first SEND each way is a greeting of one full packet. The relay's probe and its answer go
//! behind them, so a queue does not open on a path that drops packets of the agreed MTU.

use std::sync::Arc;

use zcstore_protocol::Depth;
use zcstore_verbs::{
    Completion, Domain, Limits, PeerAccess, QueuePair, QueuePairConfig, WorkQueues,
};
use zerocopy::IntoBytes;

use super::notice::{LandingNotice, MAX_NOTICES, NOTICE_BYTES};
use super::path::PathSettings;
use crate::{Armed, Backlog, Error, Message, Result};

/// The most messages in one SEND. Each receive must have room for that many.
const PER_SEND: usize = 64;

/// Enough to keep any NIC busy. mlx5 reports eight times as many, but counts quarters of ours.
const MOST_SENDS: usize = 4096;

const GREETINGS: usize = 1;

/// What one end needs of its queue pair.
#[derive(Clone, Copy)]
pub struct Side {
    /// The most work requests that one transfer can need.
    pub longest_chain: usize,
    pub max_message: u32,
    pub peer_access: PeerAccess,
}

impl Side {
    /// A queue pair that is large enough for `depth`, as far as the device allows.
    pub fn config(self, port: u8, depth: Depth, limits: Limits) -> Result<QueuePairConfig> {
        let receives = depth.credits() + GREETINGS + MAX_NOTICES;
        // A transfer and a message for each request.
        let (least, wanted) = (self.longest_chain, self.longest_chain + 2 * receives);
        let [least, wanted] = [least, wanted].map(WorkQueues::sends_needed);
        let sends = wanted
            .min(least.max(MOST_SENDS))
            .min(limits.work_requests)
            .min(limits.completions.saturating_sub(receives));
        if receives > limits.work_requests || sends < least {
            let Limits { work_requests, completions, .. } = limits;
            return Err(Error::local(format_args!(
                "has an RDMA device with {work_requests} work requests a queue and {completions} \
                 completions, too few for a depth of {}; use a smaller one",
                depth.get()
            )));
        }
        let Self { max_message, peer_access, .. } = self;
        Ok(QueuePairConfig { port, pkey_index: 0, sends, receives, max_message, peer_access })
    }
}

pub struct Messenger<Out, In> {
    pub work: WorkQueues,
    /// Where it leads, for errors.
    pub path: String,
    pub inbox: Backlog<In>,
    outbox: Backlog<Out>,
    notices_in: Backlog<LandingNotice>,
    notices_out: Backlog<LandingNotice>,
    arrivals: Vec<Completion>,
    unpacked: Box<[In]>,
    receive_bytes: u32,
    /// The buffer starts with a ring for what is sent; the receives' places follow it. The ring
    /// holds more than the credits allow to be undelivered, so it needs no completions to be reused.
    ring_bytes: u64,
    ring_position: u64,
    /// The last place in the buffer. What it holds does not matter.
    greeting_offset: u64,
    unsent_greeting: Option<u32>,
}

impl<Out: Message, In: Message> Messenger<Out, In> {
    pub fn new(
        domain: &Arc<Domain>,
        config: QueuePairConfig,
        depth: Depth,
        settings: &PathSettings,
    ) -> Result<Self> {
        let credits = depth.credits();
        let unpacked: Box<[In]> = vec![In::new_zeroed(); credits.min(PER_SEND)].into();
        let ring_bytes =
            (credits + 2 * unpacked.len()) * size_of::<Out>() + (MAX_NOTICES + 2) * NOTICE_BYTES;
        let (receives, receive_bytes) =
            (credits + MAX_NOTICES, unpacked.as_bytes().len().max(NOTICE_BYTES));

        let pair = QueuePair::new(domain, config)?;
        let (greeting_offset, greeting_bytes) =
            (ring_bytes + receives * receive_bytes, settings.mtu().bytes());
        let mut work = WorkQueues::new(pair, greeting_offset + greeting_bytes as usize)?;
        work.push_receive(greeting_offset as u64, greeting_bytes);
        for index in 0..receives {
            work.push_receive((ring_bytes + index * receive_bytes) as u64, receive_bytes as u32);
        }
        work.post()?;
        Ok(Self {
            work,
            path: settings.description.clone(),
            greeting_offset: greeting_offset as u64,
            unsent_greeting: Some(greeting_bytes),
            inbox: Backlog::new(credits),
            outbox: Backlog::new(credits),
            notices_in: Backlog::new(MAX_NOTICES),
            notices_out: Backlog::new(MAX_NOTICES),
            arrivals: Vec::with_capacity(config.receives),
            unpacked,
            receive_bytes: receive_bytes as u32,
            ring_bytes: ring_bytes as u64,
            ring_position: 0,
        })
    }

    /// Accepts as many of `messages` as there is room for, and returns how many.
    pub fn send(&mut self, messages: impl Iterator<Item = Out>) -> usize {
        self.outbox.fill(messages)
    }

    /// The message that was accepted last, unless it has been sent.
    pub fn last_unsent(&mut self) -> Option<&mut Out> {
        self.outbox.last_mut()
    }

    pub fn has_room(&self) -> bool {
        self.outbox.room() > 0
    }

    pub fn notify(&mut self, notice: LandingNotice) -> Result<()> {
        self.notices_out.admit(notice)
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<LandingNotice> {
        self.notices_in.pop()
    }

    fn can_send(&self) -> bool {
        self.outbox.len() + self.notices_out.len() > 0 && self.work.room() > 0
    }

    /// Posts everything.
    pub fn flush(&mut self) -> Result<()> {
        self.pack()?;
        Ok(self.work.post()?)
    }

    /// Adds the waiting messages to the chain, behind the work that is in it already.
    pub fn pack(&mut self) -> Result<()> {
        while self.can_send() {
            if let Some(bytes) = self.unsent_greeting.take() {
                self.work.push_send(self.greeting_offset, bytes);
                continue;
            }
            let Self { work, ring_position, ring_bytes, .. } = self;
            let mut send = |bytes: &[u8]| {
                if *ring_position + bytes.len() as u64 > *ring_bytes {
                    *ring_position = 0;
                }
                span(work, *ring_position, bytes.len())?.write(bytes);
                work.push_send(*ring_position, bytes.len() as u32);
                *ring_position += bytes.len() as u64;
                Ok::<_, Error>(())
            };
            match self.notices_out.pop() {
                Some(notice) => send(&notice.encode())?,
                None => drop(self.outbox.offer(|waiting| {
                    let messages = &waiting[..waiting.len().min(self.unpacked.len())];
                    send(messages.as_bytes()).map(|()| messages.len())
                })?),
            }
        }
        Ok(())
    }

    /// Takes completions, and unpacks the messages that have come. Returns whether there were any.
    pub fn progress(&mut self) -> Result<bool> {
        let polled = self.work.poll(|arrival| self.arrivals.push(arrival))?;
        let any = polled.map_err(|error| {
            Error::Unreachable(format!(
                "cannot be reached by RDMA on the path {}: {error}",
                self.path
            ))
        })?;
        for Completion { offset, bytes } in self.arrivals.drain(..) {
            if offset == self.greeting_offset {
                continue;
            }
            let received = span(&self.work, offset, bytes)?;
            if bytes == NOTICE_BYTES {
                let mut notice = [0; NOTICE_BYTES];
                received.read(&mut notice);
                self.notices_in.admit(LandingNotice::decode(notice)?)?;
            } else {
                self.inbox.unpack(received, &mut self.unpacked)?;
            }
            self.work.push_receive(offset, self.receive_bytes);
        }
        Ok(any)
    }

    pub fn arm(&mut self) -> Result<Armed> {
        self.work.arm()?;
        let is_busy =
            self.progress()? || self.inbox.len() + self.notices_in.len() > 0 || self.can_send();
        Ok(if is_busy { Armed::Busy } else { Armed::Yes })
    }
}

fn span(work: &WorkQueues, offset: u64, bytes: usize) -> Result<zcstore_os::Span<'_>> {
    work.buffer()
        .span(offset, bytes)
        .ok_or_else(|| Error::local("lost its place in a message buffer"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_pair_is_clamped_to_the_device_or_refused() {
        let config = |depth, work_requests, completions| {
            let limits = Limits { work_requests, completions, reads_issued: 1, reads_served: 1 };
            let config =
                Side { longest_chain: 2, max_message: 1 << 20, peer_access: PeerAccess::None }
                    .config(1, Depth::new(depth).unwrap(), limits);
            config.map(|config| (config.sends, config.receives)).map_err(|error| error.to_string())
        };
        assert_eq!(config(128, 16_384, 16_384), Ok((302, 134)));
        assert_eq!(config(4096, 32_768, 1 << 22), Ok((4096, 4102)));
        assert_eq!(config(128, 200, 16_384), Ok((200, 134)));
        assert_eq!(config(128, 16_384, 200), Ok((66, 134)));
        assert!(config(128, 128, 16_384).unwrap_err().contains("too few for a depth of 128"));
        assert!(config(128, 16_384, 150).is_err());
    }
}
