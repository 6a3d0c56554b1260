//! Facts about this machine and process, and the few settings of them that we change.

#[allow(unsafe_code)]
mod closed_streams;

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CpuSet, capabilities, sched_getaffinity, sched_setaffinity, set_capabilities,
};
use rustix::time::{ClockId, clock_gettime};
use uuid::Uuid;

use crate::Doing;

pub use self::closed_streams::was_closed;

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).doing("list the allowed CPUs")?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}

/// Keeps this thread on one CPU.
pub fn pin_thread(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        only.set(cpu);
    }
    sched_setaffinity(None, &only).doing(format_args!("pin a worker to CPU {cpu}"))
}

/// The processor time that this thread has used.
pub fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// How many descriptors this process may have.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// How many descriptors this process has now.
pub fn descriptors_in_use() -> u64 {
    fs::read_dir("/proc/self/fd").map_or(0, |entries| entries.count() as u64)
}

/// How many mappings a process may have.
pub fn mapping_limit() -> u64 {
    let setting = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    setting.trim().parse().unwrap_or(65_530)
}

/// How many bytes this process may map, if that is limited.
pub fn address_space_limit() -> Option<u64> {
    getrlimit(Resource::As).current
}

/// Raises the soft limit on descriptors to the hard one: each connection needs a few.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If it stays low, the connection that runs into it is told so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel fills up to 256 bytes in one call") };
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))
        .doing("draw random bytes")?;
    Ok(bytes)
}

/// Equal for two processes exactly when they can reach the same abstract Unix sockets.
pub fn socket_namespace() -> [u8; 16] {
    lasting_id(&format!("{}/{}", boot().unwrap_or_default(), network_namespace()))
}

/// Names this run of the kernel.
pub fn boot() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// Tells this process's network namespace from the machine's others.
pub fn network_namespace() -> u64 {
    fs::metadata("/proc/self/ns/net").map_or(0, |namespace| namespace.ino())
}

/// An id for `name` on this machine, the same after a reboot. It does not reveal the machine id.
pub fn lasting_id(name: &str) -> [u8; 16] {
    let machine = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    let host = rustix::system::uname();
    digest(&format!("zcstore/{machine}/{:?}/{name}", host.nodename()))
}

/// An id for `text`, the same everywhere.
pub fn digest(text: &str) -> [u8; 16] {
    Uuid::new_v5(&Uuid::nil(), text.as_bytes()).into_bytes()
}

/// Refuses an allocation that the kernel would answer by killing a process.
pub fn check_available_memory(bytes: u64) -> io::Result<()> {
    match kibibytes("/proc/meminfo", "MemAvailable:") {
        Some(available) if bytes > available => Err(io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!("{bytes} bytes of memory are needed and {available} are available"),
        )),
        _ => Ok(()),
    }
}

/// About how many of `bytes` were put on huge pages, if `fault_in` allocates them all. It counts page
/// faults, since the kernel's own figure takes time that grows with all of the process's memory.
pub fn huge_bytes_of(bytes: u64, fault_in: impl FnOnce() -> io::Result<()>) -> io::Result<u64> {
    let faults = || getrusage(UsageWho::RUSAGE_THREAD).map(|it| it.minor_page_faults() as u64);
    let (before, page) = (faults()?, page_bytes() as u64);
    fault_in()?;
    // A huge page takes one fault for all of these.
    let pages_per_huge = huge_page_bytes() as u64 / page;
    let saved = (bytes / page).saturating_sub(faults()? - before);
    Ok(bytes.min((saved + pages_per_huge / 2) / (pages_per_huge - 1) * pages_per_huge * page))
}

/// Tells the kernel that this thread, and those that it starts, serve a block device. Their allocations
/// then never wait for dirty pages that only they can write. It takes `CAP_SYS_RESOURCE`, which is
/// given up afterwards, since it would also let a user other than root exceed a disk quota.
pub fn become_io_flusher() -> io::Result<()> {
    rustix::process::configure_io_flusher_behavior(true)?;
    if !rustix::process::geteuid().is_root() {
        let mut sets = capabilities(None)?;
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            set.remove(CapabilitySet::SYS_RESOURCE);
        }
        set_capabilities(None, sets)?;
    }
    Ok(())
}

/// Whether this process ignores a signal, as `nohup` has it ignore SIGHUP.
pub fn is_ignored(signal: i32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|it| u64::from_str_radix(it.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|it| it >> (signal - 1) & 1 == 1)
}

/// The size of an ordinary page.
pub fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// The size of a transparent huge page, which is all that one page table maps.
pub(crate) fn huge_page_bytes() -> usize {
    page_bytes() * (page_bytes() / size_of::<u64>())
}

/// In bytes, the value of a line such as `MemAvailable:  1024 kB` in a file under `/proc`.
pub fn kibibytes(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    value.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}
