//! Who gets a control link.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::thread;

use tempfile::TempDir;
use zcstore_harness::{Deployment, FREE_PORT, Process, Wire, unique_channel};

fn start_target(flags: &str) -> (Process, String) {
    Deployment::start_target(&format!("{FREE_PORT} --capacity 1M {flags}"))
}

/// A key file from `zcstore keygen`.
pub struct KeyFile {
    path: String,
    _folder: TempDir,
}

impl KeyFile {
    pub fn new() -> Self {
        let folder = zcstore_harness::tempdir().unwrap();
        let path = format!("{}/key", folder.path().display());
        Process::start("zcstore", ["keygen", &path]).wait().exited(0);
        Self { path, _folder: folder }
    }

    pub fn flag(&self) -> String {
        format!("--psk-file {}", self.path)
    }

    fn digits(&self) -> String {
        fs::read_to_string(&self.path).unwrap().rsplit(':').next().unwrap().trim().into()
    }
}

#[test]
fn keygen_writes_a_private_file_and_never_replaces_one() {
    let key = KeyFile::new();
    let digits = key.digits();
    assert_eq!((fs::metadata(&key.path).unwrap().mode() & 0o777, digits.len()), (0o600, 64));
    assert_ne!(digits, KeyFile::new().digits());
    Process::start("zcstore", ["keygen", &key.path]).wait().exited(1).logged("exists");
    assert_eq!(key.digits(), digits);
}

#[test]
fn a_shared_key_serves_every_fabric_and_is_never_logged() {
    let key = KeyFile::new();
    let flags = format!("{} --log-level trace", key.flag());
    for wire in [Wire::Shm, Wire::Tcp] {
        let direct =
            Deployment::with_flags(wire.direct(), &format!("--capacity 1M {flags}"), &flags);
        let client = direct.initiator("--run-limit-operation-count 500").wait().exited(0);
        assert!(!(client.stdout + &client.stderr).contains(&key.digits()[..16]));
        direct.target.logs(", with key ");

        let deployment = Deployment::with_flags(wire, &format!("--capacity 1M {flags}"), &flags);
        deployment.benchmark("--operation write --validate-writes --run-limit-operation-count 500");
        deployment.target.logs(", with key ");
        for server in [&deployment.relay, &deployment.target] {
            assert!(!(server.log() + &server.proc_file("cmdline")).contains(&key.digits()[..16]));
        }
    }
}

#[test]
fn a_refusal_tells_both_ends_which_flag_to_use() {
    let [ours, other] = [KeyFile::new(), KeyFile::new()];
    for (at_target, at_relay, why) in [
        (
            ours.flag(),
            String::new(),
            "has no key; give it its tenant's own key if there is one, or else the target's --psk-file",
        ),
        (
            ours.flag(),
            other.flag(),
            "and the target another; give it its tenant's own key if there is one, or else the target's --psk-file",
        ),
        (
            String::new(),
            ours.flag(),
            "and the target has none; give the target that key too, as a tenant's psk_file or as --psk-file",
        ),
    ] {
        for program in ["comch_to_rdma", "initiator_comch"] {
            let (target, address) = start_target(&at_target);
            let flags = match program {
                "comch_to_rdma" => format!(
                    "--target {address} {at_relay} --command-channel-name {}",
                    unique_channel()
                ),
                _ => format!("--target {address} {at_relay}"),
            };
            Process::start(program, flags.split_whitespace()).wait().exited(1).logged(why);
            target.logs(why);
        }
    }
}

#[test]
fn a_target_can_hold_an_old_key_and_a_new_one() {
    let keys = [KeyFile::new(), KeyFile::new()];
    let (_target, address) = start_target(&format!("{} {}", keys[0].flag(), keys[1].flag()));
    for key in &keys {
        Deployment::start_relay(&address, &unique_channel(), &key.flag()).prints("ready");
    }
}

#[test]
fn nothing_on_a_keyed_link_can_be_read() {
    /// Whether the name of a volume shows on a link through a tap.
    fn shows(flags: &str) -> bool {
        let (_target, address) = start_target(flags);
        let (tap, channel) = (TcpListener::bind("127.0.0.1:0").unwrap(), unique_channel());
        let relay =
            Deployment::start_relay(&tap.local_addr().unwrap().to_string(), &channel, flags);
        let (near, far) = (tap.accept().unwrap().0, TcpStream::connect(address).unwrap());
        let seen = thread::scope(|scope| {
            let taps = [(&near, &far), (&far, &near)].map(|(mut from, mut to)| {
                scope.spawn(move || {
                    let (mut seen, mut buffer) = (Vec::<u8>::new(), [0; 4096]);
                    while let Ok(count @ 1..) = from.read(&mut buffer) {
                        seen.extend(&buffer[..count]);
                        let _ = to.write_all(&buffer[..count]);
                    }
                    let _ = to.shutdown(std::net::Shutdown::Both);
                    seen
                })
            });
            let mut initiator = Deployment::start_initiator(&channel, "--volume payroll");
            initiator.wait().exited(1).logged("no volume 'payroll'");
            drop(relay);
            taps.map(|tap| tap.join().unwrap()).concat()
        });
        seen.windows(7).any(|bytes| bytes == b"payroll")
    }
    assert!(shows("") && !shows(&KeyFile::new().flag()));
}

#[test]
fn a_key_file_works_as_editors_save_it() {
    let key = KeyFile::new();
    let (_target, address) = start_target(&key.flag());
    let text = fs::read_to_string(&key.path).unwrap();
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    for saved in [utf16, windows.into_bytes(), text.trim_end().into()] {
        fs::write::<_, Vec<u8>>(&key.path, saved).unwrap();
        Deployment::start_relay(&address, &unique_channel(), &key.flag()).prints("ready");
    }
}

#[test]
fn a_bad_key_file_is_named_and_not_quoted() {
    let key = KeyFile::new();
    let (digits, line) = (key.digits(), format!("zcstore-key-1:{}", key.digits()));
    fs::write(&key.path, &line[..line.len() - 1]).unwrap();
    for (path, why) in [
        (key.path.as_str(), "line 1 is not"),
        ("/dev/zero", "larger than"),
        ("/no/such/key", "cannot read it"),
        (&line, "in place of its file's path"),
    ] {
        for program in ["target_rdma", "comch_to_rdma"] {
            let ended = Process::start(program, ["--psk-file", path]).wait().exited(2).logged(why);
            assert!(!ended.stderr.contains(&digits[..16]));
        }
    }
}
