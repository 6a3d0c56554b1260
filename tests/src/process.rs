//! A child process whose output can be waited for, and which never outlives its test.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, getrlimit, kill_process, pidfd_open, prlimit,
};
use tempfile::TempDir;
use zcstore_os::Event;

use crate::{PATIENCE, binary, tempdir, wait_for};

/// A running program. Dropping it kills it.
pub struct Process {
    name: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
    _state: Option<TempDir>,
}

/// A program that has ended.
#[derive(Debug)]
pub struct Ended {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// All that it printed there.
    pub stdout: String,
    /// All that it printed there.
    pub stderr: String,
}

struct Capture(Arc<Mutex<Vec<u8>>>, Option<JoinHandle<()>>);

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                sink.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self(bytes, Some(reader))
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into()
    }

    fn is_complete(&self) -> bool {
        self.1.as_ref().is_none_or(JoinHandle::is_finished)
    }

    fn all(&mut self) -> String {
        self.1.take().map(JoinHandle::join);
        self.text()
    }

    #[track_caller]
    fn line_with(&self, name: &str, needle: &str) -> String {
        wait_for(&format!("{name} to print '{needle}'"), || {
            let complete = self.is_complete();
            let text = self.text();
            let line =
                text.split_inclusive('\n').find(|it| it.contains(needle) && it.ends_with('\n'));
            assert!(line.is_some() || !complete, "{name} ended before '{needle}':\n{text}");
            line.map(|line| line.trim_end().into())
        })
    }
}

impl Process {
    /// Starts one of the four programs.
    pub fn start(program: &str, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self::spawn(Command::new(binary(program)).args(arguments))
    }

    /// Starts any command.
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let _state = keep_state_apart(command);
        let spawned = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let stdout = Capture::new(child.stdout.take().unwrap());
        let stderr = Capture::new(child.stderr.take().unwrap());
        Self { name, child, stdout, stderr, _state }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for a line on standard output that contains `needle`.
    #[track_caller]
    pub fn prints(&self, needle: &str) -> String {
        self.stdout.line_with(&self.name, needle)
    }

    /// Waits until a target is ready, and returns where it listens.
    #[track_caller]
    pub fn address(&self) -> String {
        self.prints("listening on ").replace("listening on ", "")
    }

    /// Waits for a line on standard error that contains `needle`.
    #[track_caller]
    pub fn logs(&self, needle: &str) -> String {
        self.stderr.line_with(&self.name, needle)
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        self.stderr.text()
    }

    /// Where it serves its metrics.
    pub fn metrics_address(&self) -> String {
        self.logs("metrics at").split('/').nth(2).unwrap().to_owned()
    }

