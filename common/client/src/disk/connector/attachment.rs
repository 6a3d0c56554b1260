//! The connector's work on a connection that has been admitted. It keeps the regions in step with
//! the disk's memory, and makes the calls that other threads ask for, one at a time.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use zcstore_os::Region;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Blob, Cause};
use zcstore_protocol::{Depth, QueueId, RegionId};

use super::channel::Channel;
use crate::disk::command::{Command, Parting, QueueCommand, Reply};
use crate::disk::core::Core;
use crate::disk::exclusion::Exclusion;
use crate::disk::lent_file::Borrowed;
use crate::disk::retry::is_loss;
use crate::disk::session::{Negotiated, Session};
use crate::disk::split::scratch_pool;
use crate::request::{Place, PoolId, PoolSize};
use crate::sync::lock;
use crate::{Buffer, Error};

/// What a region holds.
enum Contents {
    Scratch,
    Pool(PoolId),
    File(Weak<Borrowed>),
}

/// What the channel is taken for.
enum Task {
    Lend(Loan, RegionId, Vec<Buffer>),
    /// Without a pool, it takes back memory that the disk no longer has.
    Reclaim(RegionId, Option<(PoolId, Reply<()>)>),
    Ask(Reply<Answer>),
    AwaitAddress(Depth),
    OpenQueue(Reply<Blob>),
    CloseQueue(Reply<()>),
}

enum Loan {
    Scratch,
    NewPool(PoolId, PoolSize, Reply<Vec<Buffer>>),
    /// One that is older than the connection.
    OldPool(PoolId),
    File(Arc<Borrowed>),
}

pub enum Progress {
    Waiting,
    /// All of the disk's memory has been lent, so the queues can have the connection.
    Ready,
    Close {
        parting: Parting,
        reply: Reply<()>,
    },
}

pub struct Attachment {
    core: Arc<Core>,
    pub channel: Channel,
    pub session: Arc<Session>,
    pub is_published: bool,
    regions: Vec<(RegionId, Contents)>,
    task: Option<Task>,
    queue_commands: mpsc::Receiver<QueueCommand>,
    queues_to_close: VecDeque<(QueueId, Reply<()>)>,
}

impl Attachment {
    pub fn new(core: Arc<Core>, channel: Channel, negotiated: Negotiated) -> Self {
        let (sender, queue_commands) = mpsc::channel();
        let session = Arc::new(Session {
            health: channel.health.clone(),
            negotiated,
            capacity: channel.capacity.clone(),
            exclusion: Exclusion::new(Vec::new()),
            vacant: Default::default(),
            queue_commands: sender,
        });
        let (is_published, regions, task, queues_to_close) = Default::default();
        Self {
            core,
            channel,
            session,
            is_published,
            regions,
            task,
            queue_commands,
            queues_to_close,
        }
    }

    /// Does all that can be done now. It fails if the connection has to end.
    pub fn poll(
        &mut self,
        backlog: &mut VecDeque<Command>,
        now: Instant,
    ) -> Result<Progress, Error> {
        loop {
            if let Some(outcome) = self.channel.receive(now)? {
                self.finish(outcome)?;
            } else if let Ok(command) = self.queue_commands.try_recv() {
                self.on_queue_command(command)?;
            } else if self.is_published
                && !self.channel.is_awaiting()
                && let Some(Command::Close { parting, reply }) =
                    backlog.pop_front_if(|command| matches!(command, Command::Close { .. }))
            {
                return Ok(Progress::Close { parting, reply });
            } else if self.task.is_some() {
                return Ok(Progress::Waiting);
            } else if let Some((id, reply)) = self.queues_to_close.pop_front() {
                self.call(Call::CloseQueue(id), Task::CloseQueue(reply))?;
            } else if self.update_regions()? {
            } else if !self.is_published {
                return Ok(Progress::Ready);
            } else if let Some(command) = backlog.pop_front() {
                self.on_command(command)?;
            } else {
                return Ok(Progress::Waiting);
            }
        }
    }

    /// The connection is over. A command that it has cut off is answered, or tried on the next.
    pub fn end(self, error: &Error, backlog: &mut VecDeque<Command>) -> Channel {
        let Self { mut channel, task, core, .. } = self;
        channel.end();
        match task {
            Some(Task::Lend(Loan::NewPool(_, size, reply), ..)) if is_loss(error) => {
                backlog.push_back(Command::Lend(size, reply))
            }
            Some(Task::Lend(Loan::NewPool(_, _, reply), ..)) => reply.send(Err(error.clone())),
            Some(Task::Reclaim(_, Some((_, reply)))) if core.options.reconnects() => {
                reply.send(Ok(()))
            }
            Some(Task::Reclaim(_, Some((_, reply)))) => reply.send(Err(error.clone())),
            Some(Task::Ask(reply)) => reply.send(Err(error.clone())),
            _ => {}
        }
        channel
    }

