//! `zcstore put` and `zcstore get`.

mod formats;
mod writers;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::thread;

use rustix::process::Signal;
use zcstore_harness::{Ended, Process, Route, noise, on_a_terminal};

use crate::rig::{CAPACITY, FILE, MEMORY, MIB, Rig};

fn put_from_pipe(rig: &Rig, flags: &str, data: &[u8]) -> Ended {
    let (reader, mut writer) = io::pipe().unwrap();
    let mut put = Process::spawn(rig.tool(&format!("put - {flags}")).stdin(reader));
    thread::scope(|scope| {
        // A `put` that fails need not read it all.
        scope.spawn(move || writer.write_all(data));
        put.wait()
    })
}

#[test]
fn any_length_goes_in_and_comes_out_and_its_neighbours_are_kept() {
    for rig in [Rig::new(MEMORY), Rig::new(FILE)] {
        let mut image = noise(0, CAPACITY);
        rig.folder.write("in", &image);
        rig.run("put in").exited(0);
        for (offset, length) in [
            (5 * MIB, 2 * MIB),
            (MIB + 3, 5 * MIB + 7),
            (4095, 2),
            (8192, 12_345),
            (77, 1),
            (CAPACITY - 1, 1),
            (9, 0),
            (CAPACITY, 0),
        ] {
            let data = noise(offset as u64, length);
            image[offset..][..length].copy_from_slice(&data);
            rig.folder.write("in", &data);
            rig.run(&format!("put in --offset {offset} --length {length}")).exited(0);
            // It replaces a longer file, too.
            rig.run(&format!("get out --offset {offset} --length {length}")).exited(0);
            assert!(rig.folder.read("out") == data, "{length} bytes at {offset}");
        }
        rig.run("get out").exited(0);
        assert!(rig.folder.read("out") == image);
    }
}

fn pipes_go_in_and_come_out(route: Route) {
    let (rig, data) = (Rig::on(route, MEMORY), noise(1, 5 * MIB + 1));
    let offset = CAPACITY - data.len();
    put_from_pipe(&rig, &format!("--offset {offset}"), &data)
        .exited(0)
        .logged("stored 5242881 bytes");
    let got = rig.tool(&format!("get - --offset {offset}")).output().unwrap();
    assert!(got.status.success() && got.stdout == data);
}

fn both_go_on_through_a_restart_and_put_gives_up_after_the_reconnect_timeout(route: Route) {
    let (mut rig, data) = (Rig::on(route, FILE), noise(1, CAPACITY));
    let (first, rest) = data.split_at(3 * MIB);
    let (mut put, mut writer) = unfinished_put(&rig, "", first);
    rig.restart_target(FILE);
    writer.write_all(rest).unwrap();
    drop(writer);
    put.wait().exited(0).logged("reconnected");

    let mut get = rig.tool("get -").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut output, mut found) = (get.stdout.take().unwrap(), vec![0]);
    output.read_exact(&mut found).unwrap();
    rig.restart_nearest(FILE);
    output.read_to_end(&mut found).unwrap();
    assert!(get.wait().unwrap().success() && found == data);

    let (mut put, writer) = unfinished_put(&rig, "--reconnect-timeout 10ms", first);
    rig.servers.servers()[0].signal(Signal::KILL);
    put.logs("holding requests");
    drop(writer);
    put.wait().exited(1).logged("no connection after 10ms");
}

/// A `put` that has taken more than a pipe holds, and waits for the rest.
pub fn unfinished_put(rig: &Rig, flags: &str, first: &[u8]) -> (Process, io::PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    let put = Process::spawn(rig.tool(&format!("put - {flags}")).stdin(reader));
    writer.write_all(first).unwrap();
    (put, writer)
}

fn a_put_keeps_other_writers_out_until_it_ends_or_dies(route: Route) {
    let (rig, data) = (Rig::on(route, FILE), noise(1, MIB));
    rig.folder.write("other", &[7; 4096]);
    let (mut put, writer) = unfinished_put(&rig, "", &data);
    for rival in ["put other", "put other --shared", "nbd --socket rival --shared"] {
        rig.run(rival).exited(1).logged("the volume is claimed");
    }
    drop(writer);
    put.wait().exited(0);
    assert!(rig.contents()[..MIB] == data);

    let (mut put, _writer) = unfinished_put(&rig, "", &data);
    put.signal(Signal::KILL);
    put.wait();
    rig.run("put other").exited(0);
}

#[test]
fn a_direct_put_refuses_to_be_suspended() {
    let (rig, data) = (Rig::on(zcstore_harness::Wire::Shm.direct(), FILE), noise(1, MIB));
    let (mut put, writer) = unfinished_put(&rig, "", &data);
    put.signal(Signal::TSTP);
    put.logs("not suspending");
    drop(writer);
    put.wait().exited(0);
    assert!(rig.contents()[..MIB] == data);
}

