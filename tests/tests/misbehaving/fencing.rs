//! Clients that are frozen, late or replaced, as the wire shows them.

use std::task::Poll;

use rustix::process::Signal;
use tempfile::TempDir;
use zcstore_harness::{Deployment, FREE_PORT, PATIENCE, Process, Wire, unique_channel, wait_for};
use zcstore_protocol::control::channel::Answer;
use zcstore_protocol::control::link::{ToRelay, ToTarget};
use zcstore_protocol::control::{Access, Cause, Client, ClientId, Epoch, Fault, Features, Intent};
use zcstore_protocol::{Incarnation, RelayId, Status};
use zcstore_transport::link::{Key, TcpDialer};
use zcstore_transport::{Dialer, Link, Messages};

use crate::mock::{Initiator, READ, depth, greetings};
use crate::rig::PATIENT;

crate::on_shm_and_tcp![
    a_new_epoch_fences_the_old_one_behind_a_frozen_relay,
    a_writer_that_was_taken_over_stays_out_after_a_restart,
    a_reload_fences_a_failed_connection_that_its_relay_never_closes,
];

const A: ClientId = ClientId([1; 16]);
const B: ClientId = ClientId([2; 16]);

/// A target on a file, and two relays.
struct Servers {
    relays: [(Process, String); 2],
    _target: Process,
}

impl Servers {
    fn start(wire: Wire, folder: &TempDir) -> Self {
        let folder = folder.path().display();
        let volume = format!("--capacity 1M --backing-file {folder}/disk --state-dir {folder}");
        let (_target, address) =
            Deployment::start_target(&format!("{FREE_PORT} {PATIENT} {volume}"));
        let relay = |()| {
            let channel = unique_channel();
            let relay =
                Deployment::start_relay(&address, &channel, &format!("{PATIENT} {}", wire.flags()));
            relay.prints("ready");
            (relay, channel)
        };
        Self { relays: [(); 2].map(relay), _target }
    }

