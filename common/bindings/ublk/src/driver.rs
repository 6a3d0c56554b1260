//! The commands of `/dev/ublk-control`. Each waits until the kernel has carried it out.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{self, ControlCommand, DeviceInfo, Parameters, SECTOR_SHIFT};

const CONTROL: &str = "/dev/ublk-control";
/// Lets the kernel choose an id.
const ANY: DeviceId = DeviceId(u32::MAX);
/// The longest discard or write of zeroes: 1 GiB.
const MAX_DISCARD_SECTORS: u32 = 1 << 21;

/// The N of `/dev/ublkbN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(pub u32);

impl DeviceId {
    /// The block device's name in `/dev` and in `/sys/block`.
    pub fn name(self) -> String {
        format!("ublkb{}", self.0)
    }

    /// The block device.
    pub fn path(self) -> PathBuf {
        format!("/dev/{}", self.name()).into()
    }

    /// Opens the character device that its queues are served through. One process at a time can.
    pub fn open(self) -> io::Result<File> {
        File::options().read(true).write(true).open(format!("/dev/ublkc{}", self.0))
    }
}

/// Whether a device has a block device, and a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has not been started, or has been stopped.
    Dead,
    /// It has a server, or the kernel has yet to notice that server's end.
    Live,
    /// Its server has ended, and its requests wait for the next.
    Quiesced,
}

/// A device, as the kernel describes it.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    /// Its number.
    pub id: DeviceId,
    /// Its state.
    pub state: State,
    /// How many hardware queues it has. The kernel allows one for each CPU.
    pub queues: u16,
    /// How many requests each can have in flight.
    pub depth: u16,
    /// The longest read or write.
    pub max_transfer: u32,
    /// What its first server has given the kernel to keep, so that the next can find it.
    pub label: u64,
    /// Whether [`Driver::resize`] works, as it does from Linux 6.16.
    pub can_resize: bool,
}

/// What a block device tells its users.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Its size.
    pub bytes: u64,
    /// The smallest request, which is a power of two.
    pub logical_block_size: u32,
    /// The smallest that needs no read before a write, which is one too.
    pub physical_block_size: u32,
    /// Whether it refuses changes.
    pub read_only: bool,
}

/// The driver's control device.
pub struct Driver {
    ring: IoUring<squeue::Entry128>,
    control: File,
}

impl Driver {
    /// The error says what is missing, and how to get it.
    pub fn open() -> io::Result<Self> {
        let explain =
            |error: io::Error, why: &str| io::Error::new(error.kind(), format!("{why} ({error})"));
        let control = File::options().read(true).write(true).open(CONTROL).map_err(|error| match error.kind() {
ErrorKind::NotFound => explain(error, "there is no /dev/ublk-control; run `modprobe ublk_drv`, on Linux 6.5 or later with CONFIG_BLK_DEV_UBLK"),
_ => explain(error, "/dev/ublk-control cannot be opened; ublk needs root"),
})?;
        let ring = IoUring::builder().build(1).map_err(|error| {
            explain(error, "ublk needs io_uring; see `sysctl kernel.io_uring_disabled`")
        })?;
        let mut driver = Self { ring, control };
        let features = driver.command(abi::GET_FEATURES, ANY, 0, &mut 0_u64);
        features
            .map_err(|error| {
                explain(error, "this kernel's ublk is too old; use Linux 6.5 or later")
            })
            .map(|()| driver)
    }

    /// Adds a device that outlives its server, and whose requests are then given to the next.
    pub fn add(
        &mut self,
        id: Option<DeviceId>,
        queues: u16,
        depth: u16,
        max_transfer: u32,
        label: u64,
    ) -> io::Result<Device> {
        let id = id.unwrap_or(ANY);
        let mut info = DeviceInfo {
            nr_hw_queues: queues,
            queue_depth: depth,
            max_io_buf_bytes: max_transfer,
            dev_id: id.0,
            // The kernel clears the flags that it does not know.
            flags: abi::F_USER_RECOVERY | abi::F_USER_RECOVERY_REISSUE | abi::F_UPDATE_SIZE,
            ublksrv_flags: label,
            ..DeviceInfo::default()
        };
        self.command(abi::ADD_DEV, id, 0, &mut info).map(|()| describe(&info))
    }

