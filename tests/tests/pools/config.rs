//! Mistakes in the flags and tables of pools.

use std::fs;
use std::os::unix::fs::symlink;

use zcstore_harness::{FREE_PORT, Process, tempdir, tempdir_in};

#[test]
fn a_mistake_in_a_table_is_named_with_its_line() {
    let folder = tempdir().unwrap();
    fs::create_dir(folder.path().join("vms")).unwrap();
    symlink("vms", folder.path().join("link")).unwrap();
    let check = |text: &str| {
        let path = folder.path().join("config");
        fs::write(&path, text.replace("POOL", "[[pool]]\nname = 'vms'\nfolder = 'vms'\n")).unwrap();
        Process::start("target_rdma", ["--check", "--config", path.to_str().unwrap()]).wait()
    };
    check("POOL").exited(0);
    for (text, complaint) in [
        ("[[pool]]\nname = 'vms'", "line 2, key `name`: a pool has either `folder` or `rbd`"),
        ("[[pool]]\nname = 'a/b'\nfolder = 'vms'", "line 2, key `name`: a pool's name has"),
        ("[[pool]]\nname = 'p'\nfolder = 'typo'", "line 3, key `folder`: cannot use the folder"),
        ("[[pool]]\nname = 'p'\nfolder = '.'", "reach the configuration"),
        ("[[pool]]\nname = 'p'\nrbd = 'a/b/c'", "line 3, key `rbd`: expected"),
        ("[pool]\nname = 'p'", "[[pool]], in double brackets"),
        ("POOLmax_size = 0", "line 4, key `max_size`"),
        ("POOLceph_user = 'x'", "line 4, key `ceph_user`"),
        ("POOLPOOL", "there is another pool 'vms'"),
        ("POOL[[pool]]\nname = 'b'\nfolder = 'link'", "reach pool 'b'"),
        ("POOL[[volume]]\nname = 'db'\nfile = 'link/db'\ncapacity = '1M'", "reach volume 'db'"),
        ("POOL[[volume]]\nname = 'vms/db'\nmemory = '1M'", "would seem to be in this pool"),
        (
            "[[pool]]\nname = 'p'\nrbd = 'r'\n[[volume]]\nname = 'db'\nrbd = 'r/db'",
            "a namespace of its own",
        ),
        (
            "POOL[[tenant]]\nname = 't'\npools = ['vm']",
            "line 6, key `pools`: there is no [[pool]] named 'vm'",
        ),
        ("POOL[[tenant]]\nname = 't'\nvolumes = ['vms/']", "there is no [[volume]] named"),
    ] {
        check(text).exited(2).logged(complaint);
    }
}

#[test]
fn a_mistake_in_the_flags_is_refused() {
    let (folder, memory) = (tempdir().unwrap(), tempdir_in("/dev/shm").unwrap());
    let (path, memory) = (folder.path().display(), memory.path().display());
    for (flags, complaint) in [
        (format!("--pool {path}"), "NAME=FOLDER"),
        (format!("--pool vms={path}/typo"), "create it, or mount its disk"),
        (format!("--pool vms={memory}"), "--volatile"),
        (format!("--pool vms={path} --pool vms=/"), "given twice"),
        (format!("--pool vms={path} --capacity 1G"), "zcstore volume create"),
        (format!("--pool vms={path} --backing-file {path}/a --capacity 1M"), "a folder of its own"),
        (format!("--pool vms={path} --config a"), "cannot be used with"),
    ] {
        Process::start("target_rdma", format!("{FREE_PORT} {flags}").split(' '))
            .wait()
            .exited(2)
            .logged(complaint);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
