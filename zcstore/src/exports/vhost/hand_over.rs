//! The claim of a guest that may migrate. The export has it only from a request until the next stop.
//!
//! No message tells a pause from a reboot, a save or a migration. So every stop offers the claim for
//! a ticket that is made of the rings, and a guest's next request presents the ticket, wherever it
//! then runs. Until the target has agreed, the workers leave that request in its ring.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use zcstore_client::{Disk, DiskStatus, Error, HandOver as Step};
use zcstore_os::Pacer;
use zcstore_protocol::control::Ticket;

use super::virtqueue::Virtqueue;
use super::workers::Workers;
use crate::exports::users::Users;

/// There is only one at a time.
pub const CONNECTION: u64 = 0;

/// How long a guest that has migrated keeps other writers out, although its old QEMU has exited. Its new
/// export needs a moment to take the offer.
const ARRIVAL_TIME: Duration = Duration::from_secs(5);

pub struct HandOver {
    disk: Disk,
    workers: Arc<Workers>,
    /// How long a stop waits for its offer.
    patience: Duration,
    /// The queues of the device's present or last run.
    rings: BTreeMap<u16, Ring>,
    /// The front end has started all the queues that it will.
    is_complete: bool,
    /// The front end's guest is the one for which the claim is had, offered or asked for.
    is_user: bool,
    /// The rings come from another run of a guest, though perhaps in the same process.
    has_arrived: bool,
    /// The workers take requests.
    is_open: bool,
    /// That of the user's last stop, until a request is taken.
    ticket: Option<Ticket>,
    is_vacated: bool,
    /// When the user stopped, if that may have been the end of a live migration.
    migrated_at: Option<Instant>,
    flush: Flush,
    /// Since when a request has been waiting.
    asked_at: Option<Instant>,
    has_complained: bool,
}

struct Ring {
    digest: u64,
    is_new: bool,
}

enum Flush {
    NotSent,
    Sent(Receiver<Result<(), Error>>),
    Failed,
}

