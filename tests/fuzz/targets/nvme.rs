//! NVMe/TCP's PDUs, and the commands in them: fabrics, admin and I/O.

#![no_main]

use zcstore_fuzz::pieces;
use zcstore_nvme::auth::{Key, KeyKind};
use zcstore_nvme::fuzzing::{Role, derive_tls_key, play};

const ROLES: [Role; 4] = [Role::Authentication, Role::Discovery, Role::Admin, Role::Io];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[choice, cuts @ ..], rest)) = bytes.split_first_chunk::<5>() else { return };
    // Most inputs get a sound start, and sound headers around their commands, which no fuzzer would find.
    let stream = match choice >> 2 {
        0 => rest.to_vec(),
        1 => {
            derive_tls_key(rest);
            return drop(str::from_utf8(rest).map(|text| Key::parse(text, KeyKind::Tls)));
        }
        2..16 => [&start(), rest].concat(),
        _ => [start(), enable(), framed(rest)].concat(),
    };
    let _ = play(ROLES[usize::from(choice & 3)], pieces(&stream, cuts));
});

fn pdu(kind: u8, header: &[u8], data: &[u8]) -> Vec<u8> {
    let length = 8 + header.len();
    let bytes = ((length + data.len()) as u32).to_le_bytes();
    [&[kind, 0, length as u8, length as u8], &bytes, header, data].concat()
}

fn start() -> Vec<u8> {
    let (mut command, mut data) = ([0; 64], [0; 1024]);
    (command[0], command[4], command[33], command[39], command[44]) = (0x7F, 1, 4, 1, 127);
    data[16..18].fill(0xFF);
    data[256..261].copy_from_slice(b"nqn.a");
    data[512..517].copy_from_slice(b"nqn.b");
    [pdu(0, &[0; 120], &[]), pdu(4, &command, &data)].concat()
}

fn enable() -> Vec<u8> {
    let mut command = [0; 64];
    (command[0], command[44], command[48]) = (0x7F, 0x14, 1);
    pdu(4, &command, &[])
}

/// Each piece of the input is a kind, a length of data, a header, and the start of that data.
fn framed(mut input: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    while let Some(&[kind, length]) = input.split_off(..2) {
        let (kind, header_bytes) = if kind & 1 == 0 { (4, 64) } else { (6, 16) };
        let Some(header) = input.split_off(..header_bytes) else { break };
        let bytes = usize::from(length & 0x7F) * if length < 0x80 { 1 } else { 512 };
        let mut data = input.split_off(..bytes.min(128)).unwrap_or_default().to_vec();
        data.resize(bytes, 0);
        stream.extend(pdu(kind, header, &data));
    }
    stream
}
