//! Mock targets before a direct client, which has no relay to check what they send.

use std::net::TcpListener;
use std::thread;

use zcstore_client::{self as client, Connection, Error, Peer};
use zcstore_harness::{Wire, client_options, complete};
use zcstore_protocol::{Reply, Request, Status, Tag};

use crate::mock::{BLOCK, Queue, Stream, Target, depth};
use crate::unsound;

crate::on_shm_and_tcp![
    a_reply_to_nothing_in_flight_ends_the_connection,
    garbage_on_the_link_ends_the_connection
];

/// The mock's side of a client that has a read and a write in flight.
struct Mock {
    target: Target,
    queue: Queue<Reply, Request>,
    read: Tag,
    write: Tag,
}

/// Asserts that both requests fail for `why`, as the target's fault, once it has misbehaved.
#[track_caller]
fn assert_blamed(wire: Wire, why: &str, misbehave: impl FnOnce(&mut Mock)) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let options = client_options(&format!("--target {address} {} --write-mode pull", wire.flags()));
    let serving = thread::spawn(move || {
        let target = Target::new(listener, String::new(), wire);
        (target.serve_direct(), target)
    });
    let connection = Connection::open(&options).unwrap();
    let mut buffers = connection.lend(2, BLOCK).unwrap();
    let mut ours = connection.open_queue(depth().get()).unwrap();
    let ((mut queue, _socket), target) = serving.join().unwrap();
    let [read, write] = [client::Request::read, client::Request::write].map(|make| {
        ours.submit(make((buffers.len() * BLOCK) as u64, buffers.remove(0))).unwrap();
        ours.send();
        queue.receive().tag
    });

    let mut mock = Mock { target, queue, read, write };
    misbehave(&mut mock);
    let completions = complete(&mut ours);
    // Or the client would wait for it to acknowledge the close.
    drop(mock);
    assert_eq!(completions.len(), 2);
    for completion in completions {
        let error = completion.result.unwrap_err();
        let (Error::Ended { peer, .. } | Error::OutcomeUnknown { peer, .. }) = error else {
            panic!("{error}");
        };
        assert!(peer == Peer::Target && error.to_string().contains(why), "{error}");
    }
}

fn a_reply_to_nothing_in_flight_ends_the_connection(wire: Wire) {
    for tag in unsound::TAGS {
        assert_blamed(wire, "which is not in flight", |mock| {
            let tag = if [mock.read, mock.write].contains(&tag) {
                Tag { generation: 9, ..tag }
            } else {
                tag
            };
            mock.queue.send(Reply::new(tag, Status::OK));
        });
    }
}

fn garbage_on_the_link_ends_the_connection(wire: Wire) {
    for (message, why) in unsound::link_messages(wire) {
        assert_blamed(wire, why, |mock| mock.target.link.write(&Stream::framed(&message)));
    }
}

#[test]
fn a_wild_ring_count_ends_the_connection() {
    // The client has taken the answer to its probe.
    for count in unsound::ring_counts(1) {
        assert_blamed(Wire::Shm, "waiting messages in a ring", |mock| {
            mock.queue.rings().claim(count)
        });
    }
}

#[test]
fn an_unsound_frame_ends_the_connection() {
    for (case, (_, why)) in unsound::reply_frames(Tag::PROBE, Tag::PROBE).into_iter().enumerate() {
        assert_blamed(Wire::Tcp, why, |mock| {
            mock.queue.stream().write(&unsound::reply_frames(mock.read, mock.write)[case].0);
        });
    }
}