    /// Its metrics page.
    pub fn metrics(&self) -> String {
        let mut stream = TcpStream::connect(self.metrics_address()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    }

    /// The value of a series on that page, such as `name{label="value"}`, if it has that.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let page = self.metrics();
        page.lines().find_map(|it| it.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Asks it to end, and waits for that.
    #[track_caller]
    pub fn stop(&mut self) -> Ended {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Sets one of its soft limits.
    pub fn limit(&self, resource: Resource, most: u64) {
        let limit = Rlimit { current: Some(most), ..getrlimit(resource) };
        prlimit(Some(Pid::from_child(&self.child)), resource, limit).unwrap();
    }

    /// Lets it map `bytes` more than it has now, and returns that limit.
    #[track_caller]
    pub fn limit_growth(&self, bytes: u64) -> u64 {
        // A thread that is still starting would map more between the measurement and the limit.
        self.comes_to_rest();
        let limit = self.memory("VmSize:") + bytes;
        self.limit(Resource::As, limit);
        limit
    }

    /// Stops it, and waits until every thread has stopped. `Signal::CONT` thaws it.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        wait_for(&format!("{} to stop", self.name), || self.threads_are_all("TZ").then_some(()));
    }

    /// Waits until all its threads are found asleep many times in a row. One that spins is always
    /// runnable, however little time a busy machine gives it.
    #[track_caller]
    pub fn comes_to_rest(&self) {
        let mut naps = 0;
        wait_for(&format!("{} to come to rest", self.name), || {
            naps = if self.threads_are_all("S") { naps + 1 } else { 0 };
            (naps == 10).then_some(())
        });
    }

    /// How many of its threads have a name that starts so.
    pub fn threads_named(&self, prefix: &str) -> usize {
        self.thread_files("comm").filter(|name| name.starts_with(prefix)).count()
    }

    fn threads_are_all(&self, states: &str) -> bool {
        let state = |stat: String| stat.rsplit_once(") ")?.1.chars().next();
        self.thread_files("stat").filter_map(state).all(|state| states.contains(state))
    }

    fn thread_files(&self, name: &str) -> impl Iterator<Item = String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        threads.filter_map(move |it| std::fs::read_to_string(it.ok()?.path().join(name)).ok())
    }

    /// In bytes, a line of its status such as `RssAnon:`.
    pub fn memory(&self, label: &str) -> u64 {
        zcstore_os::host::kibibytes(&format!("/proc/{}/status", self.id()), label).unwrap()
    }

    /// A file under its `/proc/PID`.
    pub fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.id())).unwrap()
    }

    /// How often its present threads have gone to sleep.
    pub fn context_switches(&self) -> u64 {
        let count = |text: String| {
            text.lines().find_map(|it| {
                it.strip_prefix("voluntary_ctxt_switches:")?.trim().parse::<u64>().ok()
            })
        };
        self.thread_files("status").filter_map(count).sum()
    }

    /// The processor time of its present threads, in seconds.
    pub fn cpu_seconds(&self) -> f64 {
        let nanos = |text: String| text.split(' ').next()?.parse::<f64>().ok();
        self.thread_files("schedstat").filter_map(nanos).sum::<f64>() / 1e9
    }

    /// The same with the threads that have ended, but only to a clock tick.
    pub fn total_cpu_seconds(&self) -> f64 {
        let stat = self.proc_file("stat");
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        let ticks: f64 = fields.skip(11).take(2).map(|it| it.parse::<f64>().unwrap()).sum();
        ticks / rustix::param::clock_ticks_per_second() as f64
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(&mut self) -> Ended {
        // Asleep where the kernel allows, since polling would disturb what is being measured.
        if let Ok(None) = self.child.try_wait()
            && let Ok(ended) = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())
        {
            Event::input(&ended).wait(Some(PATIENCE));
        }
        let status = wait_for(&format!("{} to end", self.name), || self.child.try_wait().unwrap());
        Ended { code: status.code(), stdout: self.stdout.all(), stderr: self.stderr.all() }
    }
}

/// Keeps state out of the machine's own folder. An export's lies beside its socket, and a target
/// that may serve a file gets a new folder. A test that needs another sets the variable itself.
fn keep_state_apart(command: &mut Command) -> Option<TempDir> {
    const VARIABLE: &str = "STATE_DIRECTORY";
    if command.get_envs().any(|(name, _)| name == VARIABLE) {
        return None;
    }
    if let Some(socket) = command.get_args().skip_while(|&word| word != "--socket").nth(1) {
        let socket = command.get_current_dir().unwrap_or(Path::new(".")).join(socket);
        command.env(VARIABLE, std::path::absolute(socket.with_file_name(".")).unwrap());
        return None;
    }
    let flags = ["--backing-file", "--pool", "--config", "--json", "-j"].map(OsStr::new);
    let may_serve_a_file = command.get_args().any(|word| flags.contains(&word));
    let folder = may_serve_a_file.then(|| tempdir().unwrap())?;
    command.env(VARIABLE, folder.path());
    Some(folder)
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {}\n{}{}", self.name, self.stdout.text(), self.stderr.text());
        }
    }
}

impl Ended {
    /// Asserts the exit status.
    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Asserts that standard error contains `needle`.
    #[track_caller]
    pub fn logged(self, needle: &str) -> Self {
        assert!(self.stderr.contains(needle), "no '{needle}' in:\n{}", self.stderr);
        self
    }

    /// Standard output, which must be one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|it| panic!("{it}: {}", self.stdout))
    }
}
