//! Blocking calls: counts its own runs in the volume's first 8 bytes.
//!
//! Start `target_rdma --memory 64M` and `comch_to_rdma`, and then:
//!
//! `cargo run -p zcstore-client --example hello [CHANNEL]`

use zcstore_client::{Options, Volume};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut options = Options::default();
    options.channel = std::env::args().nth(1).unwrap_or(options.channel);
    let mut volume = Volume::open(&options)?;

    let mut start = [0; 4096];
    volume.read_at(&mut start, 0)?;
    if start[8..].iter().any(|&byte| byte != 0) {
        return Err("the volume holds data, which this example would overwrite".into());
    }
    let count = u64::from_le_bytes(start[..8].try_into()?).wrapping_add(1);
    volume.write_at(&count.to_le_bytes(), 0)?;
    volume.flush()?;

    println!("run {count} on a volume of {} bytes", volume.geometry().capacity);
    Ok(volume.close()?)
}
