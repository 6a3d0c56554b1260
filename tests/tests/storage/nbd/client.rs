//! A small NBD client that will send anything. Names and numbers are the specification's.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use zcstore_harness::PATIENCE;

pub const FIXED_NEWSTYLE: u32 = 1;
pub const NO_ZEROES: u32 = 2;

pub const OPT_GO: u32 = 7;
pub const REP_ACK: u32 = 1;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISC: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;

pub const FUA: u16 = 1;
pub const NO_HOLE: u16 = 2;

pub const EPERM: u32 = 1;
pub const EIO: u32 = 5;
pub const ESHUTDOWN: u32 = 108;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;

pub const MAX_PAYLOAD: usize = 32 << 20;

/// A read's data, nothing for any other command, or the error.
pub type Outcome = Result<Vec<u8>, u32>;

pub struct Socket(UnixStream);

/// Closing is not enough to hang up: a program that another test is starting holds a copy for a moment.
impl Drop for Socket {
    fn drop(&mut self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

impl Socket {
    pub fn send(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).unwrap();
    }

    pub fn take(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    fn word(&self) -> u32 {
        u32::from_be_bytes(self.take(4).try_into().unwrap())
    }

    fn long(&self) -> u64 {
        u64::from_be_bytes(self.take(8).try_into().unwrap())
    }

    /// Waits for the export's next move, and says whether that is to hang up.
    pub fn is_closed(&self) -> bool {
        matches!(
            (&self.0).read(&mut [0]).map_err(|it| it.kind()),
            Ok(0) | Err(ErrorKind::ConnectionReset)
        )
    }
}

/// A client that is negotiating.
pub struct Negotiation(pub Socket);

impl Negotiation {
    pub fn new(path: &Path, flags: u32) -> Self {
        let stream = UnixStream::connect(path).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        let socket = Socket(stream);
        assert_eq!(socket.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        socket.send(&flags.to_be_bytes());
        Self(socket)
    }

    pub fn send(&self, option: u32, data: &[u8]) {
        let fields = [option, data.len() as u32].map(u32::to_be_bytes);
        self.0.send(&[b"IHAVEOPT", fields.as_flattened(), data].concat());
    }

    /// The type and data of each reply, up to the final one.
    pub fn replies(&self, option: u32) -> Vec<(u32, Vec<u8>)> {
        let mut replies = Vec::new();
        loop {
            assert_eq!((self.0.long(), self.0.word()), (0x0003_E889_0455_65A9, option));
            let kind = self.0.word();
            replies.push((kind, self.0.take(self.0.word() as usize)));
            if kind == REP_ACK || kind >= 1 << 31 {
                return replies;
            }
        }
    }

    pub fn ask(&self, option: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send(option, data);
        self.replies(option)
    }

    pub fn go(self) -> Client {
        assert_eq!(self.ask(OPT_GO, &[0; 6]).pop().unwrap().0, REP_ACK);
        Client(self.0)
    }
}

#[derive(Clone)]
pub struct Request {
    pub command: u16,
    pub flags: u16,
    pub offset: usize,
    pub length: usize,
    pub data: Vec<u8>,
}

impl Request {
    pub fn new(command: u16, offset: usize, length: usize) -> Self {
        Self { command, flags: 0, offset, length, data: Vec::new() }
    }

    pub fn write(offset: usize, data: &[u8]) -> Self {
        Self { data: data.into(), ..Self::new(WRITE, offset, data.len()) }
    }

    pub fn with(self, flags: u16) -> Self {
        Self { flags, ..self }
    }

    pub fn encode(&self, cookie: usize) -> Vec<u8> {
        let kind = [0x2560, 0x9513, self.flags, self.command].map(u16::to_be_bytes);
        let place = [cookie as u64, self.offset as u64].map(u64::to_be_bytes);
        let length = (self.length as u32).to_be_bytes();
        [kind.as_flattened(), place.as_flattened(), &length, &self.data].concat()
    }
}

/// A client in the transmission phase. A request's cookie is its place in its batch.
pub struct Client(pub Socket);

impl Client {
    pub fn send(&self, batch: &[Request]) {
        batch.iter().enumerate().for_each(|(cookie, it)| self.0.send(&it.encode(cookie)));
    }

    /// Takes one reply to each request, in any order.
    pub fn receive(&self, batch: &[Request]) -> Vec<Outcome> {
        let mut outcomes = vec![None; batch.len()];
        for _ in batch {
            assert_eq!(self.0.word(), 0x6744_6698);
            let (error, cookie) = (self.0.word(), self.0.long() as usize);
            let length = if batch[cookie].command == READ { batch[cookie].length } else { 0 };
            let outcome = if error == 0 { Ok(self.0.take(length)) } else { Err(error) };
            assert!(outcomes[cookie].replace(outcome).is_none(), "two replies to one request");
        }
        outcomes.into_iter().flatten().collect()
    }

    /// Sends them all without waiting for a reply.
    pub fn pipeline(&self, batch: &[Request]) -> Vec<Outcome> {
        std::thread::scope(|scope| {
            scope.spawn(|| self.send(batch));
            self.receive(batch)
        })
    }

    pub fn run(&self, request: Request) -> Outcome {
        self.pipeline(&[request]).remove(0)
    }

    pub fn read(&self, offset: usize, length: usize) -> Outcome {
        self.run(Request::new(READ, offset, length))
    }

    #[track_caller]
    pub fn write(&self, offset: usize, data: &[u8]) {
        self.run(Request::write(offset, data)).unwrap();
    }
}
