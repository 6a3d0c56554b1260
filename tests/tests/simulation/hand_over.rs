//! A guest that is paused and moved between hosts, while exports, relays and targets fail.
//!
//! It counts in one block. Each write names the count that the guest knows the block to have, so one that
//! comes from a stale guest, or lands late, finds another there.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use zcstore_client::stepped::{Call, State, SteppedDisk};
use zcstore_client::{Buffer, DiskOptions, DiskQueue, DiskStatus, HandOver, Request};
use zcstore_protocol::control::{BootId, ClientId, Host, Ticket};
use zerocopy::{FromBytes, IntoBytes};

use crate::census::{self, events};
use crate::control::Port;
use crate::faults::{self, Fault, Incident, Process};
use crate::sequences::{RELAYS, TARGETS, draw_fault, trouble_one_target};
use crate::storage::{Contents, Storage};
use crate::timeline::{self, Time, between, ms, note, now, one_in, up_to};
use crate::volume::BLOCK_BYTES;
use crate::world::{Actor, VirtualClock, World};
use crate::{CONTROL_TIMEOUT, FAULT_PERIOD, IO_TIMEOUT, seeds};

const QUICK_SEEDS: u64 = 100;
const HOSTS: usize = 4;

events! {
    enum HandOverEvent {
        Accepted,
        Withdrawn,
        LoserGivenUp,
        MovedBeforeOfferWasStored,
        ExportKilledWithOfferOpen,
    }
}

thread_local! {
    /// The block's count, which is new in each write.
    static COUNT: Cell<u64> = const { Cell::new(0) };
}

struct Counter;

impl Contents for Counter {
    fn blocks(&self) -> usize {
        1
    }

    fn read(&self, _: usize) -> Vec<u8> {
        unreachable!("the guest does not read")
    }

    fn write(&self, _: usize, bytes: &[u8], _: Time) {
        let ([known, new], _) = <[u64; 2]>::read_from_prefix(bytes).unwrap();
        let found = COUNT.replace(new);
        assert!(
            found == known || found == new,
            "write {new} expects {known}, and lands on {found}"
        );
    }
}

/// One QEMU's.
#[derive(Clone, Copy)]
struct Guest {
    known: u64,
    /// Its write that has not been answered.
    next: Option<u64>,
    /// From a stop until it is served again.
    ticket: Option<Ticket>,
    has_moved: bool,
    idles_until: Time,
    /// If it has been left behind by a migration.
    exits_at: Option<Time>,
    served_at: Time,
}

enum Stage {
    Waiting,
    Lending(Call<Vec<Buffer>>),
    Serving(Box<DiskQueue>, Vec<Buffer>),
}

/// It does what `zcstore vhost --migratable` does.
struct Export {
    stage: Stage,
    disk: SteppedDisk,
    started: Time,
}

struct Machine {
    process: Process,
    state: State,
    export: Option<Export>,
    guest: Option<Guest>,
}

impl Machine {
    fn start_export(&self) -> Export {
        let (mut options, process) = (DiskOptions::default(), self.process);
        options.connection.io_timeout = IO_TIMEOUT;
        options.connection.control_timeout = CONTROL_TIMEOUT;
        options.connection.volume = Some("0".into());
        (options.reconnect_timeout, options.stands_by) = (Time::MAX, true);
        options.start_afresh = self.guest.is_none();
        let dial = move || Port::Channel(fastrand::usize(..RELAYS)).open_channel(process);
        let (clock, id) =
            (Arc::new(VirtualClock::new(process)), ClientId(fastrand::u128(..).to_le_bytes()));
        let host = Host { boot: BootId([1; 16]), ..Host::default() };
        let disk = SteppedDisk::new(&options, dial, clock, id, host, self.state.clone()).unwrap();
        Export { stage: Stage::Waiting, disk, started: now() }
    }

