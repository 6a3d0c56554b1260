//! Blocking calls: counts its own runs in the volume's first 8 bytes, which it overwrites.
//!
//! `cargo run -p zcstore-client --example hello [CHANNEL]`

use zcstore_client::{Error, Options, Volume};

fn main() -> Result<(), Error> {
    let mut options = Options::default();
    options.channel = std::env::args().nth(1).unwrap_or(options.channel);
    let mut volume = Volume::open(&options)?;

    let mut count = [0; 8];
    volume.read_at(&mut count, 0)?;
    let count = u64::from_le_bytes(count).wrapping_add(1);
    volume.write_at(&count.to_le_bytes(), 0)?;
    volume.flush()?;

    println!("run {count} on a volume of {} bytes", volume.geometry().capacity);
    volume.close()
}