#[test]
fn a_shared_put_runs_beside_other_writers_and_writes_only_whole_blocks() {
    const BLOCK: usize = 64 << 10;
    let mut image = noise(1, MIB);
    let rig = Rig::on_image(&image, "--block-size 64K");
    let _writer = rig.volume();
    rig.folder.write("block", &[1; BLOCK]);
    rig.folder.write("ragged", &[1; BLOCK + 4096]);
    rig.run("put block").exited(1).logged("--shared").logged("--take-over");
    rig.run("put block --shared --take-over").exited(2);
    for flags in ["block --offset 4K", "ragged"] {
        rig.run(&format!("put --shared {flags}")).exited(2).logged("leave --shared out");
    }
    put_from_pipe(&rig, "--shared --offset 1", &[1; BLOCK]).exited(2).logged("nothing was copied");
    assert!(rig.contents() == image);

    put_from_pipe(&rig, "--shared", &[2; BLOCK + 1]).exited(1).logged("only the first 65536");
    image[..BLOCK].fill(2);
    // Its holes start and end inside blocks.
    let sparse = File::create(rig.folder.path("sparse")).unwrap();
    sparse.set_len(8 * BLOCK as u64).unwrap();
    for offset in [4096, 3 * BLOCK + 8192] {
        sparse.write_all_at(&[3; 4096], offset as u64).unwrap();
    }
    rig.run("put sparse --shared --offset 128K").exited(0);
    image[2 * BLOCK..10 * BLOCK].copy_from_slice(&rig.folder.read("sparse"));
    assert!(rig.contents() == image);
}

#[test]
fn a_file_on_standard_input_is_taken_from_where_it_stands() {
    let (rig, data) = (Rig::new(MEMORY), noise(1, CAPACITY + 100));
    rig.folder.write("in", &data);
    let mut file = File::open(rig.folder.path("in")).unwrap();
    file.seek(SeekFrom::Start(100)).unwrap();
    Process::spawn(rig.tool("put -").stdin(file)).wait().exited(0);
    assert!(rig.contents() == data[100..]);
}

#[test]
fn what_does_not_fit_is_refused_and_of_a_pipe_the_start_is_stored() {
    let (rig, data) = (Rig::new(MEMORY), noise(1, MIB + 1));
    rig.folder.write("file", &data);
    for flags in [
        "put file --offset 7M",
        "put file --offset 18446744073709551615",
        "get file --offset 7M --length 1048577",
        "get file --offset 9M",
    ] {
        rig.run(flags).exited(2).logged("nothing was copied");
    }
    assert!(rig.contents() == [0; CAPACITY] && rig.folder.read("file") == data);

    put_from_pipe(&rig, "--offset 7M", &data).exited(1).logged("only the first 1048576 bytes");
    assert!(rig.contents()[7 * MIB..] == data[..MIB]);
}

#[test]
fn a_pipe_of_a_given_length_must_fit_and_must_not_end_early() {
    let (rig, data) = (Rig::new(MEMORY), noise(1, MIB));
    put_from_pipe(&rig, "--length 9M", &data).exited(2).logged("nothing was copied");
    put_from_pipe(&rig, "--length 4", &data).exited(1).logged("longer than --length");
    assert!(rig.contents()[4..] == [0; CAPACITY - 4]);
    put_from_pipe(&rig, "--length 2M", &data).exited(1).logged("ended before --length");
    put_from_pipe(&rig, "--length 1M", &data).exited(0);
    rig.folder.write("file", &data);
    rig.run("put file --length 2M").exited(2).logged("there are 1048576 bytes");
}

#[test]
fn an_empty_input_fails_and_takes_nothing_over() {
    let rig = Rig::new(MEMORY);
    let mut writer = rig.volume();
    rig.folder.write("empty", &[]);
    for flags in ["", "--take-over", "--take-over --length 1M", "--take-over --format raw"] {
        put_from_pipe(&rig, flags, &[]).exited(1).logged("it is empty");
        rig.run(&format!("put empty {flags}")).exited(1).logged("it is empty");
    }
    put_from_pipe(&rig, "--take-over --length 1M", b"usage").exited(2).logged("there are 5 bytes");
    writer.write_at(&[1; 4096], 0).unwrap();
}

#[test]
fn a_relay_that_waits_for_its_target_is_not_blamed_alone() {
    let rig = Rig::new(MEMORY);
    rig.folder.write("in", b"data");
    rig.servers.target.freeze();
    for command in ["put in", "status"] {
        let failed = rig.run(&format!("{command} --control-timeout 200ms")).exited(1);
        failed.logged("waiting for its target").logged("the relay's log");
    }
}

#[test]
fn a_file_that_cannot_be_used_is_named() {
    let image = noise(1, MIB);
    let rig = Rig::on_image(&image, "");
    rig.run("put missing").exited(1).logged("cannot read missing");
    rig.run("put .").exited(1).logged("it is a folder");
    rig.run("get missing/out").exited(1).logged("cannot write missing/out");
    rig.run("get disk.img").exited(1).logged("it is locked");
    assert!(rig.contents() == image);
}

#[test]
fn the_progress_bar_shows_on_a_terminal_only() {
    let rig = Rig::new(MEMORY);
    for flags in ["get file", "put file"] {
        assert!(!rig.run(flags).exited(0).stderr.contains(" of 8.00 MiB"));
        assert!(on_a_terminal(rig.tool(flags)).contains(" of 8.00 MiB"), "{flags}");
    }
}

zcstore_harness::both_ways!(
    Shm,
    Tcp,
    [
        pipes_go_in_and_come_out,
        both_go_on_through_a_restart_and_put_gives_up_after_the_reconnect_timeout,
        a_put_keeps_other_writers_out_until_it_ends_or_dies,
    ]
);
