use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;
use crate::disk::identity::tests::admitted;

fn saved_file(path: &Path) -> Vec<u8> {
    StateFile::open(path).unwrap().0.save(&admitted());
    fs::read(path).unwrap()
}

#[test]
fn a_successor_finds_what_was_saved_last() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state");
    let evicted = Identity { fault: Some(Cause::Evicted), ..admitted() };
    let reader = Identity { access: crate::Access::ReadOnly, volume: None, ..admitted() };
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
        (with(8 * layout::VERSION_WORD, 2), "has version 2"),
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
