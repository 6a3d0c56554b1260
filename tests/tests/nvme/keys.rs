//! TLS, against OpenSSL's own client and its own derivations, and what DH-HMAC-CHAP keeps from a host
//! without the key. `tests/scripts/nvme` has Linux pass that.

use std::process::{Child, Command as Program, Stdio};

use zcstore_harness::Process;
use zcstore_harness::nvme::{Command, DISCOVERY, Digests, Host, Queue, status};

use crate::rig::{MIB, Site, Target, ann, bob};

/// Made by nvme-cli.
const TLS_KEY: &str = "NVMeTLSkey-1:01:i3HtM4avllJBFwjYhjcQrcotBOUKPW2CK0cIT9zunwfO4ovQ:";
const OTHER_TLS_KEY: &str = "NVMeTLSkey-1:01:KnDKvwWOATAyyJedY/PljD85JEECBObcTbN7EPX17qUPZ8wa:";
const DHCHAP_KEY: &str = "DHHC-1:01:SScD7zcnAwNoH5yCySZWoVu1p5OtG9nyfdMpGqcegzgDTeYw:";

const VOLUME: &str = "volume = [{ name = 'db', memory = '4MiB' }]";

fn site(settings: &str) -> Site {
    let site = Site::new(&format!(
        "{VOLUME}\n[[nvme_host]]\nnqn = '{}'\nno_auth = true\n[[nvme_host]]\nnqn = '{}'\n{settings}",
        ann().nqn,
        bob().nqn
    ));
    site.write("tls.key", TLS_KEY);
    site.write("dhchap.key", DHCHAP_KEY);
    site
}

fn shell(script: &str) -> String {
    Process::spawn(Program::new("sh").args(["-ec", script])).wait().exited(0).stdout.trim().into()
}

/// A host's identity of this version, and its session's key, as the specification derives them.
fn derive(key: &str, host: &Host, subsystem: &str, version: u8) -> (String, String) {
    let hex = |text: &str| String::from_iter(text.bytes().map(|byte| format!("{byte:02x}")));
    let expand = |key: &str, label: &str, context: &str| {
        let info =
            format!("0020{:02x}{}{:02x}{}", label.len(), hex(label), context.len(), hex(context));
        let options = format!("-kdfopt digest:SHA256 -kdfopt hexkey:{key} -kdfopt hexinfo:{info}");
        shell(&format!("openssl kdf -keylen 32 {options} HKDF")).replace(':', "")
    };
    let encoded = key.split(':').nth(2).unwrap();
    let secret =
        shell(&format!("echo {encoded} | base64 -d | head -c 32 | od -An -tx1 | tr -d ' \\n'"));
    let (retained, names) =
        (expand(&secret, "tls13 HostNQN", &host.nqn), format!("{} {subsystem}", host.nqn));
    let mac = format!("openssl mac -digest SHA256 -macopt hexkey:{retained} -binary HMAC");
    let digest = shell(&format!("printf %s '{names} NVMe-over-Fabrics' | {mac} | base64"));
    let (identity, context) = match version {
        0 => (format!("NVMe0R01 {names}"), format!("NVMe0R01 {names}")),
        _ => (format!("NVMe1R01 {names} {digest}"), format!("01 {digest}")),
    };
    (identity, expand(&retained, "tls13 nvme-tls-psk", &context))
}

/// The `openssl s_client` processes of a test.
#[derive(Default)]
struct Clients(Vec<Child>);

