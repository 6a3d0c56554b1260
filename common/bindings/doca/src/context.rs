//! What every DOCA context has in common: its states, its tasks and its callbacks.
//!
//! Callbacks only record what happened. Everything else is done after `doca_pe_progress` has
//! returned, so nothing can re-enter the SDK or unwind through it.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use zcstore_doca_sys as sys;

use crate::handle::{Handle, check, error_name};

/// How long dropping a context waits for it to stop, before it leaks it instead.
pub const STOP_TIME: Duration = Duration::from_secs(1);

/// A progress engine.
pub struct Engine(Handle<sys::doca_pe>);

/// A progress engine that its thread can sleep on.
pub struct Notifier {
    pub engine: Rc<Engine>,
    handle: sys::doca_notification_handle_t,
}

impl Notifier {
    pub fn new() -> io::Result<Self> {
        let (engine, mut handle) = (Engine::new()?, -1);
        // SAFETY: the engine is alive, and has no context yet.
        unsafe {
            // Otherwise an engine that has been armed cannot be polled until it signals.
            call!(doca_pe_set_event_mode(engine.0.as_ptr(), sys::DOCA_PE_EVENT_MODE_PROGRESS_ALL))?;
            call!(doca_pe_get_notification_handle(engine.0.as_ptr(), &mut handle))?;
        }
        Ok(Self { engine, handle })
    }

    /// Clears the last signal and asks for the next. What came before brings none, so poll after.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the engine is alive.
        unsafe { call!(doca_pe_request_notification(self.engine.0.as_ptr())) }
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the engine is alive.
        unsafe { BorrowedFd::borrow_raw(self.handle) }
    }
}

impl Engine {
    pub fn new() -> io::Result<Rc<Self>> {
        // SAFETY: these two calls are a pair.
        Ok(Rc::new(Self(unsafe { create!(doca_pe_create(), doca_pe_destroy)? })))
    }

    /// Runs callbacks. Returns whether anything happened.
    #[inline]
    pub fn progress(&self) -> bool {
        // SAFETY: the engine is alive, and no callback comes back here.
        unsafe { sys::doca_pe_progress(self.0.as_ptr()) != 0 }
    }
}

/// Where a context's callbacks leave their news. `E` is for events other than tasks.
pub struct Mailbox<E> {
    finished: RefCell<VecDeque<usize>>,
    pub events: RefCell<VecDeque<E>>,
}

/// The callback for every task, whether it succeeded or not.
///
/// # Safety
///
/// The context's user data is its `Mailbox<E>`.
pub unsafe extern "C" fn on_task<T, E>(_: *mut T, task: sys::doca_data, context: sys::doca_data) {
    // SAFETY: the caller's promise; the task's user data was set by `Context::queue`.
    unsafe { (*context.ptr.cast::<Mailbox<E>>()).finished.borrow_mut().push_back(task.ptr.addr()) };
}

/// User data that is set properly when the task is queued.
pub const NO_DATA: sys::doca_data = sys::doca_data { ptr: null_mut() };

/// A context with its tasks, each known by a number that its owner chooses.
pub struct Context<T, E = ()> {
    ctx: *mut sys::doca_ctx,
    tasks: Box<[*mut sys::doca_task]>,
    unsubmitted: VecDeque<usize>,
    /// Not dropped if the context never becomes idle, since the device may then still use it.
    held: ManuallyDrop<Held<T, E>>,
}

struct Held<T, E> {
    object: Handle<T>,
    mailbox: Rc<Mailbox<E>>,
    engine: Rc<Engine>,
    _needs: Box<dyn Any>,
}

impl<T, E> Context<T, E> {
    /// Joins `object` to `engine`, and holds `needs` until after the object is destroyed.
    ///
    /// # Safety
    ///
    /// `as_ctx` gives the object's context, which is idle. Its tasks will use no buffers but those
    /// in `needs`, and no callback but `on_task::<_, E>`.
    pub unsafe fn new(
        object: Handle<T>,
        as_ctx: unsafe extern "C" fn(*mut T) -> *mut sys::doca_ctx,
        engine: &Rc<Engine>,
        tasks: usize,
        needs: impl Any,
    ) -> io::Result<Self> {
        let finished = VecDeque::with_capacity(tasks).into();
        let mailbox = Rc::new(Mailbox { finished, events: RefCell::default() });
        let held = Held { object, mailbox, engine: engine.clone(), _needs: Box::new(needs) };
        let context = Self {
            // SAFETY: the caller's promise.
            ctx: unsafe { as_ctx(held.object.as_ptr()) },
            tasks: vec![null_mut(); tasks].into(),
            unsubmitted: VecDeque::with_capacity(tasks),
            held: ManuallyDrop::new(held),
        };
        let data = sys::doca_data { ptr: Rc::as_ptr(&context.held.mailbox).cast_mut().cast() };
        // SAFETY: the context is idle, and holds both the engine and the mailbox.
        unsafe {
            call!(doca_ctx_set_user_data(context.ctx, data))?;
            call!(doca_pe_connect_ctx(engine.0.as_ptr(), context.ctx))?;
        }
        Ok(context)
    }