    fn call(&mut self, call: Call, task: Task) -> Result<(), Error> {
        self.task = Some(task);
        self.channel.call(call)
    }

    fn on_queue_command(&mut self, command: QueueCommand) -> Result<(), Error> {
        match (command, &self.task) {
            // An id is free again only once its queue has been closed.
            (QueueCommand::Plan(depth, reply), None) if self.queues_to_close.is_empty() => {
                let plan = self.channel.plan_queue(depth);
                self.task = plan.is_ok().then_some(Task::AwaitAddress(depth));
                reply.send(plan.map(Some));
            }
            (QueueCommand::Plan(_, reply), _) => reply.send(Ok(None)),
            (QueueCommand::Open(address, reply), &Some(Task::AwaitAddress(depth))) => {
                self.call(Call::OpenQueue { depth, address }, Task::OpenQueue(reply))?
            }
            (QueueCommand::Open(..), _) => {}
            (QueueCommand::Close(id, reply), _) => self.queues_to_close.push_back((id, reply)),
        }
        Ok(())
    }

    fn on_command(&mut self, command: Command) -> Result<(), Error> {
        match command {
            Command::Lend(size, reply) => {
                let pool = PoolId::next();
                return self.lend_pool(pool, size, Loan::NewPool(pool, size, reply));
            }
            Command::Ask(call, reply) => return self.call(call, Task::Ask(reply)),
            Command::Reclaim { pool, held, reply } => match self.region_to_reclaim(pool, held) {
                Ok(id) => {
                    return self.call(Call::Reclaim(id), Task::Reclaim(id, Some((pool, reply))));
                }
                Err(error) => reply.send(Err(error)),
            },
            Command::AwaitFile(file, reply) => reply.send(file.promise()),
            Command::AwaitConnection(reply)
            | Command::HandOver(_, reply)
            | Command::Close { reply, .. } => reply.send(Ok(())),
        }
        Ok(())
    }

    /// Any buffer of the pool that the caller does not hold could be in flight.
    fn region_to_reclaim(&self, pool: PoolId, held: usize) -> Result<RegionId, Error> {
        let foreign = || Error::invalid("give the buffers of one call of lend, and no others");
        let id = self.region_of(pool).ok_or_else(foreign)?;
        let pieces = self.channel.pieces(id);
        if self.core.options.reconnects() {
            self.core.remove_pool(pool, held)?;
        } else if pieces != held {
            return Err(Error::Invalid(format!(
                "{held} of the region's {pieces} buffers were given; give or drop the others"
            )));
        }
        Ok(id)
    }

    fn region_of(&self, pool: PoolId) -> Option<RegionId> {
        let holds_pool =
            |contents: &Contents| matches!(contents, Contents::Pool(id) if *id == pool);
        self.regions.iter().find(|(_, contents)| holds_pool(contents)).map(|(id, _)| *id)
    }

