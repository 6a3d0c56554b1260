//! Who may use and manage a pool, and how large it may get.

use zcstore_client::{Access, Cause, DiskStatus, NewVolume};
use zcstore_harness::wait_for;

use crate::rig::{CALIBRATION, Folder, Tenant};
use crate::site::{MIB, Site, cause, write};

fn config() -> String {
    let tenants = "
        [[volume]]\nname = 'db'\nmemory = '1M'
        [[pool]]\nname = 'vms'\nfolder = 'vms'\nmax_size = '4M'
        [[pool]]\nname = 'other'\nfolder = 'other'
        [[tenant]]\nname = 'owner'\npools = ['vms']\nmanaged_pools = ['vms']\nvolumes = ['db']
        [[tenant]]\nname = 'user'\npools = ['vms']
        [[tenant]]\nname = 'manager'\nmanaged_pools = ['vms', 'other']
        [[tenant]]\nname = 'reader'\nread_only_pools = ['vms']\npools = ['other']\nmanaged_pools = ['other']
        [[tenant]]\nname = 'stranger'\nread_only_volumes = ['db']\n";
    format!("{tenants}{CALIBRATION}{}", CALIBRATION.replace("vms/", "db"))
}

#[test]
fn using_and_managing_are_rights_apart() {
    let site = Folder::configured(&config());
    let [owner, user, manager, reader, stranger] =
        ["owner", "user", "manager", "reader", "stranger"].map(|name| Tenant(&site, name));
    owner.create("vms/a", &[1; 512]);
    owner.run("snapshot create vms/a@s").exited(0);

    user.write("vms/a", &[2; 512]);
    assert!(reader.open("vms/a", Access::Exclusive).unwrap().geometry().read_only);
    for words in [
        "volume create vms/b --size 1M",
        "volume resize vms/a --size 2M",
        "volume set vms/a --max-iops 1",
        "volume remove vms/a",
        "volume release vms/a",
        "snapshot create vms/a@t",
        "snapshot rollback vms/a@s",
        "snapshot remove vms/a@s",
    ] {
        user.run(words).exited(1).logged("managed_pools");
        stranger.run(words).exited(1).logged("has no pool 'vms' for this tenant");
    }
    assert_eq!(user.listed("vms/a")["size"], MIB);
    stranger.run("volume list").exited(1).logged("has no pool");
    assert_eq!(cause(stranger.pools().volumes("vms")), Cause::NoSuchVolume);
    assert_eq!(cause(stranger.open("vms/a", Access::ReadOnly)), Cause::NoSuchVolume);
    stranger.run("volume release db").exited(1).logged("may only read");
    owner.run("volume release db").exited(0);

    assert_eq!(cause(manager.open("vms/a@s", Access::ReadOnly)), Cause::Denied);
    manager.run("volume create other/b --from vms/a@s").exited(1).logged("may not read pool 'vms'");
    reader.run("volume create other/b --from vms/a@s").exited(0);
    assert_eq!(reader.read("other/b")[..512], [1; 512]);
    assert!(manager.run("status --interval 1ms").exited(0).stdout.starts_with("tenant manager"));
}

#[test]
fn a_draft_is_only_for_the_tenant_that_imports_it() {
    let site = Folder::configured(&config());
    let pools = Tenant(&site, "manager").pools();
    let import = pools.import("vms/a", &NewVolume::empty(MIB as u64), "test").unwrap();
    write(import.disk(), 0, &[1; 512]).unwrap();
    let draft =
        format!("vms/{}", site.stored().iter().find(|name| name.contains("draft")).unwrap());
    assert_eq!(cause(Tenant(&site, "owner").open(&draft, Access::ReadOnly)), Cause::NoSuchVolume);
    assert_eq!(cause(Tenant(&site, "user").open(&draft, Access::ReadOnly)), Cause::Denied);
    assert_eq!(import.publish(), Ok(true));
    assert_eq!(Tenant(&site, "user").read("vms/a")[..512], [1; 512]);
    site.target().logs("tenant 'manager', host");
    assert!(
        site.target()
            .logs("created volume 'vms/a' of 1 MiB from the file 'test'")
            .contains("tenant 'manager'")
    );
}

#[test]
fn the_limit_counts_volumes_and_drafts_even_in_a_race() {
    let site = Folder::configured(&config());
    let (pools, size) = (Tenant(&site, "owner").pools(), NewVolume::empty(MIB as u64));
    let import = pools.import("vms/draft", &size, "test").unwrap();
    // With these to list, a count takes long enough for a draft to get its name meanwhile.
    for number in 0..3000 {
        std::fs::File::create(site.path(&format!("vms/empty-{number}"))).unwrap();
    }
    let names = Vec::from_iter((0..8).map(|number| format!("vms/{number}")));
    for _ in 0..20 {
        for name in &names {
            pools.remove(name).unwrap();
        }
        let created = std::thread::scope(|scope| {
            let create = |name| pools.create(name, &size).map_err(|error| error.cause());
            let threads =
                Vec::from_iter(names.iter().map(|name| scope.spawn(move || create(name))));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let refused = created.iter().filter(|outcome| **outcome == Err(Cause::NoSpace));
        assert_eq!(refused.count(), 5, "{created:?}");
    }
    import.publish().unwrap();
    assert_eq!(pools.create("vms/draft", &size), Ok(false));
    assert_eq!(cause(pools.resize("vms/draft", 2 * MIB as u64, true)), Cause::NoSpace);

    assert_eq!(site.reload(&config().replace("4M", "5M"), "").exited(0).stdout.lines().count(), 1);
    assert_eq!(pools.resize("vms/draft", 2 * MIB as u64, false), Ok(true));
}

#[test]
fn a_reload_ends_only_the_connections_that_have_lost_their_right() {
    let site = Folder::configured(&config());
    let [owner, user] = ["owner", "user"].map(|name| Tenant(&site, name));
    for name in ["vms/a", "vms/b"] {
        owner.create(name, &[1; 512]);
    }
    let (kept, lost) = (
        owner.open("vms/a", Access::Exclusive).unwrap(),
        user.open("vms/b", Access::Exclusive).unwrap(),
    );

    let moved = config().replace("folder = 'vms'", "folder = 'state'");
    site.reload(&moved, "").exited(1).logged("--force");
    let changed = config().replace("'user'\npools", "'user'\nread_only_pools");
    assert!(site.reload(&changed, "").exited(0).stdout.contains("only read volume 'vms/b'"));
    wait_for("the writer's end", || (lost.status() != DiskStatus::Connected).then_some(()));
    write(&kept, 0, &[2; 512]).unwrap();
    assert_eq!(kept.outages().reconnects, 0);
}
