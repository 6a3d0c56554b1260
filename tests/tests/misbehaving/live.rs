//! Regions and queues that come and go, and calls that are refused, as they are on the wire.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use zcstore_harness::Wire;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Cause, link};
use zcstore_protocol::{QueueId, RegionId, Request, Status};

use crate::mock::{Initiator, Lent, READ, Relay, depth};
use crate::rig::Rig;

crate::on_shm_and_tcp![ids_are_used_again_and_a_refusal_takes_none,];

#[track_caller]
pub fn assert_refused(initiator: &Initiator, why: &str) {
    let Answer::Refused(fault) = initiator.answer() else { panic!("it was not refused") };
    assert!(fault.cause() == Cause::Invalid && fault.reason.as_str().contains(why), "{fault}");
}

fn ids_are_used_again_and_a_refusal_takes_none(wire: Wire) {
    let rig = Rig::new(wire);
    let initiator = Initiator::open(&rig.servers.channel);
    let call = |call: Call| {
        initiator.0.send(&call);
        initiator.answer()
    };
    let mut queue = initiator.open_queue(depth());
    let mut read_into = |region| queue.status_of(Request { region: RegionId(region), ..READ });
    assert_eq!(read_into(0), Status::OUT_OF_RANGE);
    let _regions: Vec<_> = (0..576).map(|_| initiator.lend()).collect();
    initiator.ask_to_lend(&[&Lent::new().file], Lent::BYTES as u64);
    assert_refused(&initiator, "at most 576 regions");

    assert_eq!(call(Call::Reclaim(RegionId(7))), Answer::Reclaimed);
    assert_eq!([6, 7, 8].map(&mut read_into), [Status::OK, Status::OUT_OF_RANGE, Status::OK]);
    initiator.0.send(&Call::Reclaim(RegionId(7)));
    assert_refused(&initiator, "named region 7, which does not exist");
    initiator.lend();
    assert_eq!(read_into(7), Status::OK);

    // More than a connection can have at once.
    for _ in 0..300 {
        assert_eq!(initiator.open_queue(depth()).status_of(READ), Status::OK);
        assert_eq!(call(Call::CloseQueue(QueueId(1))), Answer::QueueClosed);
    }
    initiator.0.send(&Call::CloseQueue(QueueId(1)));
    assert_refused(&initiator, "named queue 1, which does not exist");
    assert_eq!(read_into(0), Status::OK);
    initiator.close();
}

/// Closing the last reference to such a socket waits for as long as its data is unsent.
#[test]
fn a_descriptor_whose_closing_blocks_holds_up_no_other_connection() {
    type Send = fn(&Initiator, &TcpStream);
    let ways: [(Send, _); 4] = [
        (|it, socket| it.ask_to_lend(&[socket], Lent::BYTES as u64), "not a memfd"),
        (|it, socket| it.0.0.send(&[0, 3], &[socket.as_fd()]).unwrap(), "no place for"),
        (|it, socket| it.0.0.send(&[0; 8192], &[socket.as_fd()]).unwrap(), "more than"),
        (
            |it, socket| {
                it.0.pass(&[Lent::new().file]);
                it.0.pass(&[socket]);
            },
            "no place for",
        ),
    ];
    let rig = Rig::new(Wire::Shm);
    for (send, why) in ways {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        while socket.write(&[0; 1 << 16]).is_ok() {}
        set_socket_linger(&socket, Some(Duration::from_secs(600))).unwrap();

        let initiator = Initiator::open(&rig.servers.channel);
        rig.servers.relay.freeze();
        send(&initiator, &socket);
        drop(socket);
        rig.servers.relay.signal(rustix::process::Signal::CONT);
        let (other, _region, mut queue) = Initiator::ready(&rig.servers.channel);
        assert_eq!(queue.status_of(READ), Status::OK);
        other.close();
        drop(listener);
        initiator.assert_blamed(why);
    }
}

/// More than the socket for descriptors can hold.
#[test]
fn the_target_takes_the_descriptors_of_the_calls_that_it_refuses() {
    let rig = Rig::new(Wire::Shm);
    let mut relay = Relay::link(&rig.servers.address, Wire::Shm);
    relay.open();
    for _ in 0..2000 {
        relay.ask_to_lend(&[&Lent::new().file], 0);
        assert!(matches!(relay.answer(), link::Answer::Refused(_)));
    }
    relay.lend();
    relay.close();
}
