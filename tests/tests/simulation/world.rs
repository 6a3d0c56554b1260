//! Runs every thread of every process in turn, in an order that the seed picks.
//!
//! A client's blocking call waits in [`Clock::pause`], which runs the rest of the world. So calls
//! of several initiators nest, and to the outer one the inner call is a long time off the CPU.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use target_rdma::Target;
use zcstore_os::{Clock, Event};

use crate::faults::{self, Process};
use crate::resources::{self, Kind};
use crate::servers::{Server, Thread, WORKERS};
use crate::storage::Storage;
use crate::timeline::{self, between, ms, note, now};
use crate::{FAULT_PERIOD, wire};

/// Far beyond the end of any run.
const TIME_LIMIT: Duration = Duration::from_secs(30);

thread_local! {
    static WORLD: RefCell<Weak<World>> = RefCell::default();
}

/// A program that uses the volumes, or a check, which gets a turn in each tick.
pub trait Actor {
    fn step(&mut self);
}

pub struct World {
    actors: Vec<Rc<RefCell<dyn Actor>>>,
    targets: usize,
    /// The targets, and then the relays.
    servers: Vec<RefCell<Server>>,
    storage: Vec<Storage>,
}

enum Turn<'a> {
    Actor(&'a RefCell<dyn Actor>),
    Server(&'a RefCell<Server>, Thread),
}

impl World {
    pub fn new(
        targets: usize,
        relays: usize,
        storage: Vec<Storage>,
        actors: Vec<Rc<RefCell<dyn Actor>>>,
    ) -> Rc<Self> {
        wire::draw_back_end();
        let servers = (0..targets).map(Process::Target).chain((0..relays).map(Process::Relay));
        let servers = servers.map(|it| Server::new(it).into()).collect();
        let world = Rc::new(Self { actors, targets, servers, storage });
        WORLD.set(Rc::downgrade(&world));
        world
    }

    fn tick(&self) {
        timeline::advance(between(Duration::from_micros(20)..ms(2)));
        assert!(now() < TIME_LIMIT, "the run hangs");
        let mut turns: Vec<_> = self.actors.iter().map(|it| Turn::Actor(&**it)).collect();
        for server in &self.servers {
            server.borrow_mut().supervise(self.targets, &self.storage);
            let threads =
                (0..WORKERS).map(Thread::Worker).chain([Thread::Control, Thread::Background]);
            turns.extend(threads.map(|thread| Turn::Server(server, thread)));
        }
        fastrand::shuffle(&mut turns);
        for turn in turns {
            match turn {
                Turn::Server(server, thread) => server.borrow_mut().step(thread),
                // One that is borrowed is in a blocking call, further up the stack.
                Turn::Actor(actor) => {
                    if let Ok(mut actor) = actor.try_borrow_mut() {
                        actor.step();
                    }
                }
            }
        }
    }

    #[track_caller]
    pub fn run_until(&self, what: &str, limit: Duration, mut is_done: impl FnMut() -> bool) {
        let deadline = now() + limit;
        while !is_done() {
            assert!(now() < deadline, "waited {limit:?} for {what}");
            self.tick();
        }
    }

    pub fn run_to(&self, time: Duration) {
        while now() < time {
            self.tick();
        }
    }

    /// Runs until the last fault is over.
    pub fn run_script(&self) {
        self.run_to(FAULT_PERIOD);
        self.run_to(faults::end_of_script());
        note("the faults are over");
    }

    /// Once every client has gone, the servers must hold only their links, and exit at once.
    pub fn shut_down(&self) {
        self.run_to(now() + ms(250));
        let links = vec![Kind::LinkEnd; 2 * self.targets * (self.servers.len() - self.targets)];
        assert_eq!(resources::live(), links, "the servers hold more than their links");

        // A server that still knew of a connection would wait for it.
        self.servers.iter().for_each(|server| server.borrow_mut().shut_down());
        self.run_until("the servers to exit", ms(20), || {
            self.servers.iter().all(|server| !server.borrow().is_running())
        });
    }
}

/// Acts on the target with this index, unless that is down or frozen.
pub fn with_target<T>(index: usize, act: impl FnOnce(&mut Target) -> Option<T>) -> Option<T> {
    let world = WORLD.with_borrow(Weak::upgrade).unwrap();
    act(world.servers[index].borrow_mut().target()?)
}

/// One initiator's clock.
pub struct VirtualClock {
    initiator: Process,
}

impl VirtualClock {
    pub fn new(initiator: Process) -> Self {
        Self { initiator }
    }
}

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        timeline::instant()
    }

    fn pause(&self, _: Option<Event<'_>>, _: Duration) {
        let world = WORLD.with_borrow(|world| world.upgrade()).unwrap();
        world.tick();
        while self.initiator.is_frozen() {
            world.tick();
        }
    }
}
