use std::time::Duration;

use proptest::prelude::*;
use zcstore_protocol::control::{
    Access, Blob, BootId, Cause, Client, ClientId, CodecError, Deframer, Epoch, Fault, Features,
    Host, Intent, Preamble, Purpose, Role, Text, Transport, channel, decode, encode, frame, link,
};
use zcstore_protocol::limits::{MAX_CONTROL_BYTES, MAX_DEPTH, MAX_TEXT_BYTES};
use zcstore_protocol::{
    ConnectionId, Depth, Operation, RegionId, RegionOffset, Reply, Request, Status, Tag,
    VolumeOffset,
};
use zerocopy::IntoBytes;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..=most)
}

fn text() -> impl Strategy<Value = Text> {
    prop::collection::vec(any::<char>(), 0..600).prop_map(|text| String::from_iter(text).into())
}

fn link_call() -> impl Strategy<Value = link::Call> {
    let transport = prop::sample::select(Transport::ALL.to_vec());
    prop_oneof![
        (text(), text(), transport, any::<Duration>()).prop_map(
            |(tenant, volume, transport, io_timeout)| {
                link::Call::Open {
                    tenant,
                    volume,
                    transport,
                    io_timeout,
                    access: Access::ReadOnly,
                    features: Features::OURS,
                    client: Client::default(),
                    process: None,
                    host: Host::default(),
                    allows_scratch: false,
                }
            }
        ),
        (any::<u64>(), bytes(3000))
            .prop_map(|(bytes, handle)| link::Call::Lend { bytes, handle: Blob(handle) }),
        (1..=usize::from(MAX_DEPTH), bytes(3000)).prop_filter_map("depth", |(depth, address)| {
            Some(link::Call::OpenQueue { depth: Depth::new(depth)?, address: Blob(address) })
        }),
        Just(link::Call::Close),
    ]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_call_survives_the_wire_and_no_part_of_it_decodes(id: u64, call in link_call()) {
        let message = link::ToTarget::Call(ConnectionId(id), call);
        let wire = encode(&message).unwrap();
        prop_assert_eq!(decode(&wire), Ok(message));
        for cut in [0, wire.len() / 2, wire.len() - 1] {
            prop_assert!(decode::<link::ToTarget>(&wire[..cut]).is_err());
        }
    }

    #[test]
    fn the_longest_explanation_fits_a_message(reason in text()) {
        let answer = channel::Answer::Ended(Fault::new(Role::Target, Cause::Io, reason.as_str()));
        prop_assert_eq!(decode(&encode(&answer).unwrap()), Ok(answer));
    }

    #[test]
    fn whatever_decodes_from_noise_encodes_to_the_same_value(
        noise in prop::collection::vec(prop_oneof![0..6u8, any::<u8>()], 0..80),
    ) {
        macro_rules! check {
            ($($message:ty),*) => {$(
                if let Ok(message) = decode::<$message>(&noise) {
                    prop_assert_eq!(decode(&encode(&message).unwrap()), Ok(message));
                }
            )*};
        }
        check!(channel::Call, channel::Answer, link::ToTarget, link::ToRelay);
    }

    #[test]
    fn frames_come_back_however_the_stream_is_cut(
        messages in prop::collection::vec(bytes(MAX_CONTROL_BYTES), 0..6),
        cut in 1..5000usize,
    ) {
        let mut stream = Vec::new();
        for message in &messages {
            frame(message, &mut stream).unwrap();
        }
        let (mut deframer, mut received) = (Deframer::default(), Vec::new());
        for piece in stream.chunks(cut) {
            deframer.push(piece);
            received.extend(std::iter::from_fn(|| deframer.pop().unwrap()));
        }
        prop_assert_eq!(received, messages);
    }

    #[test]
    fn text_is_bounded_and_prints_no_control_character(text in text()) {
        prop_assert!(text.as_str().len() <= MAX_TEXT_BYTES);
        prop_assert!(!text.to_string().chars().any(char::is_control));
    }
}

