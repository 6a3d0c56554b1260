//! Content files: the target's `--binary-content` and the initiator's `--storage-plain-content`.

use zcstore_harness::{BlockingIo, Deployment, Process, Wire, file_flag, noise};

/// More than the target loads at once.
const BYTES: usize = 1025 * 1024;

fn content() -> Vec<u8> {
    noise(7420, BYTES)
}

fn sbc(block_size: u32, count: u32, blocks: &[u8]) -> Vec<u8> {
    let magic = 0xDEAD_F00D_1337_FADE_u64.to_be_bytes();
    [&magic[..], &block_size.to_be_bytes(), &count.to_be_bytes(), blocks].concat()
}

fn serve(bytes: &[u8], flags: &str) -> Deployment {
    let (_file, content) = file_flag("--binary-content", bytes);
    Deployment::with_flags(Wire::Shm, &format!("{content} {flags}"), "")
}

#[test]
fn raw_and_sbc_files_fill_the_volume() {
    for deployment in [
        serve(&content(), "--block-count 1025 --block-size 1k"),
        serve(&sbc(1024, 1025, &content()), "--block-count 0 --block-size 0"),
    ] {
        let connection = deployment.connect();
        let geometry = connection.geometry();
        assert_eq!((geometry.capacity, geometry.block_size), (BYTES as u64, 1024));
        assert!(BlockingIo::new(connection, BYTES).read(0, BYTES).unwrap() == content());
    }
}

#[test]
fn a_bad_content_file_is_explained() {
    let flags = "--listen-port 0 --block-count 2";
    let refusal = |content: &str| {
        Process::start("target_rdma", format!("{flags} {content}").split(' ')).wait().exited(2)
    };
    for (bytes, message) in [
        (
            vec![0; 4096],
            "4096 bytes and the volume 8192, which a raw file must match; size the volume with --block-count 1",
        ),
        (vec![0; 8193], "pad it to 12288 bytes and size the volume with --block-count 3"),
        (vec![], "it has 0 bytes"),
        (sbc(64, 2, &[])[..12].to_vec(), "truncated: an SBC header takes 16 bytes"),
        (sbc(64, 2, &[0; 127]), "truncated: its SBC header declares 2 blocks of 64 bytes"),
        (sbc(64, 2, &[0; 129]), "oversized: its SBC header declares 2 blocks of 64 bytes"),
        (sbc(1 << 24, u32::MAX, &[]), "truncated"),
        (sbc(100, 1, &[0; 100]), "a block size is a multiple of 64"),
        (sbc(64, 0, &[]), "needs at least one"),
    ] {
        let (_file, content) = file_flag("--binary-content", &bytes);
        refusal(&content).logged(&content).logged(message);
    }
    refusal("--binary-content /").logged("not a regular file");
    refusal("--binary-content no-such-file").logged("No such file");
}

#[test]
fn the_validity_strategies_follow_the_plain_file() {
    let deployment = serve(&sbc(1024, 1025, &content()), "");
    let run = |strategy: &str, plain: &[u8]| {
        let (_file, plain) = file_flag("--storage-plain-content", plain);
        let count = "--run-limit-operation-count 1025 --output-format json";
        let strategy = format!("--execution-strategy {strategy}_data_validity_test");
        deployment.initiator(&format!("{strategy} {plain} {count}")).wait()
    };
    assert_eq!(run("read_only", &content()).exited(0).json()["blocks_checked"], 1025);

    let mut changed = content();
    changed[BYTES - 1] ^= 1;
    run("read_only", &changed).exited(1).logged(&format!("byte {} of the volume", BYTES - 1));
    run("read_write", &changed).exited(0);
    run("read_only", &changed).exited(0);

    let short = format!("it has {} bytes and the volume {BYTES}", BYTES - 1);
    run("read_only", &changed[1..]).exited(2).logged(&short);
}
