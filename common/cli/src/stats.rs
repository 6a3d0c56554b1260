//! The stats block, in the layout that scripts for NVIDIA's suite parse.

use std::fmt::{self, Display};

use zcstore_worker::WorkerStats;

use crate::Release;

/// Opens and closes a block.
pub const RULE: &str = "+================================================+";

/// Separates the parts of a block.
const THIN_RULE: &str = "+------------------------------------------------+";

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
pub struct ServerBlock<'a> {
    /// Each worker's counts.
    pub stats: &'a [WorkerStats],
    /// The CPUs that they were pinned to, if any.
    pub cpus: &'a [usize],
    /// Whose layout to use.
    pub release: Release,
}

impl ServerBlock<'_> {
    fn by_thread(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        header(f)?;
        for (index, stats) in self.stats.iter().enumerate() {
            writeln!(f, "| Thread[{index}]")?;
            hit_rate(f, stats.hits, stats.misses)?;
            if self.release == Release::Own {
                writeln!(f, "| Operation count: {}", stats.operations)?;
            }
            writeln!(f, "{THIN_RULE}")?;
        }
        writeln!(f, "{RULE}")
    }

    fn by_core(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, stats) in self.stats.iter().enumerate() {
            let core = self.cpus.get(index).unwrap_or(&index);
            writeln!(f, "{RULE}\n| Core: {core}\n| Operation count: {}", stats.operations)?;
            hit_rate(f, stats.hits, stats.misses)?;
        }
        Ok(())
    }

    /// Prints it on standard output.
    pub fn say(&self) {
        crate::say(self.to_string().trim_end());
    }
}

impl Display for ServerBlock<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.release == Release::Doca3 { self.by_core(f) } else { self.by_thread(f) }
    }
}