    /// Returns a guest that has just stopped.
    fn step(&mut self, may_stop: bool) -> Option<Guest> {
        if self.export.take_if(|export| self.process.was_killed_since(export.started)).is_some() {
            let is_open = self.guest.is_some_and(|guest| guest.ticket.is_some());
            census::record_if(is_open, HandOverEvent::ExportKilledWithOfferOpen);
        }
        if self.process.is_frozen() || !self.process.may_start() {
            return None;
        }
        let mut export = self.export.take().unwrap_or_else(|| self.start_export());
        export.disk.step();
        if let DiskStatus::Ended(error) = export.disk.status() {
            // A service that finds no server at its start is started again.
            assert!(export.disk.geometry().is_none(), "{:?} has ended: {error}", self.process);
            return None;
        }
        let stopped = export.disk.geometry().and_then(|_| self.serve(&mut export, may_stop));
        self.export = Some(export);
        stopped
    }

    fn serve(&mut self, Export { stage, disk, .. }: &mut Export, may_stop: bool) -> Option<Guest> {
        let Some(guest) = &mut self.guest else {
            disk.hand_over(HandOver::Vacate);
            return None;
        };
        if now() < guest.idles_until || guest.exits_at.is_some() {
            if let Some(ticket) = guest.ticket.filter(|_| guest.has_moved && one_in(20)) {
                disk.hand_over(HandOver::Adopt(ticket));
                guest.idles_until = guest.idles_until.min(now() + ms(5));
            }
            return None;
        }
        if guest.ticket.is_some() || guest.served_at == Time::ZERO {
            disk.hand_over(HandOver::Accept(guest.ticket));
            if disk.status() != DiskStatus::Connected {
                return None;
            }
            census::record(if guest.has_moved {
                HandOverEvent::Accepted
            } else {
                HandOverEvent::Withdrawn
            });
            (guest.ticket, guest.has_moved, guest.served_at) = (None, false, now());
        }
        let (queue, buffers) = match stage {
            Stage::Waiting => {
                *stage = Stage::Lending(disk.lend(1, BLOCK_BYTES));
                return None;
            }
            Stage::Lending(call) => {
                if let Poll::Ready(buffers) = call.poll() {
                    *stage = Stage::Serving(disk.open_queue(1).unwrap().into(), buffers.unwrap());
                }
                return None;
            }
            Stage::Serving(queue, buffers) => (queue, buffers),
        };
        if let Some(mut buffer) = buffers.pop() {
            let next = *guest.next.get_or_insert_with(|| fastrand::u64(1..));
            buffer[..16].copy_from_slice([guest.known, next].as_bytes());
            queue.submit(Request::write(0, buffer).force_unit_access()).unwrap();
        }
        let mut completions = Vec::new();
        queue.poll(&mut completions);
        let completion = completions.pop()?;
        completion.result.unwrap();
        buffers.extend(completion.buffer);
        (guest.known, guest.served_at) = (guest.next.take().unwrap(), now());
        assert_eq!(COUNT.get(), guest.known, "a write is acknowledged and has not landed");
        if !may_stop || !one_in(3) {
            return None;
        }
        let ticket = *guest.ticket.insert(Ticket(fastrand::u64(..)));
        note(format_args!("{:?} offers {ticket:?}", self.process));
        disk.hand_over(HandOver::Offer(ticket));
        guest.idles_until = now() + up_to(ms(40));
        Some(*guest)
    }
}

struct Cloud {
    machines: Vec<Machine>,
    /// A guest on its way, its source, and when it arrives.
    moving: Vec<(Guest, usize, Time)>,
    calm: Time,
}

impl Cloud {
    fn served_at(&self) -> Time {
        self.machines
            .iter()
            .filter_map(|machine| Some(machine.guest?.served_at))
            .max()
            .unwrap_or_default()
    }

    fn move_guest(&mut self, guest: Guest, source: usize) {
        let is_free = |machine: &&mut Machine| {
            machine.guest.is_none()
                && machine
                    .export
                    .as_ref()
                    .is_some_and(|export| export.disk.status() == DiskStatus::StandingBy)
        };
        let is_late = self.machines[source]
            .export
            .as_ref()
            .is_none_or(|export| export.disk.status() != DiskStatus::StandingBy);
        let Some(destination) = self.machines.iter_mut().find(is_free) else { return };
        note(format_args!("a guest moves from host {source} to {:?}", destination.process));
        census::record_if(is_late, HandOverEvent::MovedBeforeOfferWasStored);
        destination.guest =
            Some(Guest { has_moved: true, idles_until: now() + up_to(ms(60)), ..guest });
        // Otherwise both go on, as after a migration whose outcome was misjudged.
        if let Some(old) = self.machines[source]
            .guest
            .as_mut()
            .filter(|old| old.ticket == guest.ticket && now() < old.idles_until && !one_in(3))
        {
            old.exits_at = Some(now() + up_to(ms(80)));
        }
    }
}