    /// Every device of the machine.
    pub fn devices(&mut self) -> io::Result<Vec<Device>> {
        let id = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok().map(DeviceId)
        };
        let ids = fs::read_dir("/sys/class/ublk-char")?.flatten().filter_map(id);
        // One that cannot be described has just been removed.
        Ok(ids
            .filter_map(|id| {
                let mut info = DeviceInfo::default();
                self.command(abi::GET_DEV_INFO, id, 0, &mut info).ok().map(|()| describe(&info))
            })
            .collect())
    }

    /// Call before a new device is started.
    pub fn set_limits(&mut self, device: &Device, limits: Limits) -> io::Result<()> {
        let Limits { bytes, logical_block_size, physical_block_size, read_only } = limits;
        let [logical, physical] =
            [logical_block_size, physical_block_size].map(|it| it.ilog2() as u8);
        let mut parameters = Parameters {
            len: size_of::<Parameters>() as u32,
            types: abi::PARAM_TYPE_BASIC | if read_only { 0 } else { abi::PARAM_TYPE_DISCARD },
            attrs: if read_only {
                abi::ATTR_READ_ONLY
            } else {
                abi::ATTR_VOLATILE_CACHE | abi::ATTR_FUA
            },
            logical_bs_shift: logical,
            physical_bs_shift: physical,
            io_opt_shift: physical,
            io_min_shift: physical,
            max_sectors: device.max_transfer >> SECTOR_SHIFT,
            dev_sectors: bytes >> SECTOR_SHIFT,
            discard_granularity: physical_block_size,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..Parameters::default()
        };
        self.command(abi::SET_PARAMS, device.id, 0, &mut parameters)
    }

    /// What has been set.
    pub fn limits(&mut self, id: DeviceId) -> io::Result<Limits> {
        let mut parameters =
            Parameters { len: size_of::<Parameters>() as u32, ..Parameters::default() };
        self.command(abi::GET_PARAMS, id, 0, &mut parameters)?;
        Ok(Limits {
            bytes: parameters.dev_sectors << SECTOR_SHIFT,
            logical_block_size: 1 << parameters.logical_bs_shift,
            physical_block_size: 1 << parameters.physical_bs_shift,
            read_only: parameters.attrs & abi::ATTR_READ_ONLY != 0,
        })
    }

    /// Makes the block device, once every queue is being served. The kernel reads its partitions meanwhile.
    pub fn start(&mut self, id: DeviceId) -> io::Result<()> {
        self.command(abi::START_DEV, id, std::process::id().into(), &mut ())
    }

    /// Lets this process serve the device's queues. It fails as busy until the last server has let go.
    pub fn start_recovery(&mut self, id: DeviceId) -> io::Result<()> {
        match self.command(abi::START_USER_RECOVERY, id, 0, &mut ()) {
            // A server that has started a recovery has died before it served any queue.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            started => started,
        }
    }

    /// Lets the waiting requests go on, once every queue is being served.
    pub fn end_recovery(&mut self, id: DeviceId) -> io::Result<()> {
        self.command(abi::END_USER_RECOVERY, id, std::process::id().into(), &mut ())
    }

    /// Gives a running device a new size.
    pub fn resize(&mut self, id: DeviceId, bytes: u64) -> io::Result<()> {
        self.command(abi::UPDATE_SIZE, id, bytes >> SECTOR_SHIFT, &mut ())
    }

    /// Removes the block device, fails what waits for it, and ends its queues.
    pub fn stop(&mut self, id: DeviceId) -> io::Result<()> {
        self.command(abi::STOP_DEV, id, 0, &mut ())
    }

    /// Stops a device and removes it. Before Linux 6.9, this waits until nothing has it open.
    pub fn remove(&mut self, id: DeviceId) -> io::Result<()> {
        self.command(abi::DEL_DEV_ASYNC, id, 0, &mut ())
            .or_else(|_| self.command(abi::DEL_DEV, id, 0, &mut ()))
    }

    fn command(
        &mut self,
        code: u32,
        id: DeviceId,
        data: u64,
        buffer: &mut (impl FromBytes + IntoBytes),
    ) -> io::Result<()> {
        let buffer = buffer.as_mut_bytes();
        let (len, addr) =
            (buffer.len() as u16, if buffer.is_empty() { 0 } else { buffer.as_mut_ptr() as u64 });
        let command =
            ControlCommand { dev_id: id.0, queue_id: u16::MAX, len, addr, data, reserved: 0 };
        let mut bytes = [0; 80];
        bytes[..size_of::<ControlCommand>()].copy_from_slice(command.as_bytes());
        let entry =
            opcode::UringCmd80::new(types::Fd(self.control.as_raw_fd()), code).cmd(bytes).build();
        // SAFETY: the kernel uses no more of the buffer than its length, and any bytes are a value of its
        // type. It stays borrowed until the command has completed, since nothing else ends the loop below.
        unsafe { self.ring.submission().push(&entry) }.expect("there is one command at a time");
        loop {
            // Whatever it fails with, there is nothing for it but to wait again.
            let _ = self.ring.submit_and_wait(1);
            match self.ring.completion().next().map(|it| it.result()) {
                Some(0..) => return Ok(()),
                Some(error) => return Err(Errno::from_raw_os_error(-error).into()),
                None => {}
            }
        }
    }
}

fn describe(info: &DeviceInfo) -> Device {
    Device {
        id: DeviceId(info.dev_id),
        state: match info.state {
            abi::S_DEV_DEAD => State::Dead,
            abi::S_DEV_LIVE => State::Live,
            _ => State::Quiesced,
        },
        queues: info.nr_hw_queues,
        depth: info.queue_depth,
        max_transfer: info.max_io_buf_bytes,
        label: info.ublksrv_flags,
        can_resize: info.flags & abi::F_UPDATE_SIZE != 0,
    }
}
