//! Notices that another program writes into a file, as `dd conv=notrunc` does.
//!
//! inotify reports each change, but not who has made it. It can leave out those that are made through
//! a name that has been removed, so the volume opens its file by such a name. Its own writes then
//! raise no event, and cost nothing more.
//!
//! A change need not be a write: `touch -m`, `truncate` and `fallocate` raise the same event. A false
//! alarm would end a healthy client, so it takes more to show a write: a dirty page, or a run of
//! changes by a program that has the file open.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Instant;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Mode, fstatfs};
use zcstore_os::{Event, UserId, disk, spawn_thread};

use super::probe;

/// What the name that is gone at once starts with.
pub const UNSEEN_NAME: &str = ".zcstore-open-";

/// So many changes are writes, if the file is then closed by a program that could write it.
const SHORT_RUN: u64 = 3;
/// So many are writes before that, if they come faster than one a second.
const LONG_RUN: u64 = 32;

/// A user may have only a few inotify instances, so all volumes share one.
static WATCHER: Mutex<Watcher> = Mutex::new(Watcher { inotify: None, files: Vec::new() });

/// Watches one file until it is dropped.
pub struct WriteWatch {
    has_seen_writes: Arc<AtomicBool>,
}

struct Watcher {
    inotify: Option<Arc<OwnedFd>>,
    files: Vec<WatchedFile>,
}

struct WatchedFile {
    watch: i32,
    file: Arc<File>,
    has_seen_writes: Arc<AtomicBool>,
    /// So much of its start has dirty pages only if another program has written there.
    clean_bytes: u64,
    served_bytes: u64,
    /// Its size at the last change.
    bytes: u64,
    /// What it had allocated at the last event.
    blocks: u64,
    /// When it was last opened, unless it has been closed since, and its changes after that.
    run: Option<(Instant, u64)>,
    inspector: Option<Thread>,
}

/// Opens a file for writing by a name that is gone at once.
pub fn open_unseen(path: &Path) -> io::Result<File> {
    let path = path.canonicalize()?;
    let folder = path.with_file_name(".");
    require_local(&File::open(&path)?)?;
    let is_sticky = Mode::from_raw_mode(folder.metadata()?.mode()).contains(Mode::SVTX);
    if is_sticky && ![UserId::ROOT, UserId(path.metadata()?.uid())].contains(&UserId::ours()) {
        // The name could be made, but not removed.
        return Err(ErrorKind::PermissionDenied.into());
    }
    let link = |name: &Path| fs::hard_link(&path, name);
    let name = tempfile::Builder::new().prefix(UNSEEN_NAME).make_in(folder, link)?;
    File::options().read(true).write(true).open(name.path())
}

/// Others may keep a removed name while it is open, and could hang the watcher.
fn require_local(file: &File) -> io::Result<()> {
    match probe::is_local(&fstatfs(file)?) {
        true => Ok(()),
        false => Err(io::Error::other("that takes ext4, XFS, Btrfs or tmpfs")),
    }
}

impl WriteWatch {
    /// Watches a file that is read-only, or comes from [`open_unseen`]. `is_always_clean` says that our
    /// own writes bypass the page cache.
    pub fn start(file: &Arc<File>, is_always_clean: bool) -> io::Result<Self> {
        require_local(file)?;
        let metadata = file.metadata()?;
        let bytes = metadata.len();
        let is_dirty = || disk::has_dirty_pages(file, bytes);
        // Whoever has made the file may have left some.
        let is_clean = is_always_clean && (!is_dirty() || file.sync_data().is_ok() && !is_dirty());

        let mut watcher = watcher();
        let events =
            WatchFlags::OPEN | WatchFlags::MODIFY | WatchFlags::CLOSE | WatchFlags::EXCL_UNLINK;
        let watch = inotify::add_watch(watcher.inotify()?, probe::descriptor_path(file), events)?;
        let has_seen_writes = Arc::new(AtomicBool::new(false));
        watcher.files.push(WatchedFile {
            watch,
            file: file.clone(),
            has_seen_writes: has_seen_writes.clone(),
            clean_bytes: if is_clean { bytes } else { 0 },
            served_bytes: bytes,
            bytes,
            blocks: metadata.blocks(),
            run: None,
            inspector: None,
        });
        Ok(Self { has_seen_writes })
    }