    #[inline]
    pub fn object(&self) -> *mut T {
        self.held.object.as_ptr()
    }

    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.held.engine
    }

    pub fn next_event(&self) -> Option<E> {
        self.held.mailbox.events.borrow_mut().pop_front()
    }

    pub fn start(&mut self) -> io::Result<()> {
        // SAFETY: the context is alive, and its owner has configured it.
        match unsafe { sys::doca_ctx_start(self.ctx) } {
            sys::DOCA_ERROR_IN_PROGRESS => Ok(()),
            code => check(code, "doca_ctx_start"),
        }
    }

    #[inline]
    fn state(&self) -> sys::doca_ctx_states {
        let mut state = sys::DOCA_CTX_STATE_IDLE;
        // SAFETY: the context is alive.
        unsafe { sys::doca_ctx_get_state(self.ctx, &mut state) };
        state
    }

    /// Pending while it starts. A context that has stopped by itself has lost its peer.
    #[inline]
    pub fn poll_running(&self) -> Poll<io::Result<()>> {
        match self.state() {
            sys::DOCA_CTX_STATE_STARTING => Poll::Pending,
            sys::DOCA_CTX_STATE_RUNNING => Poll::Ready(Ok(())),
            _ => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
        }
    }

    /// Has `make` allocate task number `id`, which is submitted by the next flush.
    ///
    /// # Safety
    ///
    /// When `make` succeeds, it has stored a new task of this context, which `as_task` converts.
    #[inline]
    pub unsafe fn queue<K>(
        &mut self,
        id: usize,
        make: impl FnOnce(*mut T, *mut *mut K) -> io::Result<()>,
        as_task: unsafe extern "C" fn(*mut K) -> *mut sys::doca_task,
    ) -> io::Result<()> {
        assert!(self.tasks[id].is_null(), "a task's number is free until it has been reaped");
        if self.poll_running()?.is_pending() {
            return Err(io::Error::other("a context was used before it was running"));
        }
        let mut task = null_mut();
        make(self.object(), &raw mut task)?;
        // SAFETY: the caller's promise.
        unsafe {
            self.tasks[id] = as_task(task);
            let data = sys::doca_data { ptr: std::ptr::without_provenance_mut(id) };
            sys::doca_task_set_user_data(self.tasks[id], data);
        }
        self.unsubmitted.push_back(id);
        Ok(())
    }

    /// Submits the queued tasks, ringing the device for the last, or for `each`. What is told
    /// "again" stays queued.
    #[inline]
    pub fn flush(&mut self, each: bool) -> io::Result<()> {
        while let Some(&id) = self.unsubmitted.front()
            && self.poll_running()?.is_ready()
        {
            let rings = each || self.unsubmitted.len() == 1;
            let flags = if rings {
                sys::DOCA_TASK_SUBMIT_FLAG_FLUSH
            } else {
                sys::DOCA_TASK_SUBMIT_FLAG_NONE
            };
            // SAFETY: the task is ours, and the context is running.
            match unsafe { call!(doca_task_submit_ex(self.tasks[id], flags)) } {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                submitted => submitted?,
            }
            self.unsubmitted.pop_front();
        }
        Ok(())
    }

    /// Whether a task was told "again".
    pub fn has_unsubmitted(&self) -> bool {
        !self.unsubmitted.is_empty()
    }

    /// Frees the tasks that have not been submitted. Returns whether there were any.
    pub fn withdraw(&mut self) -> bool {
        let any = !self.unsubmitted.is_empty();
        while let Some(id) = self.unsubmitted.pop_front() {
            self.free(id);
        }
        any
    }

    /// Frees the next task that has finished, and returns its number and the name of its error.
    #[inline]
    pub fn reap(&mut self) -> Option<(usize, Result<(), String>)> {
        let id = self.held.mailbox.finished.borrow_mut().pop_front()?;
        // SAFETY: the callback has given the task back.
        let status = unsafe { sys::doca_task_get_status(self.tasks[id]) };
        self.free(id);
        Some((id, if status == sys::DOCA_SUCCESS { Ok(()) } else { Err(error_name(status)) }))
    }

    fn free(&mut self, id: usize) {
        // SAFETY: both callers have a task that is not in flight, and it is forgotten here.
        unsafe { sys::doca_task_free(std::mem::replace(&mut self.tasks[id], null_mut())) };
    }

    /// Ready once the context is idle, with every task back and freed.
    pub fn poll_stop(&mut self) -> Poll<()> {
        // The SDK wants every task that it has given back to be freed first.
        self.withdraw();
        while self.reap().is_some() {}
        if matches!(self.state(), sys::DOCA_CTX_STATE_STARTING | sys::DOCA_CTX_STATE_RUNNING) {
            // SAFETY: the context is alive. Whatever it answers, its state says what came of it.
            unsafe { sys::doca_ctx_stop(self.ctx) };
        }
        self.engine().progress();
        while self.reap().is_some() {}
        if self.state() == sys::DOCA_CTX_STATE_IDLE { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl<T, E> Drop for Context<T, E> {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.poll_stop().is_pending() {
            if start.elapsed() > STOP_TIME {
                return log::error!(
                    "a {} does not stop, and is leaked",
                    std::any::type_name::<T>()
                );
            }
            std::thread::yield_now();
        }
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.held) };
    }
}
