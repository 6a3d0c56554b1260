//! How a program speaks, and how it ends.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::{self, ExitCode};
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustix::process::{Signal, kill_current_process_group};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use zcstore_os::{host, spawn_thread};
use zcstore_worker::Stop;

/// A program ends within two seconds of a signal, whatever its peers or its devices do.
const LAST_RESORT: Duration = Duration::from_millis(1800);

const GAVE_UP: &str = "gave up on an orderly teardown";

/// A mistake in the command line. The program exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(String);

impl Usage {
    /// A mistake that `what` explains.
    pub fn new(what: impl Display) -> Self {
        Self(what.to_string())
    }
}

/// Prints the error, if any, and gives the status: 0 for success, 2 for [`Usage`], else 1.
pub fn exit_status(result: anyhow::Result<()>) -> ExitCode {
    exit_status_as("error", result)
}

/// As [`exit_status`], with `label` before the error.
pub(crate) fn exit_status_as(label: &str, result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "{label}: {error:#}");
    ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
}

/// Ends the process without running any library's exit handlers.
pub fn exit_at_once(status: ExitCode) -> ! {
    let _ = io::stdout().flush();
    signal_hook::low_level::exit(
        (0..=u8::MAX).find(|&it| ExitCode::from(it) == status).map_or(1, c_int::from),
    )
}

/// Prints a server's line on standard output. It goes on serving if nobody reads that.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// Prints the line that says a server is ready, and tells systemd if that started it.
pub fn say_ready(line: impl Display) {
    say(line);
    notify_ready();
}

/// Tells systemd after `delay` in any case, so that a server which waits for its peer holds up no boot.
pub fn notify_ready_after(delay: Duration) -> io::Result<()> {
    if std::env::var_os("NOTIFY_SOCKET").is_some() {
        spawn_thread("notify", move || {
            thread::sleep(delay);
            notify_ready();
        })?;
    }
    Ok(())
}

fn notify_ready() {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match name.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    if let Err(error) =
        address.and_then(|it| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &it))
    {
        log::warn!("cannot tell the service manager that we are ready: {error}");
    }
}

/// Call before any thread is started, in a program that may be in the path of the kernel's writeback.
pub fn prepare_for_writeback() {
    if let Err(error) = host::become_io_flusher() {
        log::debug!("not marked as an I/O flusher, which takes CAP_SYS_RESOURCE: {error}");
    }
}

/// A stop that Ctrl-C or SIGTERM requests, and so does SIGHUP unless this runs under `nohup`.
pub fn stop_on_signal() -> anyhow::Result<Stop> {
    stop_on(ending_signals(), || Err(anyhow!(GAVE_UP)))
}

/// The same for a program that may have nothing to lose. If its teardown takes too long, it exits
/// as `check_loss` says.
pub fn stop_on_signal_with(
    check_loss: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> anyhow::Result<Stop> {
    stop_on(ending_signals(), || {
        check_loss().context(GAVE_UP).inspect(|()| log::warn!("{GAVE_UP}, with nothing to lose"))
    })
}

/// The same as [`stop_on_signal`] for a server to which SIGHUP means something else.
pub fn stop_on_termination() -> anyhow::Result<Stop> {
    stop_on(&[SIGINT, SIGTERM], || Err(anyhow!(GAVE_UP)))
}

fn ending_signals() -> &'static [c_int] {
    if host::is_ignored(SIGHUP) { &[SIGINT, SIGTERM] } else { &[SIGINT, SIGTERM, SIGHUP] }
}

fn stop_on(
    signals: &[c_int],
    last_resort: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> anyhow::Result<Stop> {
    let (stop, mut signals) =
        (Stop::new()?, Signals::new(signals).context("cannot handle signals")?);
    let requester = stop.clone();
    let wait = move || {
        signals.forever().next();
        requester.request();
        thread::sleep(LAST_RESORT);
        process::exit((exit_status(last_resort()) != ExitCode::SUCCESS).into());
    };
    spawn_thread("signals", wait).context("cannot handle signals")?;
    Ok(stop)
}

/// Has Ctrl-Z log `why` it does nothing.
pub fn refuse_suspension(why: &'static str) -> anyhow::Result<()> {
    let mut signals = Signals::new([SIGTSTP]).context("cannot handle signals")?;
    let refuse = move || {
        for _ in signals.forever() {
            log::warn!("not suspending: {why}");
            // The rest of a pipeline has stopped, and a shell continues only a wholly stopped job.
            if is_in_foreground() {
                let _ = kill_current_process_group(Signal::CONT);
            }
        }
    };
    spawn_thread("suspension", refuse).map(drop).context("cannot handle signals")
}

/// Whether this process logs to a terminal, and its group is the one that gets Ctrl-Z.
fn is_in_foreground() -> bool {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_whitespace());
    let [_, _, group, _, _, foreground, ..] = fields[..] else { return false };
    io::stderr().is_terminal() && group == foreground
}
