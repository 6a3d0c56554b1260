//! An SVG file for each comparison.

use std::path::Path;

use anyhow::{Context, Result};

use crate::report::Row;

pub fn write(rows: &[Row], folder: &Path) -> Result<()> {
    for chart in rows.iter().filter_map(Row::chart) {
        let title = chart.title.to_lowercase();
        let words = title.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        let path = folder.join(words.collect::<Vec<_>>().join("-") + ".svg");
        std::fs::write(&path, chart.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
