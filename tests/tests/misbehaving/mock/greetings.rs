//! The messages that open a stream, a link or a connection. Only this file knows their fields.

use std::time::Duration;

use zcstore_harness::Wire;
use zcstore_os::host;
use zcstore_protocol::control::link::{self, ToRelay, ToTarget};
use zcstore_protocol::control::{
    Access, Admission, Blob, Client, ClientId, Features, Host, Lineage, Preamble, Purpose, Text,
    Transport, channel,
};
use zcstore_protocol::{Geometry, Incarnation, RelayId};
use zcstore_transport::link::our_site;

/// So long that no server probes a mock's queue.
const IO_TIMEOUT: Duration = Duration::from_secs(60 * 60);

pub fn preamble(purpose: Purpose) -> [u8; Preamble::BYTES] {
    Preamble::clear(purpose).encode()
}

pub fn new_client() -> Client {
    Client { id: ClientId(host::random().unwrap()), ..Client::default() }
}

pub fn open() -> channel::Call {
    open_with("", IO_TIMEOUT)
}

pub fn open_with(volume: &str, io_timeout: Duration) -> channel::Call {
    channel::Call::Open {
        features: Features::OURS,
        volume: Text::of(volume),
        io_timeout,
        access: Access::ReadWrite,
        client: new_client(),
        host: Host::default(),
        allows_scratch: true,
    }
}

pub fn open_as(access: Access, client: Client) -> channel::Call {
    channel::Call::Open {
        features: Features::OURS,
        volume: Text::default(),
        io_timeout: IO_TIMEOUT,
        access,
        client,
        host: Host::default(),
        allows_scratch: true,
    }
}

/// From a relay that the target has not met.
pub fn hello() -> ToTarget {
    hello_with(Features::OURS)
}

pub fn hello_with(features: Features) -> ToTarget {
    let relay = RelayId(host::random().unwrap());
    ToTarget::Hello { features, relay, incarnation: Incarnation([1; 16]) }
}

pub fn welcome(wire: Wire) -> ToRelay {
    ToRelay::Welcome {
        features: Features::OURS,
        incarnation: Incarnation([2; 16]),
        offers: [transport(wire)].into_iter().collect(),
        site: our_site(),
    }
}

pub fn open_on_link(wire: Wire) -> link::Call {
    let (tenant, volume) = (Text::default(), Text::default());
    link::Call::Open {
        tenant,
        volume,
        transport: transport(wire),
        io_timeout: IO_TIMEOUT,
        access: Access::ReadWrite,
        features: Features::OURS,
        client: new_client(),
        process: None,
        host: Host::default(),
        allows_scratch: true,
    }
}

pub fn opened_on_link(geometry: Geometry, invitation: Blob) -> link::Answer {
    link::Answer::Opened {
        geometry,
        invitation,
        lineage: Lineage::default(),
        volume: Text::default(),
        is_urgent: false,
        admission: Admission::default(),
        has_lasting_claim: false,
        is_scratch: true,
    }
}

fn transport(wire: Wire) -> Transport {
    Transport::ALL.into_iter().find(|it| it.name() == wire.name()).unwrap()
}
