//! The numbers and layouts of `linux/ublk_cmd.h` that zcstore uses.

use rustix::ioctl::opcode::{read, read_write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const fn control(number: u8) -> u32 {
    read_write::<ControlCommand>(b'u', number) as _
}

const fn query(number: u8) -> u32 {
    read::<ControlCommand>(b'u', number) as _
}

pub const GET_DEV_INFO: u32 = query(0x02);
pub const ADD_DEV: u32 = control(0x04);
pub const DEL_DEV: u32 = control(0x05);
pub const START_DEV: u32 = control(0x06);
pub const STOP_DEV: u32 = control(0x07);
pub const SET_PARAMS: u32 = control(0x08);
pub const GET_PARAMS: u32 = query(0x09);
pub const START_USER_RECOVERY: u32 = control(0x10);
pub const END_USER_RECOVERY: u32 = control(0x11);
pub const GET_FEATURES: u32 = query(0x13);
pub const DEL_DEV_ASYNC: u32 = query(0x14);
pub const UPDATE_SIZE: u32 = control(0x15);
pub const FETCH_REQ: u32 = read_write::<IoCommand>(b'u', 0x20) as _;
pub const COMMIT_AND_FETCH_REQ: u32 = read_write::<IoCommand>(b'u', 0x21) as _;

pub const F_USER_RECOVERY: u64 = 1 << 3;
pub const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const F_UPDATE_SIZE: u64 = 1 << 10;

pub const S_DEV_DEAD: u16 = 0;
pub const S_DEV_LIVE: u16 = 1;

pub const PARAM_TYPE_BASIC: u32 = 1 << 0;
pub const PARAM_TYPE_DISCARD: u32 = 1 << 1;
pub const ATTR_READ_ONLY: u32 = 1 << 0;
pub const ATTR_VOLATILE_CACHE: u32 = 1 << 2;
pub const ATTR_FUA: u32 = 1 << 3;

pub const OP_READ: u8 = 0;
pub const OP_WRITE: u8 = 1;
pub const OP_FLUSH: u8 = 2;
pub const OP_DISCARD: u8 = 3;
pub const OP_WRITE_ZEROES: u8 = 5;
pub const IO_F_FUA: u32 = 1 << 13;
pub const IO_F_NOUNMAP: u32 = 1 << 15;

pub const MAX_QUEUE_DEPTH: usize = 4096;
pub const SECTOR_SHIFT: u32 = 9;

/// `ublksrv_ctrl_cmd`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct ControlCommand {
    pub dev_id: u32,
    pub queue_id: u16,
    pub len: u16,
    pub addr: u64,
    pub data: u64,
    pub reserved: u64,
}

/// `ublksrv_ctrl_dev_info`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct DeviceInfo {
    pub nr_hw_queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_buf_bytes: u32,
    pub dev_id: u32,
    pub ublksrv_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    pub ublksrv_flags: u64,
    pub owner: [u32; 2],
    pub reserved: [u64; 2],
}

/// `ublk_params`, up to the end of its `ublk_param_basic` and `ublk_param_discard`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Parameters {
    pub len: u32,
    pub types: u32,
    pub attrs: u32,
    pub logical_bs_shift: u8,
    pub physical_bs_shift: u8,
    pub io_opt_shift: u8,
    pub io_min_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub dev_sectors: u64,
    pub virt_boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    /// It ends with the first word of the next part, which is ignored without that part's type.
    pub reserved: [u16; 3],
}

/// `ublksrv_io_desc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IoDescriptor {
    pub op_flags: u32,
    pub nr_sectors: u32,
    pub start_sector: u64,
    pub addr: u64,
}

/// `ublksrv_io_cmd`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct IoCommand {
    pub q_id: u16,
    pub tag: u16,
    pub result: i32,
    pub addr: u64,
}

const _: () = assert!(
    size_of::<ControlCommand>() == 32
        && size_of::<DeviceInfo>() == 64
        && size_of::<Parameters>() == 64
);