impl HandOver {
    pub fn new(disk: Disk, workers: Arc<Workers>, patience: Duration) -> Self {
        workers.hold_for_claim(true);
        Self {
            disk,
            workers,
            patience,
            rings: BTreeMap::new(),
            is_complete: false,
            is_user: false,
            has_arrived: false,
            is_open: false,
            ticket: None,
            is_vacated: false,
            migrated_at: None,
            flush: Flush::NotSent,
            asked_at: None,
            has_complained: false,
        }
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn on_ring_start(&mut self, virtqueue: &Virtqueue, is_first: bool) {
        if is_first {
            self.rings.clear();
        }
        self.is_complete = false;
        self.has_arrived |= virtqueue.has_arrived();
        self.note_ring(virtqueue);
    }

    pub fn on_ring_stop(&mut self, virtqueue: &Virtqueue) {
        self.is_complete = false;
        self.note_ring(virtqueue);
    }

    fn note_ring(&mut self, virtqueue: &Virtqueue) {
        let ring = Ring { digest: virtqueue.digest(), is_new: virtqueue.is_new() };
        self.rings.insert(virtqueue.index.0, ring);
    }

    /// A ticket of only some queues would not match, and could pass for a boot.
    pub fn on_all_started(&mut self) {
        self.is_complete = true;
    }

    fn present_ticket(&self) -> Ticket {
        Ticket(self.rings.values().fold(0, |sum, ring| sum ^ ring.digest))
    }

    /// The last queue has stopped. It returns once the offer has been stored, or has to be made later.
    pub fn on_stop(&mut self, is_outage: bool, is_logging: bool) {
        self.close();
        if !self.is_user {
            return;
        }
        self.ticket = Some(self.present_ticket());
        self.migrated_at = is_logging.then(Instant::now);
        let start = Instant::now();
        loop {
            self.offer();
            if self.disk.status() == DiskStatus::StandingBy || self.ticket.is_none() {
                return;
            } else if is_outage
                || !self.disk.is_unhindered()
                || start.elapsed() >= self.patience
                || self.workers.is_stopping()
            {
                return log::info!(
                    "the guest has stopped, and can go on elsewhere once the target has this export's offer"
                );
            }
            std::thread::sleep(Pacer::back_off(start.elapsed()));
        }
    }

    /// The device has stopped, or its front end has gone.
    pub fn close(&mut self) {
        self.workers.hold_for_claim(true);
        (self.is_open, self.is_complete, self.asked_at, self.has_complained) =
            (false, false, None, false);
    }

    /// Does all that can be done now. Returns how soon to call again, if that is urgent.
    pub fn step(
        &mut self,
        users: &mut Users,
        frontend: Option<&impl AsFd>,
        is_quiet: bool,
    ) -> Option<Duration> {
        if std::mem::take(&mut self.has_arrived) {
            users.leave(CONNECTION);
        }
        self.is_user = users.is_connected(CONNECTION);
        if self.is_open {
            return None;
        }
        let has_request = self.is_complete && self.workers.has_request();
        if !(has_request && self.is_user) {
            self.offer();
        }
        if !users.exist() && !self.is_vacated && !self.awaits_arrival() && self.try_flush() {
            self.offer();
            self.disk.hand_over(Step::Vacate);
            (self.ticket, self.is_vacated) = (None, true);
        }
        if let Some(frontend) = frontend.filter(|_| has_request) {
            self.ask(users, frontend);
        }
        if let Some(frontend) = frontend.filter(|_| is_quiet && !has_request) {
            self.adopt(users, frontend);
        }
        let may_open = has_request || (self.is_complete && self.ticket.is_none());
        if may_open && self.is_user {
            self.open_if_admitted();
        }
        self.asked_at.map(|since| {
            Pacer::back_off(since.elapsed())
                .max(since.elapsed() / 100)
                .min(Duration::from_millis(100))
        })
    }

    /// A guest that has come back here has arrived already.
    fn awaits_arrival(&self) -> bool {
        self.migrated_at.is_some_and(|time| time.elapsed() < ARRIVAL_TIME)
            && (!self.is_complete || self.is_booting())
            && !self.workers.is_stopping()
    }

    fn offer(&mut self) {
        if self.ticket.is_some()
            && self.disk.status() != DiskStatus::StandingBy
            && self.try_flush()
            && let Some(ticket) = self.ticket
        {
            self.disk.hand_over(Step::Offer(ticket));
        }
    }

    /// Returns whether there is no flush left to wait for.
    fn try_flush(&mut self) -> bool {
        if let Flush::Sent(outcome) = &self.flush {
            self.flush = match outcome.try_recv() {
                Err(TryRecvError::Empty) => return false,
                Ok(Err(error)) => {
                    log::error!(
                        "the guest's writes cannot be flushed, so it can go on only on this host: {error}"
                    );
                    Flush::Failed
                }
                _ => Flush::NotSent,
            };
        }
        match self.flush {
            _ if self.disk.is_flushed() => return true,
            Flush::Failed => self.ticket = None,
            _ => self.flush = Flush::Sent(self.workers.flush()),
        }
        matches!(self.flush, Flush::Failed)
    }

    fn is_booting(&self) -> bool {
        self.rings.values().all(|ring| ring.is_new)
    }

    fn make_user(&mut self, users: &mut Users, frontend: &impl AsFd) {
        users.arrive(CONNECTION, frontend);
        (self.is_user, self.is_vacated) = (true, false);
    }

    /// Otherwise any writer could have the volume once the guest's former QEMU has exited.
    fn adopt(&mut self, users: &mut Users, frontend: &impl AsFd) {
        if self.is_complete && !self.is_booting() && self.is_at_rest() {
            self.make_user(users, frontend);
            self.disk.hand_over(Step::Adopt(self.present_ticket()));
        }
    }

    fn ask(&mut self, users: &mut Users, frontend: &impl AsFd) {
        self.asked_at.get_or_insert_with(Instant::now);
        // The export exits instead, so that the errors of the last guest do not become this one's.
        if self.is_vacated && !matches!(self.disk.status(), DiskStatus::Ended(_)) {
            self.make_user(users, frontend);
        }
        if self.is_user {
            self.disk.hand_over(Step::Accept((!self.is_booting()).then(|| self.present_ticket())));
        } else if users.exist() && !std::mem::replace(&mut self.has_complained, true) {
            log::warn!(
                "the guest's requests wait: {} has had this disk, and is still running; end it, or if it \
                 no longer has the disk, start this export once with --start-afresh",
                users.describe_awaited()
            );
        }
    }

    /// A disk that has ended fails the requests.
    fn open_if_admitted(&mut self) {
        if matches!(self.disk.status(), DiskStatus::Connecting | DiskStatus::StandingBy) {
            return;
        }
        if let Flush::Failed = self.flush {
            self.flush = Flush::NotSent;
        }
        log::debug!("the guest has the claim");
        (self.is_open, self.ticket, self.asked_at, self.migrated_at) = (true, None, None, None);
        self.workers.hold_for_claim(false);
    }

    /// Whether a guest's request is waiting for the claim.
    pub fn is_waiting(&self) -> bool {
        self.asked_at.is_some()
    }

    /// Whether it has nothing to do until a front end comes.
    pub fn is_at_rest(&self) -> bool {
        self.is_vacated && self.disk.status() == DiskStatus::StandingBy
    }
}