    /// A connection that claims the volume, and what its client resumes with.
    fn open(
        &self,
        relay: usize,
        id: ClientId,
        epoch: u64,
        intent: Intent,
    ) -> Result<(Initiator, Intent), Fault> {
        let initiator = Initiator::greet(&self.relays[relay].1);
        let client = Client { id, epoch: Epoch(epoch), intent };
        initiator.0.send(&greetings::open_as(Access::Exclusive(id), client));
        match initiator.answer() {
            Answer::Opened { admission, .. } => Ok((initiator, Intent::Resume(admission))),
            Answer::Ended(fault) => Err(fault),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn refusal(&self, relay: usize, id: ClientId, epoch: u64, intent: Intent) -> Fault {
        self.open(relay, id, epoch, intent).map(drop).unwrap_err()
    }
}

#[track_caller]
fn cause_of_end(initiator: &Initiator) -> Cause {
    let Answer::Ended(fault) = initiator.answer() else { panic!("it goes on") };
    fault.cause()
}

fn a_new_epoch_fences_the_old_one_behind_a_frozen_relay(wire: Wire) {
    let folder = zcstore_harness::tempdir().unwrap();
    let servers = Servers::start(wire, &folder);
    let (old, resume) = servers.open(0, A, 1, Intent::New).unwrap();
    let (_region, mut queue) = (old.lend(), old.open_queue(depth()));
    assert_eq!(queue.status_of(READ), Status::OK);

    servers.relays[0].0.freeze();
    let (new, _) = servers.open(1, A, 3, resume).unwrap();
    servers.relays[0].0.signal(Signal::CONT);
    assert_eq!(cause_of_end(&old), Cause::Superseded);
    assert_eq!(
        [0, 1].map(|relay| servers.refusal(relay, A, 2, resume).cause()),
        [Cause::Superseded; 2]
    );

    // At one relay, the old connection has let go before the new one is answered.
    let _newest = servers.open(1, A, 4, resume).unwrap();
    let waiting = || {
        new.0
            .0
            .receive(&mut [0; 4096], &mut Vec::new())
            .map(|it| matches!(it, zcstore_os::Packet::Message(..)))
            .unwrap()
    };
    assert!(waiting() && waiting(), "its `Ended` and its `Closed` have not both come");
}

fn a_writer_that_was_taken_over_stays_out_after_a_restart(wire: Wire) {
    let folder = zcstore_harness::tempdir().unwrap();
    let servers = Servers::start(wire, &folder);
    let (first, first_resume) = servers.open(0, A, 1, Intent::New).unwrap();
    let _held = (first.lend(), first.open_queue(depth()));

    let refusal = servers.refusal(1, B, 1, Intent::New);
    let process = format!("process {} of user", std::process::id());
    for part in ["tenant 'default'", &process, "from 127.0.0.1:", "since 20", "--take-over"] {
        assert!(
            refusal.cause() == Cause::Claimed && refusal.reason.as_str().contains(part),
            "{refusal}"
        );
    }

    servers.relays[0].0.freeze();
    let (_second, second_resume) = servers.open(1, B, 2, Intent::TakeOver).unwrap();
    servers.relays[0].0.signal(Signal::CONT);
    assert_eq!(cause_of_end(&first), Cause::TakenOver);

    drop(servers);
    let servers = Servers::start(wire, &folder);
    assert_eq!(servers.refusal(0, A, 2, first_resume).cause(), Cause::TakenOver);
    servers.open(0, B, 3, second_resume).unwrap();
    assert!(std::fs::read(folder.path().join("disk")).unwrap() == [0; 1 << 20]);
}

/// The target's next message that is not a probe.
fn next(link: &mut Link) -> ToRelay {
    wait_for("the target", || link.pipe.receive().unwrap().filter(|it| *it != ToRelay::Probe))
}

#[test]
fn a_link_replaces_only_one_that_was_made_with_the_same_key() {
    let folder = zcstore_harness::tempdir().unwrap();
    let keys = ["ours", "theirs"].map(|name| {
        let path = folder.path().join(name).display().to_string();
        Process::start("zcstore", ["keygen", &path]).wait().exited(0);
        (std::fs::read_to_string(&path).unwrap().parse::<Key>().unwrap(), path)
    });
    let flags = format!(
        "--listen-address 127.0.0.1 --listen-port 0 --capacity 1M --psk-file {} --psk-file {}",
        keys[0].1, keys[1].1
    );
    let (_target, address) = Deployment::start_target(&flags);
    let link = |key: usize, run| {
        let mut dialer =
            TcpDialer::new(address.clone(), PATIENCE).with_key(Some(keys[key].0.clone()));
        let mut link = wait_for("a link", || match dialer.poll_dial() {
            Poll::Ready(link) => Some(link.unwrap()),
            Poll::Pending => None,
        });
        let (relay, incarnation) = (RelayId([1; 16]), Incarnation([run; 16]));
        link.pipe.send(&ToTarget::Hello { features: Features::OURS, relay, incarnation }).unwrap();
        assert!(matches!(next(&mut link), ToRelay::Welcome { .. }));
        link
    };
    let mut ours = link(0, 1);
    let _theirs = link(1, 2);
    ours.pipe.send(&ToTarget::Probe).unwrap();
    assert_eq!(next(&mut ours), ToRelay::Alive);
    let _successor = link(0, 3);
    let reason =
        "has linked anew (if that keeps happening, it lists this target under two addresses)";
    assert!(matches!(next(&mut ours), ToRelay::Dropped(it) if it.reason.as_str() == reason));
}

fn a_reload_fences_a_failed_connection_that_its_relay_never_closes(wire: Wire) {
    let folder = zcstore_harness::tempdir().unwrap();
    let [config, socket] = ["config", "admin"].map(|it| folder.path().join(it));
    let configure = |name| {
        std::fs::write(&config, format!("volume = [{{ name = '{name}', memory = '1MiB' }}]"))
            .unwrap()
    };
    configure("old");
    let (target, address) = Deployment::start_target(&format!(
        "{FREE_PORT} {PATIENT} --config {} --admin-socket {}",
        config.display(),
        socket.display()
    ));
    let mut relay = crate::mock::Relay::link(&address, wire);
    let (_region, mut queue) = relay.ready();
    relay.call(greetings::open_on_link(wire));
    assert!(matches!(relay.answer(), zcstore_protocol::control::link::Answer::Failed(..)));
    assert_eq!(queue.status_of(READ), Status::OK);
    configure("new");
    let reload = format!("admin --socket {} reload --force", socket.display());
    zcstore_harness::Process::start("zcstore", reload.split(' ')).wait().exited(0);
    target.logs("closed volume 'old'");
}
