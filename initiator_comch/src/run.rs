//! Starts the workers together, and adds up their results.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Barrier, OnceLock, mpsc};
use std::thread;
use std::time::Instant;

use zcstore_client::{Buffer, Connection};
use zcstore_os::host;
use zcstore_worker::Stop;

use crate::driver::{Driver, SharedRun};
use crate::expected::Expected;
use crate::progress::{self, Counter};
use crate::schedule::Schedule;
use crate::tally::Tally;
use crate::workload::Workload;

pub fn run(
    connection: &Connection,
    workload: &Workload,
    expected: Option<&Expected>,
    mut buffers: Vec<Buffer>,
    interrupt: &Stop,
) -> anyhow::Result<Tally> {
    let run_state = SharedRun { workload, expected, interrupt, failed: AtomicBool::new(false) };
    let counters: Vec<_> = (0..workload.workers).map(|_| Counter::default()).collect();
    let (all_ready, start) = (Barrier::new(workload.workers), OnceLock::new());

    let work = |worker: usize, buffers: Vec<Buffer>| -> anyhow::Result<Tally> {
        let driver = prepare(connection, &run_state, worker, buffers);
        run_state.failed.fetch_or(driver.is_err(), Ordering::Relaxed);
        all_ready.wait();
        let schedule = Schedule::new(workload, worker, *start.get_or_init(Instant::now));
        Ok(driver?.run(schedule, &counters[worker]))
    };

    thread::scope(|scope| {
        let (still_running, running) = mpsc::channel();
        let spawn = |worker| {
            let share = buffers.split_off(buffers.len() - workload.buffers_per_worker);
            let still_running = still_running.clone();
            scope.spawn(move || {
                let _until_done = still_running;
                work(worker, share)
            })
        };
        let workers: Vec<_> = (0..workload.workers).map(spawn).collect();
        drop(still_running);
        progress::show(workload, &counters, &running);

        let mut total = Tally::default();
        for worker in workers {
            total.add(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(total)
    })
}

fn prepare<'a>(
    connection: &Connection,
    run_state: &'a SharedRun<'a>,
    worker: usize,
    buffers: Vec<Buffer>,
) -> anyhow::Result<Driver<'a>> {
    if let Some(&cpu) = run_state.workload.cpus.get(worker) {
        host::pin_thread(cpu)?;
    }
    Ok(Driver::new(
        run_state,
        worker,
        connection.open_queue(run_state.workload.queue_depth)?,
        buffers,
    ))
}