    #[inline]
    pub fn has_seen_writes(&self) -> bool {
        self.has_seen_writes.load(SeqCst)
    }

    /// Takes in every change that has been made so far, without waiting for the watcher's thread.
    pub fn catch_up(&self) {
        watcher().take_events();
    }

    /// The volume serves this many bytes from now on.
    pub fn grow(&self, bytes: u64) {
        for watched in watcher().files.iter_mut().filter(|watched| self.is_for(watched)) {
            watched.served_bytes = bytes;
        }
    }

    /// Unparks this thread at each change. The watcher's own must not wait for any one disk.
    pub fn wake(&self, inspector: &Thread) {
        for watched in watcher().files.iter_mut().filter(|watched| self.is_for(watched)) {
            watched.inspector = Some(inspector.clone());
        }
    }

    fn is_for(&self, watched: &WatchedFile) -> bool {
        Arc::ptr_eq(&self.has_seen_writes, &watched.has_seen_writes)
    }
}

impl Drop for WriteWatch {
    fn drop(&mut self) {
        let Watcher { inotify, files } = &mut *watcher();
        let ours = files.extract_if(.., |watched| self.is_for(watched)).next();
        // Two read-only volumes of one file have one watch.
        if let Some((inotify, ours)) = inotify.as_ref().zip(ours)
            && files.iter().all(|other| other.watch != ours.watch)
        {
            let _ = inotify::remove_watch(inotify, ours.watch);
        }
    }
}

fn watcher() -> MutexGuard<'static, Watcher> {
    WATCHER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Watcher {
    /// The first call starts the thread that waits for events.
    fn inotify(&mut self) -> io::Result<Arc<OwnedFd>> {
        if let Some(inotify) = &self.inotify {
            return Ok(inotify.clone());
        }
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        require_unseen_names(&inotify)?;
        let events = inotify.clone();
        spawn_thread("watcher", move || {
            loop {
                Event::input(&events).wait(None);
                watcher().take_events();
            }
        })?;
        Ok(self.inotify.insert(inotify).clone())
    }

    fn take_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            for watched in self.files.iter_mut().filter(|watched| watched.watch == event.wd()) {
                if watched.shows_writes(event.events()) {
                    watched.has_seen_writes.store(true, SeqCst);
                }
                if event.events().intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE) {
                    watched.inspector.iter().for_each(Thread::unpark);
                }
            }
        }
    }
}

/// A kernel that reported our own writes would end every volume, so it is tried on a file in memory.
fn require_unseen_names(inotify: &OwnedFd) -> io::Result<()> {
    let file = tempfile::NamedTempFile::new_in("/dev/shm")
        .or_else(|_| tempfile::NamedTempFile::new())?
        .into_file();
    let events = WatchFlags::MODIFY | WatchFlags::EXCL_UNLINK;
    inotify::add_watch(inotify, probe::descriptor_path(&file), events)?;
    file.write_all_at(b"trial", 0)?;
    match rustix::io::ioctl_fionread(inotify)? {
        0 => Ok(()),
        _ => Err(io::Error::other("this kernel does not tell them from the target's own")),
    }
}

impl WatchedFile {
    fn shows_writes(&mut self, event: ReadFlags) -> bool {
        let Ok(now) = self.file.metadata() else { return false };
        let blocks = mem::replace(&mut self.blocks, now.blocks());
        if !event.contains(ReadFlags::MODIFY) {
            let next = event.contains(ReadFlags::OPEN).then(|| (Instant::now(), 0));
            let ended = mem::replace(&mut self.run, next);
            return event.contains(ReadFlags::CLOSE_WRITE)
                && ended.is_some_and(|(_, changes)| changes >= SHORT_RUN);
        }
        let bytes = mem::replace(&mut self.bytes, now.len());
        let is_resized = now.len() != bytes;
        // `fallocate --dig-holes` makes a run that changes no data.
        self.run.take_if(|_| now.blocks() < blocks);
        // So may one that only fills a part that has been added, and is not served yet.
        if let Some((opened, changes)) = &mut self.run
            && !is_resized
            && bytes <= self.served_bytes
        {
            *changes += 1;
            if *changes >= LONG_RUN.max(opened.elapsed().as_secs()) {
                return true;
            }
        }
        !is_resized && disk::has_dirty_pages(&self.file, self.clean_bytes)
    }
}
