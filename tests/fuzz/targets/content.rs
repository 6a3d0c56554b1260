//! `--binary-content`: an SBC file's header, or a raw file.

#![no_main]

use target_rdma::fuzzing::load;
use zcstore_fuzz::file_of;
use zcstore_protocol::limits::MAX_TRANSFER;

const SBC_MAGIC: [u8; 8] = 0xDEAD_F00D_1337_FADE_u64.to_be_bytes();

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let expected = match bytes.strip_prefix(&SBC_MAGIC) {
        None => Some((None, bytes.to_vec())),
        Some(rest) => sbc(rest),
    };
    assert_eq!(load(file_of(bytes).path()), expected);
});

fn sbc(after_magic: &[u8]) -> Option<(Option<u32>, Vec<u8>)> {
    let (size, rest) = after_magic.split_first_chunk()?;
    let (count, blocks) = rest.split_first_chunk()?;
    let [size, count] = [*size, *count].map(u32::from_be_bytes);
    let is_sound = size.is_multiple_of(64)
        && size <= MAX_TRANSFER
        && !blocks.is_empty()
        && blocks.len() as u64 == u64::from(size) * u64::from(count);
    is_sound.then(|| (Some(size), blocks.to_vec()))
}
