//! Who reaches which volume.

use zcstore_harness::{BlockingIo, Deployment, Public, Route, Wire, unique_channel};

use crate::rig::{BRIEF, NEIGHBOURS, Site};

fn a_tenant_reaches_only_its_own_volumes_and_learns_of_no_others(route: Route) {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    let _relay = site.reach(route, &address, &["ann", "bob"]).ready();
    for (tenant, volume, mebibytes) in [("ann", "db", 1), ("bob", "payroll", 2)] {
        assert_eq!(site.connect(tenant, volume).unwrap().geometry().capacity, mebibytes << 20);
    }
    let refusal = |volume| site.connect("ann", volume).err().unwrap().to_string();
    assert!(refusal("absent").contains("no volume 'absent' for this tenant, only 'db', 'library'"));
    assert_eq!(refusal("payroll"), refusal("absent").replace("absent", "payroll"));

    site.initiator("ann", BRIEF).wait().exited(1).logged("give --volume one of 'db', 'library'");
    site.initiator("ann", &format!("{BRIEF} --volume library")).wait().exited(0);
    let view = site.status("ann", "--interval 1ms").stdout;
    assert!(view.contains("library") && !view.contains("payroll") && !view.contains("bob"));
}

fn a_read_only_grant_sees_the_writers_data_and_cannot_change_it(route: Route) {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    let _relay = site.reach(route, &address, &["ann", "bob"]).ready();
    let disk = |tenant, volume| BlockingIo::new(site.connect(tenant, volume).unwrap(), 4096);
    disk("ann", "library").write(0, &[7; 4096]).unwrap();
    let mut reader = disk("bob", "library");
    assert!(reader.connection.geometry().read_only);
    assert!(reader.write(0, &[8; 4096]).is_err());
    assert_eq!(reader.read(0, 4096).unwrap(), [7; 4096]);
    assert_eq!(disk("bob", "payroll").read(0, 4096).unwrap(), [0; 4096]);
}

#[test]
fn an_unknown_or_default_tenant_is_refused_and_the_others_are_served() {
    let site = Site::calibrated(NEIGHBOURS);
    let (_target, address) = site.target("");
    let default = format!("--command-channel-name {}", site.channel(""));
    let _relay = site.relay(&address, &["ann", "eve"], &default);
    let stranger = site.initiator("eve", BRIEF).wait().exited(1).logged("has no tenant 'eve'");
    assert!(!stranger.stderr.contains("bob"));
    site.initiator("", BRIEF).wait().exited(1).logged("name one with --tenant");
    site.connect("ann", "db").unwrap();
}

#[test]
fn without_tenants_the_default_one_has_every_volume() {
    let site = Site::new(NEIGHBOURS.split("tenant =").next().unwrap());
    let named = format!("--tenant ann,channel={}", site.channel("ann"));
    let deployment = Deployment::with_flags(Wire::Shm, &site.config_flag(), &named);
    for volume in ["db", "payroll", "library"] {
        deployment
            .benchmark(&format!("{BRIEF} --operation write --allow-overwrite --volume {volume}"));
    }
    site.initiator("ann", BRIEF).wait().exited(1).logged("only its default one");
}

#[test]
#[ignore = "needs root: tests/scripts/verbs"]
fn as_root_one_tenants_user_is_refused_on_anothers_channel() {
    let (site, public) = (Site::calibrated(NEIGHBOURS), Public::new());
    let (_target, address) = site.target("--no-auth");
    let [ann, bob] = [unique_channel(), format!("{}/channel", public.path().display())];
    let tenants =
        format!("--tenant ann,user=5002,channel={ann} --tenant bob,group=700,channel={bob}");
    let flags = format!("--storage-server {address} {tenants}");
    let relay = public.start(5001, 1, "comch_to_rdma", &flags);
    relay.prints("ready");
    let run = |user, group, channel: &str| {
        let flags =
            format!("{BRIEF} --relay-user 5001 --volume library --command-channel-name {channel}");
        public.start(user, group, "initiator_comch", &flags).wait()
    };
    run(5002, 1, &ann).exited(0);
    run(5003, 700, &bob).exited(0);
    run(5002, 1, &bob).exited(1).logged("runs as user 5002, and this channel admits only");
    run(5003, 700, &ann).exited(1).logged("runs as user 5003, and this channel admits only");
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        a_tenant_reaches_only_its_own_volumes_and_learns_of_no_others,
        a_read_only_grant_sees_the_writers_data_and_cannot_change_it,
    ]
);