    /// Takes back one region that the disk no longer has, or lends one that is missing. Returns
    /// whether there was any.
    fn update_regions(&mut self) -> Result<bool, Error> {
        let (pools, serial) = (self.core.pools(), self.channel.health.serial);
        let is_dropped = |contents: &Contents| match contents {
            Contents::Scratch => false,
            Contents::Pool(pool) => !pools.contains_key(pool),
            Contents::File(file) => file.strong_count() == 0,
        };
        let is_unlent =
            |file: &Arc<Borrowed>| file.status().is_ok() && file.region_on(serial).is_none();
        if self.regions.is_empty() && self.core.options.reconnects() {
            let size = scratch_pool(&self.session.negotiated.geometry);
            self.lend_pool(PoolId::next(), size, Loan::Scratch)?;
        } else if let Some(&(id, _)) =
            self.regions.iter().find(|(_, contents)| is_dropped(contents))
        {
            self.call(Call::Reclaim(id), Task::Reclaim(id, None))?;
        } else if let Some((&pool, &size)) =
            pools.iter().find(|(pool, _)| self.region_of(**pool).is_none())
        {
            self.lend_pool(pool, size, Loan::OldPool(pool))?;
        } else if let Some(file) = self.core.files().into_iter().find(is_unlent) {
            let sent = self.channel.lend_file(&file, &self.core.state);
            self.await_loan(Loan::File(file), sent.map(|id| (id, Vec::new())))?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn lend_pool(&mut self, pool: PoolId, size: PoolSize, loan: Loan) -> Result<(), Error> {
        let alignment = self.session.negotiated.geometry.buffer_alignment as usize;
        let stride = size.buffer_bytes.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        let sent =
            self.channel.next_region(stride.saturating_mul(size.count) as u64).and_then(|_| {
                let (region, pieces) = Region::create(size.count, size.buffer_bytes, stride)
                    .map_err(|error| {
                        Error::Resources(format!("{error}; lend fewer or smaller buffers"))
                    })?;
                let (region, lent_to) = (self.channel.lend(region)?, self.channel.health.serial);
                let buffer = |(index, piece)| Buffer {
                    piece,
                    region,
                    lent_to,
                    place: Place { pool, index },
                };
                Ok((region, pieces.into_iter().enumerate().map(buffer).collect()))
            });
        self.await_loan(loan, sent)
    }

    fn await_loan(
        &mut self,
        loan: Loan,
        sent: Result<(RegionId, Vec<Buffer>), Error>,
    ) -> Result<(), Error> {
        match sent {
            Ok((id, buffers)) => self.task = Some(Task::Lend(loan, id, buffers)),
            Err(error) if self.channel.health.is_up() => refuse(loan, error)?,
            // This leaves the loan to `end`.
            Err(_) => self.task = Some(Task::Lend(loan, RegionId(0), Vec::new())),
        }
        self.channel.health.status()
    }

    fn finish(&mut self, outcome: Result<Answer, Error>) -> Result<(), Error> {
        match (self.task.take(), outcome) {
            (Some(Task::Lend(loan, id, buffers)), Ok(_)) => self.on_lent(loan, id, buffers),
            (Some(Task::Lend(loan, id, _)), Err(refusal)) => {
                self.channel.withdraw(id);
                refuse(loan, refusal)?;
            }
            (Some(Task::Reclaim(_, Some((_, reply)))), Err(refusal))
                if !self.core.options.reconnects() =>
            {
                reply.send(Err(refusal))
            }
            // The owner of a file must be able to count on getting it back.
            (Some(Task::Reclaim(_, None)), Err(refusal)) => return Err(refusal),
            // A pool that the peers keep stays lent until its connection ends.
            (Some(Task::Reclaim(id, asked)), _) => {
                self.regions.retain(|(region, _)| *region != id);
                let pools = self.core.pools();
                lock(&self.session.vacant).retain(|pool, _| pools.contains_key(pool));
                if let Some((pool, reply)) = asked {
                    self.core.forget_pool(pool);
                    reply.send(Ok(()));
                }
            }
            (Some(Task::Ask(reply)), outcome) => reply.send(outcome),
            (Some(Task::OpenQueue(reply)), Ok(Answer::QueueOpened { address })) => {
                reply.send(Ok(address))
            }
            (Some(Task::OpenQueue(reply)), Err(refusal)) => reply.send(Err(refusal)),
            (Some(Task::CloseQueue(reply)), outcome) => reply.send(outcome.map(drop)),
            // The channel passes on only an answer that fits the call.
            (Some(Task::OpenQueue(_) | Task::AwaitAddress(_)) | None, _) => {}
        }
        Ok(())
    }

    fn on_lent(&mut self, loan: Loan, id: RegionId, buffers: Vec<Buffer>) {
        let contents = match loan {
            Loan::Scratch => {
                self.session.exclusion.add_scratch(buffers);
                Contents::Scratch
            }
            Loan::NewPool(pool, size, reply) => {
                self.core.add_pool(pool, size);
                reply.send(Ok(buffers));
                Contents::Pool(pool)
            }
            Loan::OldPool(pool) => {
                lock(&self.session.vacant).insert(pool, buffers.into_iter().map(Some).collect());
                Contents::Pool(pool)
            }
            Loan::File(file) => {
                file.note_lent(self.channel.health.serial, id);
                Contents::File(Arc::downgrade(&file))
            }
        };
        self.regions.push((id, contents));
    }
}

/// It fails if the disk cannot do without that memory.
fn refuse(loan: Loan, error: Error) -> Result<(), Error> {
    match loan {
        Loan::NewPool(_, _, reply) => reply.send(Err(error)),
        Loan::File(file) if error.cause() == Cause::MemoryFault => {
            drop(file.failure.set(Error::MemoryFault))
        }
        Loan::File(file) if !file.is_promised.load(Ordering::Acquire) => {
            drop(file.failure.set(error))
        }
        _ => return Err(error),
    }
    Ok(())
}
