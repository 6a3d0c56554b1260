//! What the NIC itself lets a peer do with landing memory, and with a region under `push`.

use std::sync::Arc;
use std::time::Duration;

use zcstore_harness::{Wire, wait_for};
use zcstore_os::{Memory, MemoryFile};
use zcstore_verbs::inventory::Inventory;
use zcstore_verbs::{
    AckTimeout, Device, Direction, Domain, Exposed, GlobalRoute, Path, PeerAccess, Purpose,
    QueuePair, QueuePairConfig, Registration, Remote, Window, WorkQueues,
};

const BYTES: u32 = 4096;

/// Two queue pairs of one domain, connected to each other. Neither forbids anything itself.
fn pair(domain: &Arc<Domain>, device: &Device) -> [WorkQueues; 2] {
    let name = Wire::Verbs.device();
    let entry = Inventory::default().find(name.as_deref()).unwrap();
    let port = entry.port(None, name.as_deref()).unwrap();
    let (gid, live) = (
        port.gids.iter().max_by_key(|it| (it.kind, it.address.to_ipv4_mapped())).unwrap(),
        device.port(port.number).unwrap(),
    );
    let shape = QueuePairConfig {
        port: port.number,
        pkey_index: 0,
        sends: 8,
        receives: 1,
        max_message: BYTES,
        peer_access: PeerAccess::ReadWrite,
    };
    let ends = [(); 2].map(|()| QueuePair::new(domain, shape).unwrap());
    for (end, peer) in ends.iter().zip(ends.iter().rev()) {
        let global = Some(GlobalRoute { gid_index: gid.index, gid: gid.address, traffic_class: 0 });
        let (service_level, send_psn, receive_psn) = Default::default();
        let (number, lid, mtu) = (peer.number(), live.lid, live.mtu);
        end.connect(&Path {
            number,
            lid,
            global,
            mtu,
            service_level,
            send_psn,
            receive_psn,
            ack_timeout: AckTimeout::within(Duration::from_secs(2)),
            reads_issued: 1,
            reads_served: 1,
        })
        .unwrap();
    }
    ends.map(|end| WorkQueues::new(end, 64).unwrap())
}

/// Whether all the work that has been pushed succeeds.
fn succeeds(work: &mut WorkQueues) -> bool {
    work.signal_last();
    work.post().unwrap();
    wait_for("a completion", || match work.poll(drop).unwrap() {
        Ok(_) => (work.completed() == work.pushed()).then_some(true),
        Err(_) => Some(false),
    })
}

#[test]
#[ignore = "needs an RDMA device: tests/scripts/verbs"]
fn on_verbs_a_peer_reaches_only_what_was_opened_to_it() {
    use Direction::{FromPeer, ToPeer};
    let entry = Inventory::default().find(Wire::Verbs.device().as_deref()).unwrap();
    let device = Device::open(&entry).unwrap();
    let domain = Domain::new(&device).unwrap();
    let local =
        Registration::new(&domain, Memory::private(BYTES as usize).unwrap(), Purpose::Staging)
            .unwrap();
    let reaches = |peer: &mut WorkQueues, direction, remote| {
        peer.push_rdma(direction, &local, 0, BYTES, remote);
        succeeds(peer)
    };

    for attempt in ["another queue pair", "a read", "past its end", "after revocation"] {
        let ([mut owner, mut peer], [_other, mut stranger]) =
            (pair(&domain, &device), pair(&domain, &device));
        let window = Window::new(&domain, Memory::private(BYTES as usize).unwrap()).unwrap();
        let remote = window.remote();
        owner.bind(&window).unwrap();
        // Work completes in order, so this shows that the binding has.
        peer.push_receive(0, 1);
        peer.post().unwrap();
        owner.push_send(0, 1);
        assert!(succeeds(&mut owner) && reaches(&mut peer, ToPeer, remote));
        let is_reached = match attempt {
            "another queue pair" => reaches(&mut stranger, ToPeer, remote),
            "a read" => reaches(&mut peer, FromPeer, remote),
            "past its end" => {
                reaches(&mut peer, ToPeer, Remote { address: remote.address + 1, ..remote })
            }
            _ => {
                drop(window);
                reaches(&mut peer, ToPeer, remote)
            }
        };
        assert!(!is_reached, "{attempt}");
    }

    for (access, is_readable) in [(PeerAccess::ReadWrite, true), (PeerAccess::Write, false)] {
        let file = MemoryFile::create("test", BYTES as usize).unwrap();
        let region = Exposed::new(&domain, &file, access).unwrap();
        let [_relay, mut target] = pair(&domain, &device);
        assert!(reaches(&mut target, ToPeer, region.remote()));
        assert_eq!(reaches(&mut target, FromPeer, region.remote()), is_readable);
    }
}
