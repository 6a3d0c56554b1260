//! The target's `--config` and the relay's `--tenant`.

#![no_main]

use std::fs;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Without a slash, plain or escaped, every path stays in the folder.
    if !["/", "\\u", "\\U", "\\x"].iter().any(|it| text.contains(it)) {
        config(text);
    }
    for name in comch_to_rdma::fuzzing::tenant(text).into_iter().flatten() {
        assert!(!name.is_empty() && !name.contains(char::is_control) && text.contains(&name));
    }
});

fn config(text: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, text).unwrap();
    let mistake = target_rdma::fuzzing::mistake_in(&path);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    if let Some(mistake) = mistake.filter(|_| !text.contains('\0')) {
        let (_, place) = mistake.split_once(", line ").unwrap();
        let line: usize = place.split([',', ':']).next().unwrap().parse().unwrap();
        assert!((1..=text.split(['\n', '\r']).count()).contains(&line));
    }
}
