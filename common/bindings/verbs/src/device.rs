//! Loading libibverbs and opening a device.

use std::ffi::{CStr, c_int};
use std::fmt::{self, Display};
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use zcstore_os::Doing;
use zcstore_verbs_sys as sys;

use crate::Unusable;
use crate::error::check;
use crate::inventory::DeviceEntry;

/// `IBV_QPF_GRH_REQUIRED`, a macro that bindgen leaves out.
const GRH_REQUIRED: u8 = 1;

/// `IBV_DEVICE_MEM_WINDOW_TYPE_2A` and `2B`.
const TYPE_2_WINDOWS: u32 = 1 << 23 | 1 << 24;

/// Never unloaded, so its function pointers stay valid.
static LIBRARY: LazyLock<Result<sys::Library, Unusable>> = LazyLock::new(|| {
    // SAFETY: the bindings describe this library, whose ABI is fixed for as long as its soname is.
    let loaded = unsafe { sys::Library::new("libibverbs.so.1") };
    loaded.map_err(|error| Unusable::NoLibrary(error.to_string()))
});

/// A verbs object and the call that destroys it. Its owner declares it before whatever it was
/// made from, so that it is dropped first.
pub struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs is thread-safe, and none of its objects belongs to a thread.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what `verb` has just returned.
    ///
    /// # Safety
    ///
    /// `object` is null, or a new object that `destroy` destroys.
    pub unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        verb: impl Display,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error);
        Ok(Self { object: object.doing(format_args!("run {verb}"))?, destroy })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this, and the object is destroyed only here.
        let code = unsafe { (self.destroy)(self.as_ptr()) };
        if code != 0 {
            let (kind, why) = (std::any::type_name::<T>(), io::Error::from_raw_os_error(code));
            log::warn!("cannot destroy a {kind}: {why}");
        }
    }
}

/// A path MTU that InfiniBand and RoCE allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(pub(crate) sys::ibv_mtu);

impl Mtu {
    /// The MTU of 256, 512, 1024, 2048 or 4096 bytes.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (sys::IBV_MTU_256..=sys::IBV_MTU_4096).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// Its size.
    pub fn bytes(self) -> u32 {
        128 << self.0
    }
}

impl Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// What a device can do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Work requests in one queue.
    pub work_requests: usize,
    /// Entries in one completion queue.
    pub completions: usize,
    /// RDMA READs that a queue pair can have outstanding.
    pub reads_issued: u8,
    /// RDMA READs that a queue pair can serve at once.
    pub reads_served: u8,
}

/// A port's present settings.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// Whether it can carry traffic.
    pub is_active: bool,
    /// The largest packet payload on its link.
    pub mtu: Mtu,
    /// Its InfiniBand address; 0 on Ethernet.
    pub lid: u16,
    /// The longest message.
    pub max_message: u32,
    /// Its packets need a network header even inside a subnet, as a virtual function's do.
    pub needs_global_route: bool,
}

/// An open device.
pub struct Device {
    pub(crate) context: Owned<sys::ibv_context>,
    pub(crate) library: &'static sys::Library,
    name: String,
    limits: Limits,
    has_windows: bool,
    /// Scatter/gather elements in a work request of any kind.
    pub(crate) max_elements: usize,
    pub(crate) has_failed: AtomicBool,
    completion_queues_made: AtomicU32,
}

impl Device {
    /// Whether libibverbs can be loaded.
    pub fn check_library() -> Result<(), Unusable> {
        LIBRARY.as_ref().map(drop).map_err(Clone::clone)
    }

    /// Opens a device that sysfs lists.
    pub fn open(entry: &DeviceEntry) -> Result<Arc<Self>, Unusable> {
        let library = LIBRARY.as_ref().map_err(Clone::clone)?;
        entry.check_usable()?;
        let failed = |error: io::Error| Unusable::Failed(error.to_string());
        let name = entry.name.clone();
        let context = open_context(library, &name);
        let context =
            context.ok_or(Unusable::NoProvider { device: name.clone() })?.map_err(failed)?;

        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and the call fills a structure of this type.
        let code = unsafe { library.ibv_query_device(context.as_ptr(), &mut attributes) };
        check(code, format_args!("ibv_query_device({name})")).map_err(failed)?;
        let limits = Limits {
            work_requests: attributes.max_qp_wr.max(0) as usize,
            completions: attributes.max_cqe.max(0) as usize,
            reads_issued: attributes.max_qp_init_rd_atom.clamp(0, 255) as u8,
            reads_served: attributes.max_qp_rd_atom.clamp(0, 255) as u8,
        };
        let has_windows = attributes.device_cap_flags & TYPE_2_WINDOWS != 0;
        let max_elements = attributes.max_sge.min(attributes.max_sge_rd).max(0) as usize;
        let (has_failed, completion_queues_made) = Default::default();
        let device = Self {
            context,
            library,
            name,
            limits,
            has_windows,
            max_elements,
            has_failed,
            completion_queues_made,
        };
        rustix::io::ioctl_fionbio(&device, true)
            .doing("make a device's events non-blocking")
            .map_err(failed)?;
        Ok(Arc::new(device))
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it can do.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Whether it can open memory to one queue pair alone, with a [`Window`](crate::Window).
    pub fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// The interrupt vector for a new completion queue. They are used in turn, so that no one CPU takes
    /// every interrupt.
    pub(crate) fn next_vector(&self) -> c_int {
        // SAFETY: the context is open, and this field never changes.
        let vectors = unsafe { (*self.context.as_ptr()).num_comp_vectors }.max(1) as u32;
        (self.completion_queues_made.fetch_add(1, Relaxed) % vectors) as c_int
    }

    /// Asks for a port's settings.
    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut attributes = sys::ibv_port_attr::default();
        // SAFETY: the context is open. The exported call fills an older structure, which is a
        // prefix of this one.
        let code = unsafe {
            self.library.ibv_query_port(self.context.as_ptr(), number, (&raw mut attributes).cast())
        };
        check(code, format_args!("ibv_query_port({}, {number})", self.name))?;
        let mtu = Mtu(attributes.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096));
        Ok(Port {
            is_active: attributes.state >= sys::IBV_PORT_ACTIVE,
            mtu,
            lid: attributes.lid,
            max_message: attributes.max_msg_sz,
            needs_global_route: attributes.flags & GRH_REQUIRED != 0,
        })
    }
}

/// `None` if libibverbs does not list the device.
fn open_context(library: &sys::Library, name: &str) -> Option<io::Result<Owned<sys::ibv_context>>> {
    // SAFETY: the list ends with a null entry, and its devices and their names are valid until it
    // is freed. A context that was opened from it outlives it.
    unsafe {
        let list = NonNull::new(library.ibv_get_device_list(std::ptr::null_mut()))?;
        let mut devices = (0..).map(|index| list.add(index).read()).take_while(|it| !it.is_null());
        let name_of = |device| CStr::from_ptr(library.ibv_get_device_name(device)).to_bytes();
        let context = devices.find(|&device| name_of(device) == name.as_bytes()).map(|device| {
            let verb = format_args!("ibv_open_device({name})");
            Owned::new(library.ibv_open_device(device), library.ibv_close_device, verb)
        });
        library.ibv_free_device_list(list.as_ptr());
        context
    }
}
