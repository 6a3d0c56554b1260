//! Zero copy, from an event loop: counts the bytes of the volume that are not zero.
//!
//! Start `target_rdma --memory 64M` and `comch_to_rdma`, and then:
//!
//! `cargo run -p zcstore-client --example scan [CHANNEL]`

use rustix::event::{PollFd, PollFlags, poll};
use zcstore_client::{Access, Connection, Options, Request};

const DEPTH: usize = 32;
const BUFFER_BYTES: usize = 64 << 10;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::default();
    options.channel = std::env::args().nth(1).unwrap_or(options.channel);
    options.access = Access::ReadOnly;
    let connection = Connection::open(&options)?;
    let capacity = connection.geometry().capacity;
    let mut idle = connection.lend(DEPTH, BUFFER_BYTES)?;
    let mut queue = connection.open_queue(DEPTH)?;
    let descriptor = queue.descriptor()?.try_clone_to_owned()?;

    let (mut offset, mut in_use, mut completions) = (0, 0, Vec::new());
    while offset < capacity || queue.in_flight() > 0 {
        while offset < capacity
            && let Some(buffer) = idle.pop()
        {
            let length = (capacity - offset).min(BUFFER_BYTES as u64);
            queue
                .submit(Request::read(offset, buffer).length(length as usize).user_data(length))?;
            offset += length;
        }

        queue.arm();
        // A server would wait for its sockets here too.
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None)?;

        queue.poll(&mut completions);
        for completion in completions.drain(..) {
            completion.result?;
            let buffer = completion.buffer.ok_or("a read that succeeded has its buffer")?;
            in_use +=
                buffer[..completion.user_data as usize].iter().filter(|&&byte| byte != 0).count();
            idle.push(buffer);
        }
    }
    println!("{in_use} of {capacity} bytes are not zero");
    Ok(())
}
