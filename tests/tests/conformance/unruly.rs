//! Requests that must be refused, from the library's users and from initiators that bypass it.

use std::task::Poll;

use zcstore_client as client;
use zcstore_harness::{Backend, BlockingIo, PATIENCE, READ, Stack, wait_for};
use zcstore_os::Region;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{
    Access, Client, ClientId, Features, Host, Preamble, Purpose, Role, Text,
};
use zcstore_protocol::{
    Depth, Opcode, Operation, RegionId, RegionOffset, Reply, Request, Status, Tag, VolumeOffset,
};
use zcstore_transport::{InitiatorChannel, Messages, Requester};

/// An initiator with an 8 KiB region that sends whatever it is told to.
struct Raw {
    channel: Box<dyn InitiatorChannel>,
    queue: Box<dyn Requester<Request>>,
}

/// As the client library does, this keeps the control path polled.
fn ready<T>(
    channel: &mut dyn InitiatorChannel,
    mut poll: impl FnMut() -> Poll<zcstore_transport::Result<T>>,
) -> T {
    wait_for("the queue", || {
        assert_eq!(channel.receive::<Answer>().unwrap(), None);
        if let Poll::Ready(it) = poll() { Some(it.unwrap()) } else { None }
    })
}

fn answer(channel: &mut dyn InitiatorChannel) -> Answer {
    wait_for("an answer", || channel.receive().unwrap())
}

fn call(channel: &mut dyn InitiatorChannel, call: Call) -> Answer {
    channel.send(&call).unwrap();
    answer(channel)
}

/// A channel on which a connection has been opened, and nothing more.
fn attach(stack: &Stack) -> Box<dyn InitiatorChannel> {
    let mut channel = stack.open_channel();
    channel.send_bytes(&Preamble::clear(Purpose::Channel).encode()).unwrap();
    let open = Call::Open {
        features: Features::OURS,
        client: Client { id: ClientId(zcstore_os::host::random().unwrap()), ..Client::default() },
        host: Host::default(),
        allows_scratch: true,
        volume: Text::default(),
        io_timeout: PATIENCE,
        access: Access::ReadWrite,
    };
    assert!(matches!(call(&mut *channel, open), Answer::Opened { .. }));
    channel
}

impl Raw {
    fn connect(stack: &Stack) -> Self {
        let mut channel = attach(stack);
        let handle =
            channel.export_region(RegionId(0), &Region::create(1, 8192, 8192).unwrap().0).unwrap();
        assert_eq!(call(&mut *channel, Call::Lend { bytes: 8192, handle }), Answer::Lent);

        let depth = Depth::new(4).unwrap();
        let mut queue = channel.plan_queue(depth).unwrap()().unwrap();
        let address = ready(&mut *channel, || queue.poll_address());
        let Answer::QueueOpened { address } =
            call(&mut *channel, Call::OpenQueue { depth, address })
        else {
            panic!("no queue");
        };
        queue.connect(&address).unwrap();
        ready(&mut *channel, || queue.poll_open());
        Self { channel, queue }
    }

    fn send(&mut self, request: Request) {
        wait_for("room", || (self.queue.submit(&[request]).unwrap() == 1).then_some(()));
        self.drive();
    }

    fn drive(&mut self) {
        self.queue.flush().unwrap();
        self.queue.progress().unwrap();
    }

    fn status_of(&mut self, request: Request) -> Status {
        self.send(request);
        let mut reply = [Reply::new(Tag::PROBE, Status::OK)];
        wait_for("a reply", || {
            self.drive();
            (self.queue.receive(&mut reply).unwrap() == 1).then_some(())
        });
        assert_eq!(reply[0].tag, request.tag);
        reply[0].status
    }
}

pub fn the_relay_refuses_a_bad_request(backend: Backend) {
    let stack = Stack::new(backend);
    let mut raw = Raw::connect(&stack);
    let cases = [
        (Request { opcode: Opcode(99), ..READ }, Status::UNSUPPORTED),
        (Request { flags: 0x80, ..READ }, Status::UNSUPPORTED),
        (Request { length: 0, ..READ }, Status::OUT_OF_RANGE),
        (Request { length: 100, ..READ }, Status::MISALIGNED),
        (Request { region: RegionId(1), ..READ }, Status::OUT_OF_RANGE),
        (Request { region_offset: RegionOffset(4608), ..READ }, Status::OUT_OF_RANGE),
        (Request { region_offset: RegionOffset(!4095), ..READ }, Status::OUT_OF_RANGE),
        (Request { volume_offset: VolumeOffset(1), ..READ }, Status::MISALIGNED),
        (Request { volume_offset: VolumeOffset(!4095), ..READ }, Status::OUT_OF_RANGE),
        (Request { opcode: Operation::Write.into(), ..READ }, Status::OK),
    ];
    for (request, status) in cases {
        assert_eq!(raw.status_of(request), status, "{request:?}");
    }
}

pub fn reusing_a_slot_ends_only_that_connection(backend: Backend) {
    let (stack, volume) = Stack::late(backend);
    let mut bystander = BlockingIo::new(stack.connect(), 4096);
    let mut raw = Raw::connect(&stack);
    volume.set_stalled(true);
    raw.send(READ);
    raw.send(READ);
    let answer: Answer = wait_for("the end", || {
        // It fails once the relay has closed the queue.
        let _ = raw.queue.flush().and_then(|()| raw.queue.progress());
        raw.channel.receive().unwrap()
    });
    volume.set_stalled(false);
    assert!(matches!(answer, Answer::Ended(fault) if fault.role == Role::Initiator));
    assert_eq!(bystander.read(0, 4096).unwrap(), [0; 4096]);
}

pub fn the_library_refuses_a_bad_request(backend: Backend) {
    let stack = Stack::new(backend);
    let mut disk = BlockingIo::new(stack.connect(), 4096);
    let client::Geometry { capacity, io_alignment, .. } = disk.connection.geometry();
    let refusal = |result: Result<_, client::Error>| result.map(drop).unwrap_err().to_string();
    assert_eq!(
        refusal(disk.read(capacity, 4096)),
        format!(
            "4096 bytes at offset {capacity} reach outside the volume, which spans 0 to {capacity}"
        )
    );
    assert_eq!(
        refusal(disk.read(10, 4096)),
        format!("volume offset 10 is not a multiple of {io_alignment}")
    );
    assert_eq!(refusal(disk.read(0, 8192)), "length 8192 is more than the 4096 allowed");

    let mut queue = disk.connection.open_queue(1).unwrap();
    let foreign = stack.connect().lend(1, 4096).unwrap().remove(0);
    let rejected = queue.submit(client::Request::read(0, foreign)).unwrap_err();
    assert!(rejected.to_string().contains("another connection"), "{rejected}");
    assert_eq!(disk.read(0, 4096).unwrap(), [0; 4096]);
}

pub fn an_unknown_volume_is_named(backend: Backend) {
    let stack = Stack::new(backend);
    let refusal = stack.connect_with(|options| options.volume = Some("d\x1bb".into())).unwrap_err();
    assert_eq!(refusal.to_string(), r"the target has no volume 'd\u{1b}b', only its default one");
    stack.connect().close().unwrap();
}
