//! The real ring code under every interleaving and every reordering that loom can model.

use std::convert::identity;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::mpsc::{Receiver, Sender, channel};
use loom::thread;
use zcstore_ring::{Consumer, Layout, Producer, Words};

#[derive(Clone)]
struct Model {
    cells: std::sync::Arc<[AtomicU64]>,
    /// Off only to show that the model notices.
    fenced: bool,
}

impl Words for Model {
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.cells[index].load(order)
    }

    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.cells[index].store(value, order);
    }

    fn swap(&self, index: usize, value: u64, order: Ordering) -> u64 {
        self.cells[index].swap(value, order)
    }

    fn fence(&self, order: Ordering) {
        if self.fenced {
            fence(order);
        }
    }
}

struct Sending(Producer<Model, 2>, Sender<()>);
struct Receiving(Consumer<Model, 2>, Receiver<()>);

fn ring(capacity: usize, fenced: bool) -> (Sending, Receiving) {
    let layout = Layout::new(capacity);
    let model = Model { cells: (0..layout.words()).map(|_| AtomicU64::new(0)).collect(), fenced };
    let (bell, ear) = channel();
    (
        Sending(Producer::new(model.clone(), layout), bell),
        Receiving(Consumer::new(model, layout), ear),
    )
}

impl Sending {
    fn send(&mut self, message: [u64; 2]) {
        self.0.push(message);
        if self.0.publish() {
            self.1.send(()).expect("the consumer outlives the producer");
        }
    }
}

impl Receiving {
    /// A lost wake-up leaves this blocked, which loom reports as a deadlock.
    fn receive(&mut self) -> [u64; 2] {
        let mut message = [[0; 2]];
        while self.0.pop(&mut message, identity).expect("an honest producer") == 0 {
            if self.0.arm() {
                self.1.recv().expect("the producer is alive");
            }
        }
        message[0]
    }
}

#[test]
fn messages_arrive_whole_and_no_wake_up_is_lost() {
    loom::model(|| {
        let (mut sending, mut receiving) = ring(2, true);
        let producer = thread::spawn(move || {
            sending.send([1, 2]);
            sending.send([3, 4]);
            sending
        });
        assert_eq!(receiving.receive(), [1, 2]);
        assert_eq!(receiving.receive(), [3, 4]);
        producer.join().unwrap();
    });
}

#[test]
fn an_answer_makes_it_safe_to_reuse_an_entry() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (mut ask, mut asked) = ring(1, true);
        let (mut answer, mut answered) = ring(1, true);
        let server = thread::spawn(move || {
            for _ in 0..2 {
                answer.send(asked.receive());
            }
            (asked, answer)
        });
        for message in [[1, 2], [3, 4]] {
            ask.send(message);
            assert_eq!(answered.receive(), message);
        }
        server.join().unwrap();
    });
}

fn sleeper_is_always_woken(fenced: bool) {
    loom::model(move || {
        let (Sending(mut producer, _), Receiving(mut consumer, _)) = ring(1, fenced);
        let producer = thread::spawn(move || {
            producer.push([1, 2]);
            producer.publish()
        });
        let sleeps = consumer.arm();
        let woken = producer.join().expect("the producer does not panic");
        assert!(woken || !sleeps, "lost wake-up");
    });
}

#[test]
fn a_consumer_that_may_sleep_is_woken() {
    sleeper_is_always_woken(true);
}

#[test]
#[should_panic(expected = "lost wake-up")]
fn the_model_catches_the_handshake_without_its_fences() {
    sleeper_is_always_woken(false);
}
