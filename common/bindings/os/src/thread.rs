//! Starts threads in such a way that a shortage is an error for the caller.
//!
//! A new thread allocates and maps a little for itself before it runs any of our code, and aborts the
//! process if it cannot. So its stack must never be what takes the last room under a limit.

use std::io;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread::{Builder, JoinHandle};

use rustix::io::Errno;

use crate::rlimit::{promised_bytes, unmapped_bytes};
use crate::{Doing, Memory};

const STACK_BYTES: u64 = 2 << 20;

/// Enough for what a thread maps for itself, on pages of 64 KiB too.
const START_BYTES: u64 = 512 << 10;

/// Runs `run` on a new thread with this name.
pub fn spawn_thread<T: Send + 'static>(
    name: impl Into<String>,
    run: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    #[allow(clippy::disallowed_methods)]
    let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES as usize);
    match unmapped_bytes() {
        None => builder.spawn(run),
        Some(_) => spawn_under_limit(builder, run),
    }
    .doing("start a thread")
}

fn spawn_under_limit<T: Send + 'static, Run: FnOnce() -> T + Send + 'static>(
    builder: Builder,
    run: Run,
) -> io::Result<JoinHandle<T>> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

    let (promised, room) = (promised_bytes(), unmapped_bytes().unwrap_or(u64::MAX));
    let stack_fits = room.saturating_sub(promised) >= STACK_BYTES + START_BYTES;
    if !stack_fits && (promised > 0 || room < START_BYTES) {
        return Err(Errno::NOMEM.into());
    }
    // The C library may have the stack of a thread that has ended, so the start is still worth
    // trying, but with too little room for a new stack.
    let would_just_fit = !stack_fits && room >= STACK_BYTES;
    let _taken = would_just_fit.then(|| Memory::placeholder(START_BYTES as usize)).transpose()?;

    // It gets `run` only once it has started. A failed start would otherwise drop that during our turn,
    // and what it holds may start a thread as it is dropped.
    let (hand_over, handed) = mpsc::sync_channel::<Run>(0);
    let thread = builder.spawn(move || handed.recv().expect("it is sent below")());
    // For a stack that it cannot map, the C library reports `EAGAIN`.
    let thread = thread.map_err(|error| if stack_fits { error } else { Errno::NOMEM.into() })?;
    hand_over.send(run).expect("the thread waits for it");
    Ok(thread)
}
