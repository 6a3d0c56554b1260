//! Runs every thread of every process in turn, in an order that the seed picks.
//!
//! A client's blocking call waits in [`Clock::pause`], which runs the rest of the world. So calls
//! of several initiators nest, and to the outer one the inner call is a long time off the CPU.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use zcstore_os::{Clock, Event};

use crate::INITIATORS;
use crate::faults::Process;
use crate::initiator::Initiator;
use crate::servers::{Ports, Server, Thread, WORKERS};
use crate::timeline::{self, between, ms, now};

/// Far beyond the end of any run.
const END_OF_TIME: Duration = Duration::from_secs(30);

thread_local! {
    static WORLD: RefCell<Weak<World>> = RefCell::default();
}

pub struct World {
    pub ports: Ports,
    pub initiators: [RefCell<Initiator>; INITIATORS],
    pub servers: [RefCell<Server>; 2],
}

enum Turn<'a> {
    Initiator(&'a RefCell<Initiator>),
    Server(&'a RefCell<Server>, Thread),
}

impl World {
    pub fn new() -> Rc<Self> {
        let world = Rc::new(Self {
            ports: Ports::default(),
            initiators: std::array::from_fn(|index| Initiator::new(index).into()),
            servers: [Process::Target, Process::Relay].map(|it| Server::new(it).into()),
        });
        WORLD.set(Rc::downgrade(&world));
        world
    }

    pub fn tick(&self) {
        timeline::advance(between(Duration::from_micros(20)..ms(2)));
        assert!(now() < END_OF_TIME, "the run hangs");
        let mut turns: Vec<_> = self.initiators.iter().map(Turn::Initiator).collect();
        for server in &self.servers {
            server.borrow_mut().supervise(&self.ports);
            let threads =
                (0..WORKERS).map(Thread::Worker).chain([Thread::Control, Thread::Background]);
            turns.extend(threads.map(|thread| Turn::Server(server, thread)));
        }
        fastrand::shuffle(&mut turns);
        for turn in turns {
            match turn {
                Turn::Server(server, thread) => server.borrow_mut().step(thread),
                // One that is borrowed is in a blocking call, further up the stack.
                Turn::Initiator(initiator) => {
                    if let Ok(mut initiator) = initiator.try_borrow_mut() {
                        initiator.step(&self.ports.channel);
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
