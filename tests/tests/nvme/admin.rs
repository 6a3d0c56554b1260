//! Tenants, pools, reloads, snapshots and metrics treat a host like any other client.

use zcstore_harness::nvme::{Command, DISCOVERY, Host, Queue, status};
use zcstore_harness::wait_for;

use crate::rig::{CONFIG, MIB, Site, Target, ann, bob};

const TENANTS: &str = r#"
volume = [{ name = "db", memory = "1MiB" }, { name = "web", memory = "1MiB" }]
tenant = [
  { name = "one", volumes = ["db"], read_only_volumes = ["web"], max_queues = 1, max_connections = 3 },
  { name = "two", volumes = ["web"], max_iops = 100 },
]
nvme_host = [
  { nqn = "nqn.2014-08.org.example:ann", tenant = "one", no_auth = true },
  { nqn = "nqn.2014-08.org.example:bob", tenant = "two", no_auth = true },
]
"#;

const POOL: &str = "pool = [{ name = 'vms', folder = 'pool' }]";

fn await_events(admin: &mut Queue, flag: u32) {
    admin.expect(&Command::new(0x09, 0, &[0x0B, flag]));
    admin.submit(&Command::new(0x0C, 0, &[]), 31);
}

#[test]
fn a_host_has_only_its_tenants_volumes_rights_and_limits() {
    let target = Target::start(Site::new(TENANTS), "");
    let [db, web] = ["db", "web"].map(|volume| target.subsystem(volume));
    assert_eq!(
        bob().discover(&target.ports[1]),
        target.ports.clone().map(|port| (web.clone(), port))
    );
    assert_eq!(bob().refusal(&target.ports[0], &db), status::INVALID_PARAMETERS);
    assert_eq!(Host::new("eve").refusal(&target.ports[0], DISCOVERY), status::INVALID_HOST);

    let mut admin = ann().dial(&target.ports[0]);
    let id = ann().enable(&mut admin, &db).unwrap();
    let (mut writer, mut reader) =
        (target.connect(&bob(), 0, "web"), target.connect(&ann(), 0, "web"));
    writer.write(0, &[1; 512]);
    assert_eq!(reader.read(0, 512), [1; 512]);
    assert_eq!(reader.try_write(0, &[2; 512]), Some(status::WRITE_PROTECTED));

    assert_eq!(ann().refusal(&target.ports[1], &db), status::CONTROLLER_BUSY);
    assert_eq!(admin.expect(&Command::new(0x09, 0, &[0x07, 0x3_0003])).result, 0);
    let one_too_many = Command::connect(&ann().nqn, &db, id, 1, 0);
    assert_eq!(ann().dial(&target.ports[0]).status_of(&one_too_many), status::CONTROLLER_BUSY);

    (0..40).for_each(|id| writer.io.submit(&Command::read(0, 512, 512), id));
    (0..40).for_each(|_| assert_eq!(writer.io.finish().unwrap().status, 0));
    let throttled = r#"zcstore_target_throttled_total{tenant="two",volume="web"}"#;
    wait_for("the scheduler", || target.process.metric(throttled).filter(|&count| count > 0.0));
    let health = |admin: &mut Queue| admin.expect(&Command::log(0x02, 0, 512)).data;
    wait_for("the health log", || (health(&mut writer.admin)[64] == 40).then_some(()));
    let row = &target.connections(3)[1];
    assert_eq!([&row["tenant"], &row["fabric"], &row["host"]], ["two", "nvme-tcp", &bob().nqn]);
}

#[test]
fn a_reader_that_may_now_write_has_to_connect_again() {
    let target = Target::start(Site::new(TENANTS), "");
    let reader = target.connect(&ann(), 0, "web");
    let writable = TENANTS.replace(r#""db"], read_only_volumes = ["#, r#""db", "#);
    target.site.write("target.toml", &writable);
    target.admin("reload").exited(0);
    reader.assert_ends();
    target.connections(0);
    target.connect(&ann(), 0, "web").write(0, &[1; 512]);
}

#[test]
fn a_reload_ends_only_the_hosts_that_it_takes_something_from() {
    let target = Target::new();
    let (mut kept, mut removed) =
        (target.connect(&ann(), 0, "file"), target.connect(&bob(), 0, "memory"));
    let mut listing = bob().dial(&target.ports[0]);
    bob().enable(&mut listing, DISCOVERY).unwrap();
    removed.write(0, &[1; 512]);
    await_events(&mut kept.admin, 1 << 8);

    target.site.write("target.toml", CONFIG.split_once("[[nvme_host]]").unwrap().0);
    target.admin("reload").exited(1).logged("--force");
    let without_bob = CONFIG.rsplit_once("[[nvme_host]]").unwrap().0;
    target
        .site
        .write("target.toml", &without_bob.replace("capacity = \"40MiB", "capacity = \"41MiB"));
    target.admin("reload").exited(0);
    removed.assert_ends();
    assert!(listing.next_pdu().is_none());

    assert_eq!(kept.admin.finish().unwrap().result, 0x04_0002);
    assert_eq!(kept.admin.expect(&Command::log(0x04, 0, 8)).data, [1, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(kept.bytes(), 41 * MIB as u64);
    kept.write(40 * MIB, &[1; 4096]);
}

#[test]
fn a_pools_volumes_come_grow_and_go() {
    let target = Target::start(Site::new(POOL), "--nvme-no-auth");
    let mut listing = ann().dial(&target.ports[0]);
    ann().enable(&mut listing, DISCOVERY).unwrap();
    assert_eq!(Host::list(&mut listing), []);
    await_events(&mut listing, 1 << 31);
    target.tool("volume create vms/a --size 1M").exited(0);
    assert_eq!(listing.finish().unwrap().result, 0x70_F002);
    let subsystem = Host::list(&mut listing).remove(0).0;

    let mut controller = ann().connect(&target.ports[0], &subsystem).unwrap();
    controller.write(0, &[1; 4096]);
    target.tool("snapshot create vms/a@one").exited(0);
    controller.write(0, &[2; 4096]);
    await_events(&mut controller.admin, 1 << 8);
    target.tool("volume resize vms/a --size 2M").exited(0);
    assert_eq!(controller.admin.finish().unwrap().result, 0x04_0002);
    controller.write(MIB, &[2; 4096]);

    drop(controller);
    target.connections(0);
    target.tool("volume remove vms/a").exited(1).logged("claimed");
    ann().connect(&target.ports[0], &subsystem).unwrap().shut_down();
    target.tool("snapshot rollback vms/a@one").exited(0);
    assert_eq!(ann().refusal(&target.ports[0], &subsystem), status::INVALID_PARAMETERS);
    assert_eq!(target.connect(&ann(), 0, "vms/a").read(0, 4096), [1; 4096]);
}

#[test]
fn flags_that_would_serve_nobody_or_too_many_are_refused() {
    let site = Site::new(TENANTS);
    for (flags, why) in [
        ("--memory 1M --nvme-tcp 127.0.0.1:0", "no NVMe host would be served"),
        ("--memory 1M --nvme-no-auth", "needs --nvme-tcp"),
        ("--memory 1M --nvme-no-auth --nvme-tcp 4420", "expected an IP address and a port"),
        (
            "--config target.toml --nvme-no-auth --nvme-tcp 127.0.0.1:0",
            "which [[tenant]] a host is",
        ),
    ] {
        site.run("target_rdma", &format!("--listen-port 0 {flags}")).wait().exited(2).logged(why);
    }
}