impl Clients {
    fn dial(
        &mut self,
        address: &str,
        (identity, key): &(String, String),
        digests: bool,
    ) -> Option<Queue> {
        let mut client = Program::new("openssl");
        client.args(["s_client", "-quiet", "-tls1_3", "-ciphersuites", "TLS_AES_128_GCM_SHA256"]);
        client.args(["-connect", address, "-psk_identity", identity, "-psk", key]);
        let mut child = client
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let queue =
            Queue::on(child.stdout.take().unwrap(), child.stdin.take().unwrap(), Digests(digests));
        self.0.push(child);
        queue.greet()
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

#[test]
#[ignore = "needs the openssl program; .ci/run runs it"]
fn openssl_reaches_a_volume_with_either_version_of_an_identity() {
    let (target, mut clients) =
        (Target::start(site("tls_key_file = 'tls.key'"), ""), Clients::default());
    let subsystem = target.subsystem("db");
    for version in [0, 1] {
        let key = derive(TLS_KEY, &bob(), &subsystem, version);
        let dial = || clients.dial(&target.ports[0], &key, version == 1).unwrap();
        let mut controller = bob().connect_by(dial, &subsystem).unwrap();
        for bytes in [512, MIB] {
            let data = zcstore_harness::noise(version.into(), bytes);
            controller.write(0, &data);
            assert!(controller.read(0, bytes) == data);
        }
        controller.shut_down();
    }
    target.process.logs("with TLS");
}

#[test]
#[ignore = "needs the openssl program; .ci/run runs it"]
fn openssl_gets_nowhere_with_a_wrong_key_or_as_another_host() {
    let (target, mut clients) =
        (Target::start(site("tls_key_file = 'tls.key'"), ""), Clients::default());
    let (port, right) = (&target.ports[0], derive(TLS_KEY, &bob(), DISCOVERY, 1));
    for (key, host, version) in
        [(OTHER_TLS_KEY, bob(), 0), (OTHER_TLS_KEY, bob(), 1), (TLS_KEY, ann(), 1)]
    {
        assert!(clients.dial(port, &derive(key, &host, DISCOVERY, version), false).is_none());
    }
    let mut queue = clients.dial(port, &right, false).unwrap();
    assert_eq!(ann().enable(&mut queue, DISCOVERY).unwrap_err().status, status::INVALID_HOST);

    // A key that is replaced ends its controllers, and admits no queue that has had its handshake.
    let [mut early, mut late] = [(); 2].map(|()| clients.dial(port, &right, false).unwrap());
    bob().enable(&mut early, DISCOVERY).unwrap();
    target.site.write("tls.key", OTHER_TLS_KEY);
    target.admin("reload").exited(0);
    assert!(early.next_pdu().is_none());
    assert_eq!(bob().enable(&mut late, DISCOVERY).unwrap_err().status, status::INVALID_HOST);
}

#[test]
#[ignore = "needs OpenSSL's library; .ci/run runs it"]
fn a_host_whose_key_is_for_openssl_is_not_served_in_the_clear() {
    let target = Target::start(site("tls_key_file = 'tls.key'"), "--nvme-no-auth");
    assert_eq!(target.refusal(&bob(), "db"), status::INVALID_HOST);
    target.process.logs("must use TLS");
}

#[test]
fn a_host_that_has_not_authenticated_learns_and_changes_nothing() {
    let target = Target::start(site("dhchap_key_file = 'dhchap.key'"), "");
    let subsystem = target.subsystem("db");
    let victim = target.connect(&ann(), 0, "db");
    for connect in [
        bob().connect_command(&subsystem),
        bob().connect_command(DISCOVERY),
        bob().connect_command("nqn.2027-01.zcstore:none"),
        Command::connect(&bob().nqn, &subsystem, victim.id, 2, 0),
    ] {
        let mut queue = bob().dial(&target.ports[0]);
        assert_eq!(queue.expect(&connect).result >> 16, 0b10);
        assert_eq!(
            queue.status_of(&Command::write(0, &[1; 512], 512)),
            status::AUTHENTICATION_REQUIRED
        );
        assert_eq!(queue.status_of(&Command::configure(1)), status::INVALID_HOST);
    }
    target.connections(1);
}

#[test]
fn open_discovery_spares_a_host_its_key_for_the_list_alone_until_it_is_withdrawn() {
    let target = Target::start(site("dhchap_key_file = 'dhchap.key'"), "");
    bob().dial(&target.ports[0]).expect(&bob().connect_command(DISCOVERY));
    target.process.logs("needs `open_discovery = true`");

    let closed = std::fs::read_to_string(target.site.path("target.toml")).unwrap();
    target.site.write("target.toml", &format!("{closed}\nopen_discovery = true"));
    target.admin("reload").exited(0);
    let mut listing = bob().dial(&target.ports[0]);
    bob().enable(&mut listing, DISCOVERY).unwrap();
    let (subsystem, _) = &Host::list(&mut listing)[0];
    let connected = bob().dial(&target.ports[0]).expect(&bob().connect_command(subsystem));
    assert_eq!(connected.result >> 16, 0b10);

    target.site.write("target.toml", &closed);
    target.admin("reload").exited(0);
    assert!(listing.next_pdu().is_none());
}

#[test]
fn a_host_cannot_add_a_queue_to_anothers_controller() {
    let target = Target::new();
    let (subsystem, victim) = (target.subsystem("file"), target.connect(&ann(), 0, "file"));
    let intrusion = Command::connect(&bob().nqn, &subsystem, victim.id, 2, 0);
    assert_eq!(bob().dial(&target.ports[0]).status_of(&intrusion), status::CONTROLLER_BUSY);
}

#[test]
fn a_key_that_is_lost_keeps_only_its_host_out_and_one_that_is_dropped_takes_force() {
    let mut target = Target::start(site("dhchap_key_file = 'dhchap.key'"), "");
    target.restart(rustix::process::Signal::TERM, |site| site.write("dhchap.key", ""));
    assert_eq!(target.refusal(&bob(), "db"), status::CONTROLLER_BUSY);
    target.site.write("dhchap.key", DHCHAP_KEY);
    let printed = target.admin("reload").exited(0).stdout;
    assert!(!printed.contains("SScD"), "{printed}");
    target.site.write(
        "target.toml",
        &std::fs::read_to_string(site("no_auth = true").path("target.toml")).unwrap(),
    );
    target.admin("reload").exited(1).logged("without a key that it needs now");
}

#[test]
fn an_entry_has_to_choose_how_its_host_is_authenticated() {
    for (settings, why) in [
        ("", "needs a `tls_key_file` or a `dhchap_key_file`, or `no_auth = true`"),
        ("no_auth = false", "needs a `tls_key_file`"),
        ("no_auth = true\ndhchap_key_file = 'dhchap.key'", "leave that or `no_auth` out"),
        ("dhchap_ctrl_key_file = 'dhchap.key'", "needs a `dhchap_key_file` too"),
        ("dhchap_key_file = 'tls.key'", "does not start with `DHHC-1:`"),
        ("no_auth = true\ntenant = 'x'", "no [[tenant]] named 'x'"),
        (&format!("dhchap_key_file = '{DHCHAP_KEY}'"), "in place of its file's path"),
        (
            &format!("no_auth = true\n[[nvme_host]]\nnqn = '{}'\nno_auth = true", bob().nqn),
            "another [[nvme_host]]",
        ),
        ("no_auth = true\n[[nvme_host]]\nnqn = 'web1'", "starts with `nqn.`"),
    ] {
        let ended = site(settings).run("target_rdma", "--config target.toml --check").wait();
        assert!(!ended.exited(2).logged(why).stderr.contains("SScD"));
    }
}

#[test]
fn a_host_without_a_name_is_named_after_its_id_unless_it_has_none() {
    let target = Target::start(Site::new(VOLUME), "--nvme-no-auth");
    let mut connect = Command::connect("", &target.subsystem("db"), u16::MAX, 0, 0);
    let mut admin = bob().dial(&target.ports[0]);
    admin.expect(&connect);
    let name = "nqn.2014-08.org.nvmexpress:uuid:01000000-0000-0000-0000-000000000000";
    assert_eq!(target.connections(1)[0]["host"], name);
    connect.data[0] = 0;
    assert_eq!(bob().dial(&target.ports[0]).status_of(&connect), status::INVALID_PARAMETERS);
    let nobody = Host { nqn: name.replace("01000000", "00000000"), ..bob() };
    assert_eq!(target.refusal(&nobody, "db"), status::INVALID_HOST);
}
