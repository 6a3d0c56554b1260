//! The stats block, in the layout that scripts for NVIDIA's suite parse.

use std::fmt::{self, Display};

use zcstore_worker::WorkerStats;

/// Opens and closes a block.
pub const RULE: &str = "+================================================+";

/// Separates the parts of a block.
pub const THIN_RULE: &str = "+------------------------------------------------+";

/// The three lines that open a block.
pub fn header(f: &mut fmt::Formatter<'_>) -> fmt::Result {
    writeln!(f, "{RULE}\n| Stats\n{RULE}")
}

/// The share of polls that found work.
pub fn hit_rate(f: &mut fmt::Formatter<'_>, hits: u64, misses: u64) -> fmt::Result {
    let percent = 100.0 * hits as f64 / (hits + misses).max(1) as f64;
    writeln!(f, "| PE hit rate: {percent:.3}% ({hits}:{misses})")
}

/// What a server prints when it exits.
#[derive(Debug)]
pub struct Workers<'a>(pub &'a [WorkerStats]);

impl Display for Workers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        header(f)?;
        for (index, stats) in self.0.iter().enumerate() {
            writeln!(f, "| Thread[{index}]")?;
            hit_rate(f, stats.hits, stats.misses)?;
            writeln!(f, "| Operation count: {}\n{THIN_RULE}", stats.operations)?;
        }
        f.write_str(RULE)
    }
}