impl Actor for Cloud {
    fn step(&mut self) {
        for index in 0..HOSTS {
            if let Some(guest) = self.machines[index].step(now() < self.calm).filter(|_| !one_in(4))
            {
                self.moving.push((guest, index, now() + up_to(ms(20))));
            }
        }
        for (guest, source, _) in
            Vec::from_iter(self.moving.extract_if(.., |moving| moving.2 <= now()))
        {
            self.move_guest(guest, source);
        }
        let latest = self
            .machines
            .iter()
            .filter_map(|machine| machine.guest)
            .max_by_key(|guest| guest.served_at);
        for machine in &mut self.machines {
            let has_lost = |guest: &Guest| {
                guest.ticket.is_some()
                    && latest.is_some_and(|latest| latest.known != guest.known)
                    && guest.idles_until + ms(100) < now()
            };
            census::record_if(
                machine.guest.is_some_and(|guest| guest.exits_at.is_none() && has_lost(&guest)),
                HandOverEvent::LoserGivenUp,
            );
            machine.guest.take_if(|guest| {
                has_lost(guest) || guest.exits_at.is_some_and(|time| time <= now())
            });
        }
    }
}

#[test]
fn a_guest_that_moves_always_has_a_file_as_it_left_it() {
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, 1), HandOverEvent::ALL);
}

#[test]
fn a_guest_that_moves_always_has_a_multi_target_volume_as_it_left_it() {
    seeds::run_chosen(QUICK_SEEDS, |seed| play(seed, TARGETS), HandOverEvent::ALL);
}

/// Every fifth seed has no fault.
fn draw_script(seed: u64, targets: usize) {
    let mut script = vec![Incident::new(Fault::Pause(Process::Relay(0)), FAULT_PERIOD, ms(1))];
    for _ in 0..seed % 5 * 2 {
        let (from, export) =
            (between(ms(100)..FAULT_PERIOD), Process::Initiator(fastrand::usize(..2)));
        match fastrand::u8(..8) {
            0 if targets > 1 => script.extend(trouble_one_target(from)),
            1 => script.push(Incident::new(Fault::FailStores, from, up_to(ms(100)))),
            2 | 3 => script.push(Incident::new(Fault::Kill(export), from, up_to(ms(30)))),
            _ => {
                script.push(Incident::draw(draw_fault(fastrand::usize(..targets), export, 0), from))
            }
        }
    }
    faults::set_script(script);
}

fn play(seed: u64, targets: usize) -> Vec<String> {
    timeline::begin(seed);
    COUNT.set(0);
    draw_script(seed, targets);
    let (next, ticket, has_moved, exits_at) = Default::default();
    let first = Guest {
        known: 0,
        next,
        ticket,
        has_moved,
        idles_until: ms(10),
        exits_at,
        served_at: Time::ZERO,
    };
    let machine = |index| Machine {
        process: Process::Initiator(index),
        state: State::on_simulated_disk().unwrap(),
        export: None,
        guest: (index == 0).then_some(first),
    };
    let calm = faults::end_of_script();
    let cloud = Rc::new(RefCell::new(Cloud {
        machines: (0..HOSTS).map(machine).collect(),
        moving: Vec::new(),
        calm,
    }));
    let storage = Storage::new(0, Counter, targets > 1);
    seeds::play(
        seed,
        World::new(targets, RELAYS, vec![storage.clone()], vec![cloud.clone()]),
        |world| {
            world.run_to(calm);
            world.run_until("the guest to be served", 3 * FAULT_PERIOD, || {
                cloud.borrow().served_at() > calm
            });
            if let Some(cluster) = storage.cluster.as_ref().filter(|_| seed.is_multiple_of(5)) {
                assert_eq!(
                    cluster.lock().unwrap().victims,
                    [],
                    "a hand-over has blocklisted a target"
                );
            }
        },
    )
}
