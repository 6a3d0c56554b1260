use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use zcstore_protocol::control::{Admission, BootId, Cause, ClientId, Epoch, Generation, VolumeId};

use super::*;
use crate::disk::identity::KnownVolume;
use crate::disk::identity::tests::admitted;

fn saved_file(path: &Path) -> Vec<u8> {
    StateFile::open(path).unwrap().0.save(&admitted());
    fs::read(path).unwrap()
}

#[test]
fn a_successor_finds_what_was_saved_last() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let evicted = Identity { fault: Some(Cause::Evicted), may_hold_claim: true, ..admitted() };
    let reader = Identity {
        access: crate::Access::ReadOnly,
        volume: None,
        has_rebooted: true,
        ..admitted()
    };
    let mut last = None;
    for (round, identity) in (0..).zip([
        Identity { epoch: Default::default(), volume: None, ..admitted() },
        admitted(),
        evicted,
        reader,
    ]) {
        let StateFile(state) = StateFile::open(&path).unwrap();
        assert_eq!(state.identity(), Ok(last.replace(identity)));
        assert_eq!((state.capacity(), state.durability().is_clean()), (round, round == 0));
        state.save(&identity);
        state.note_capacity(round + 1);
        state.durability().note_changes();
    }
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_memo_is_kept_unless_the_file_has_missed_changes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    saved_file(&path);
    let mut last = None;
    for words in [vec![7; Memo::MAX_WORDS], vec![], vec![1, 2]] {
        let mut memo = StateFile::open(&path).unwrap().memo();
        assert_eq!(memo.get(), last.replace(words.clone()));
        memo.set(&words);
    }

    fs::set_permissions(&path, PermissionsExt::from_mode(0o1600)).unwrap();
    let file = StateFile::open(&path).unwrap();
    assert_eq!((file.memo().get(), file.0.durability().is_clean()), (None, false));
    assert!(file.0.identity().unwrap().unwrap().epoch.0 > admitted().epoch.0 + 1_000_000);
    assert!(!file.0.file().unwrap().is_stale());
}

#[test]
fn a_wrong_file_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let good = saved_file(&path);
    let with = |index: usize, byte| {
        let mut bytes = good.clone();
        bytes[index] = byte;
        bytes
    };
    for (bytes, why) in [
        (vec![0; layout::FILE_BYTES], "not a state file"),
        (vec![0; 1 << 20], "not a state file"),
        (good[..5].into(), "not a state file"),
        (good[..20].into(), "it has 20 bytes"),
        (good[..4095].into(), "it has 4095 bytes"),
        ([&good[..], b"\n"].concat(), "it has 4097 bytes"),
        (with(8 * layout::VERSION_WORD, 3), "has version 3"),
        (with(8 * layout::CURRENT_RECORD, 2), "damaged"),
        (with(8 * layout::CURRENT_RECORD, 3), "damaged"),
        (with(8 * layout::RECORDS[0], 0), "damaged"),
    ] {
        fs::write(&path, &bytes).unwrap();
        let error = StateFile::open(&path).unwrap_err();
        assert!(error.cause() == Cause::Invalid && error.to_string().contains(why), "{error}");
        assert!(fs::read(&path).unwrap() == bytes);
    }
    let error = StateFile::open(folder.path()).unwrap_err();
    assert!(error.to_string().contains("not a regular file"), "{error}");
}

#[test]
fn one_disk_at_a_time_has_the_file_and_removes_only_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let StateFile(first) = StateFile::open(&path).unwrap();
    assert_eq!(StateFile::open(&path).unwrap_err().cause(), Cause::Claimed);

    fs::remove_file(&path).unwrap();
    let StateFile(second) = StateFile::open(&path).unwrap();
    first.remove_file();
    assert!(path.exists());
    second.remove_file();
    assert!(!path.exists());
}

/// The header and the current record of an NBD export of release 1f41fcf that was killed.
const VERSION_1: [(usize, &str); 2] = [
    (0, "7a6373746f72652073746174650a0000010000000000000001000000000000000000800000000000"),
    (
        256,
        "52626489298136be564f3ca74cdab4147d66aed993a75819a5c77d3657f85ca6\
         01000000000000000207000000000000f38a5b90ea4555ab958223bd32f2361f\
         7d66aed993a75819a5c77d3657f85ca631a442bec4554b96fa6cce823df31bd8\
         010000000000000060b366e3c8285b6c99e8dc7629ffea600100000000000000\
         01000000000000007ae15104e29cf5e1314794e0e4550c13d91a18e55b505fbe\
         a82fbc91048d9837",
    ),
];

#[test]
fn version_1_is_migrated_in_place_with_or_without_an_admission() {
    use blake2::Digest;
    let id = |number: u128| number.to_be_bytes();
    let boot = id(0x7d66aed993a75819a5c77d3657f85ca6);
    let volume = VolumeId(id(0x60b366e3c8285b6c99e8dc7629ffea60));
    for admission in [Some(Admission { volume, epoch: Epoch(1), generation: Generation(1) }), None]
    {
        let mut bytes = vec![0; layout::FILE_BYTES];
        for (start, hex) in VERSION_1 {
            for (index, byte) in bytes[start..][..hex.len() / 2].iter_mut().enumerate() {
                *byte = u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap();
            }
        }
        if admission.is_none() {
            let (record, checksum) = bytes[256..424].split_at_mut(136);
            record[41] &= !2;
            record[104..].fill(0);
            checksum.copy_from_slice(&blake2::Blake2s256::digest(record));
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        fs::write(&path, &bytes).unwrap();
        let held = zcstore_os::AccessLock::take(&fs::File::open(&path).unwrap(), 3).unwrap();

        let StateFile(state) = StateFile::open(&path).unwrap();
        let client = ClientId(id(0x52626489298136be564f3ca74cdab414));
        let expected = Identity {
            epoch: Epoch(1),
            volume: Some(KnownVolume { cache: boot, admission, was_read_only: false }),
            ..Identity::new(client, crate::Access::Exclusive, BootId(boot))
        };
        assert_eq!((state.identity(), state.capacity()), (Ok(Some(expected)), 8 << 20));
        bytes[8 * layout::VERSION_WORD] = 2;
        assert!(fs::read(&path).unwrap() == bytes);
        assert!(zcstore_os::AccessLock::is_held(&state.file().unwrap().file, 3..4));
        drop(held);
    }
}
