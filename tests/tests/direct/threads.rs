//! The threads that a direct client starts. They are counted in a process that has no others.

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use zcstore_client::{Connection, DiskFile, Options};
use zcstore_harness::{BlockingIo, Deployment, Wire, wait_for};

use crate::rig::{as_client, open_disk, start_client};

fn in_a_client(test: &str, client: fn(Options)) {
    if let Some(options) = as_client() {
        return client(options);
    }
    for wire in [Wire::Shm, Wire::Tcp] {
        let servers = Deployment::new(wire.direct());
        start_client(&format!("threads::{test}"), &servers).wait().exited(0);
    }
}

fn entries(folder: &str) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The nanoseconds that these threads have run, and how often they have been given a CPU.
fn activity(threads: &[PathBuf]) -> [u64; 2] {
    threads.iter().fold([0; 2], |[time, turns], thread| {
        let text = fs::read_to_string(thread.join("schedstat")).unwrap();
        let fields =
            Vec::from_iter(text.split_whitespace().map(|field| field.parse::<u64>().unwrap()));
        [time + fields[0], turns + fields[2]]
    })
}

#[test]
fn a_request_crosses_no_thread() {
    const REQUESTS: u64 = 4000;
    /// Far more than the timers of all the other threads take.
    const TURNS_PER_SECOND: f64 = 50.0;
    in_a_client("a_request_crosses_no_thread", |options| {
        let earlier = entries("/proc/self/task");
        let mut disk = BlockingIo::new(Connection::open(&options).unwrap(), 64 << 10);
        let mut others = entries("/proc/self/task");
        others.retain(|thread| !earlier.contains(thread));
        assert!(!others.is_empty());

        let (before, start) = ([activity(&earlier), activity(&others)], Instant::now());
        // On `tcp`, the short write is pushed and the long one pulled.
        for length in [4096, 64 << 10].repeat(REQUESTS as usize / 4) {
            disk.write(0, &[1; 64 << 10][..length]).unwrap();
            disk.read(0, 64 << 10).unwrap();
        }
        let ([our_time, _], [time, turns]) = (activity(&earlier), activity(&others));
        let (our_time, time, turns) =
            (our_time - before[0][0], time - before[1][0], turns - before[1][1]);
        let allowed = TURNS_PER_SECOND * (1.0 + start.elapsed().as_secs_f64());
        assert!((turns as f64) < allowed, "other threads ran {turns} times in {REQUESTS} requests");
        assert!(time < our_time / 10, "other threads ran for {time} ns, and ours for {our_time}");
    });
}

#[test]
fn disks_that_are_closed_or_dropped_leave_nothing_behind() {
    in_a_client("disks_that_are_closed_or_dropped_leave_nothing_behind", |options| {
        let holdings = || {
            let regions = fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
            (entries("/proc/self/task").len(), entries("/proc/self/fd").len(), regions)
        };
        let before = holdings();
        for round in 0..40 {
            let disk = open_disk(options.clone());
            let mut file = DiskFile::new(&disk).unwrap();
            file.write_at(&[round; 4096], 0).unwrap();
            assert!(holdings() > before);
            // In each case, something else is the last to go.
            match round % 4 {
                0 => disk.close().unwrap(),
                1 => drop((disk, file)),
                2 => drop((file, disk.open_queue(1).unwrap(), disk)),
                _ => {
                    let queue = disk.open_queue(1).unwrap();
                    drop((file, disk, queue));
                }
            }
        }
        let mut refused = options.clone();
        refused.volume = Some("absent".into());
        Connection::open(&refused).unwrap_err();
        // The kernel lists a thread for a moment after it has been joined.
        wait_for("all to be given back", || (holdings() == before).then_some(()));
    });
}