#[test]
fn an_overlong_frame_is_refused_before_its_body_arrives() {
    let mut deframer = Deframer::default();
    deframer.push(&4097u32.to_le_bytes());
    assert_eq!(deframer.pop(), Err(CodecError::TooLong(4097)));
}

#[test]
fn a_depth_out_of_range_does_not_decode() {
    for (depth, valid) in [(0u16, false), (1, true), (4096, true), (4097, false)] {
        assert_eq!(decode::<Depth>(&encode(&depth).unwrap()).is_ok(), valid, "{depth}");
    }
}

#[test]
fn the_preamble_tells_strangers_and_other_versions_apart() {
    let preamble = Preamble::clear(Purpose::Link);
    let mut wire = preamble.encode();
    assert_eq!(wire[..12], *b"ZCSTORE\0\x01\0\x02\0");
    assert_eq!(Preamble::decode(&wire), Ok(Some(preamble)));
    assert_eq!(Preamble::decode(&wire[..79]), Ok(None));
    assert_eq!(Preamble::decode(b"G"), Err(CodecError::Magic));
    wire[8] = 2;
    assert_eq!(Preamble::decode(&wire), Err(CodecError::Version(2)));
}

/// The examples of `docs/protocol.md`.
#[test]
fn the_wire_format_is_the_documented_one() {
    let tag = Tag { slot: 3, generation: 9 };
    let request = Request {
        tag,
        length: 4096,
        opcode: Operation::Write.into(),
        flags: 0,
        region: RegionId(1),
        landing: 0,
        region_offset: RegionOffset(0x2000),
        volume_offset: VolumeOffset(1 << 32),
    };
    let expected = [
        [3, 0, 9, 0, 0, 0x10, 0, 0],
        [2, 0, 1, 0, 0, 0, 0, 0],
        [0, 0x20, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 0, 0],
    ];
    assert_eq!(request.as_bytes(), expected.as_flattened());
    assert_eq!(Reply::new(tag, Status::MISALIGNED).as_bytes(), [3, 0, 9, 0, 3, 0, 0, 0]);

    let open = channel::Call::Open {
        features: Features::OURS,
        volume: Text::of("db"),
        io_timeout: Duration::from_secs(5),
        access: Access::ReadOnly,
        client: Client { id: ClientId([9; 16]), epoch: Epoch(3), intent: Intent::New },
        host: Host { name: Text::of("h"), boot: BootId([8; 16]), keeps_id: true },
        allows_scratch: true,
    };
    assert_eq!(
        encode(&open).unwrap(),
        [
            &[0, 255, 63, 2, b'd', b'b', 5, 0, 1, 1][..],
            &[9; 16],
            &[3, 0, 1, 1, b'h'],
            &[8; 16],
            &[1, 1, 1]
        ]
        .concat()
    );
}

#[test]
fn a_trailer_is_its_default_if_the_message_ends_before_it_and_is_never_read_in_part() {
    let open = |host| channel::Call::Open {
        features: Features::OURS,
        volume: Text::of("db"),
        io_timeout: Duration::from_secs(5),
        access: Access::ReadOnly,
        client: Client::default(),
        host,
        allows_scratch: false,
    };
    let wire =
        encode(&open(Host { name: Text::of("h"), boot: BootId([8; 16]), keeps_id: true })).unwrap();
    let after_host = wire.len() - 2;
    let before_host = after_host - 20;
    assert_eq!(decode(&wire[..before_host]), Ok(open(Host::default())));
    for cut in before_host + 1..after_host {
        assert!(decode::<channel::Call>(&wire[..cut]).is_err(), "{cut}");
    }
}

#[test]
fn a_cause_that_is_missing_or_from_a_later_release_is_unknown() {
    let cause = |wire: &[u8]| decode::<Fault>(wire).unwrap().cause();
    assert_eq!(cause(&[2, 1, b'x', 1, 12]), Cause::Claimed);
    assert_eq!([cause(&[2, 1, b'x']), cause(&[2, 1, b'x', 1, 250])], [Cause::Unknown; 2]);
}
