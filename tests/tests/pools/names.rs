//! A name reaches nothing outside its pool.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::fs::{CWD, Mode, mkfifoat};
use zcstore_client::{Access, Cause, NewVolume};
use zcstore_harness::{Process, Wire};

use crate::rig::Folder;
use crate::site::{MIB, Site, cause};

const BAD_NAMES: [&str; 9] = [
    "vms/..",
    "vms/../secret",
    "vms/../other/a",
    "vms//secret",
    "vms/-rf",
    "vms/.hidden",
    "vms/a\nb",
    "vms/a\u{1b}[2J",
    "vms/a@../../secret",
];

#[test]
fn bad_names_are_refused_by_the_tool_and_by_the_target() {
    let site = Folder::new(Wire::Tcp.direct());
    fs::write(site.path("secret"), vec![7; MIB]).unwrap();
    let long = format!("vms/{}", "a".repeat(300));
    for name in BAD_NAMES.into_iter().chain([&*long]) {
        let words = ["volume", "create", "--size=1M", "--target", &site.address, "--", name];
        Process::start("zcstore", words).wait().exited(2).logged("name");
        // These two send the name as it is.
        assert_eq!(cause(site.open(name, Access::ReadOnly)), Cause::NoSuchVolume, "{name}");
        assert_eq!(cause(site.pools().release(name)), Cause::Invalid, "{name}");
    }
    assert!(site.stored().is_empty());
    assert!(!site.target().log().contains('\u{1b}'));
}

#[test]
fn what_is_planted_in_the_folder_is_never_followed() {
    let (site, secret) = (Folder::new(Wire::Tcp.direct()), vec![7; MIB]);
    fs::write(site.path("secret"), &secret).unwrap();
    site.create("vms/a", &[1; 512]);
    for link in ["link", "a@link"] {
        symlink(site.path("secret"), site.pool.join(link)).unwrap();
    }
    symlink(site.path("absent"), site.pool.join("dangling")).unwrap();
    symlink("/dev/zero", site.pool.join("device")).unwrap();
    mkfifoat(CWD, site.pool.join("fifo"), Mode::RWXU).unwrap();
    fs::create_dir(site.pool.join("folder")).unwrap();
    fs::write(site.pool.join("notes"), "a key, perhaps").unwrap();

    let (pools, before) = (site.pools(), site.stored());
    for name in
        ["link", "dangling", "device", "fifo", "folder", "notes"].map(|name| format!("vms/{name}"))
    {
        let outcomes = [
            site.open(&name, Access::Exclusive).map(drop),
            pools.create(&name, &NewVolume::empty(MIB as u64)).map(drop),
            pools.resize(&name, 2 * MIB as u64, false).map(drop),
            pools.set_limits(&name, Some(1), None).map(drop),
            pools.create_snapshot(&format!("{name}@s")).map(drop),
            pools.remove(&name).map(drop),
        ];
        assert_eq!(outcomes.map(cause), [Cause::NoSuchVolume; 6], "{name}");
    }
    let outcomes = [
        site.open("vms/a@link", Access::ReadOnly).map(drop),
        pools.create("vms/b", &NewVolume::clone_of("vms/a@link")).map(drop),
        pools.roll_back("vms/a@link"),
        pools.create_snapshot("vms/a@link").map(drop),
    ];
    assert_eq!(outcomes.map(cause), [Cause::NoSuchVolume; 4]);
    assert_eq!(
        (pools.volumes("vms").unwrap().len(), pools.snapshots("vms/a").unwrap().len()),
        (1, 0)
    );
    assert_eq!(site.stored(), before);
    assert!(
        fs::read(site.path("secret")).unwrap() == secret
            && !fs::exists(site.path("absent")).unwrap()
    );
}
