//! Medians, spreads and ratios.

use std::fmt;

use serde::Serialize;
use zcstore_plot::{Bar, Bars};

#[derive(Default, Serialize)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    fn sorted(&self) -> Vec<f64> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    pub fn median(&self) -> f64 {
        let sorted = self.sorted();
        (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
    }

    fn bar(&self, name: &str) -> Bar {
        let sorted = self.sorted();
        let spread = [sorted[0], sorted[sorted.len() - 1]];
        Bar { label: format!("{name}: {self}"), median: self.median(), spread }
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let digits = if self.median() >= 100.0 { 0 } else { 2 };
        write!(f, "{:.digits$}", self.median())?;
        match self.sorted()[..] {
            [least, .., most] => write!(f, " ({least:.digits$} to {most:.digits$})"),
            _ => Ok(()),
        }
    }
}

#[derive(Serialize)]
pub struct Row {
    measure: String,
    unit: &'static str,
    zcstore: Samples,
    peer: Option<Peer>,
    /// Which peer could not run, and why.
    missing: Option<String>,
    #[serde(skip)]
    cell: Option<Cell>,
}

/// The place of a row of which only the ratio is printed.
pub struct Cell {
    pub grid: &'static str,
    pub line: String,
    pub column: String,
}

#[derive(Serialize)]
struct Peer {
    name: String,
    samples: Samples,
    /// zcstore's median over the peer's.
    ratio: f64,
}

impl Row {
    pub fn new(
        measure: &str,
        unit: &'static str,
        zcstore: Samples,
        peer: Option<(&str, Samples)>,
    ) -> Self {
        let peer = peer.map(|(name, samples)| Peer {
            name: name.into(),
            ratio: zcstore.median() / samples.median(),
            samples,
        });
        Self { measure: measure.into(), unit, zcstore, peer, missing: None, cell: None }
    }

    pub fn in_grid(self, cell: Cell) -> Self {
        Self { cell: Some(cell), ..self }
    }

    /// Both sides, if both ran and the row is in no grid.
    pub fn chart(&self) -> Option<Bars> {
        let Peer { name, samples, ratio } = self.peer.as_ref().filter(|_| self.cell.is_none())?;
        Some(Bars {
            title: format!("{}, against {name}", self.measure),
            unit: format!("{}: median and range; the ratio is {ratio:.2}", self.unit),
            bars: vec![self.zcstore.bar("zcstore"), samples.bar(name)],
        })
    }

    pub fn missing(
        measure: &str,
        unit: &'static str,
        zcstore: Samples,
        peer: &str,
        why: impl fmt::Display,
    ) -> Self {
        Self {
            missing: Some(format!("{peer} is missing: {why}")),
            ..Self::new(measure, unit, zcstore, None)
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { measure, unit, zcstore, peer, missing, .. } = self;
        write!(f, "| {measure} | {unit} | {zcstore} |")?;
        let Some(Peer { name, samples, ratio }) = peer else {
            return writeln!(f, " {} | | |", missing.as_deref().unwrap_or_default());
        };
        write!(f, " {name} | {samples} | {ratio:.2}")?;
        let rounds = zcstore.0.iter().zip(&samples.0).map(|(ours, theirs)| ours / theirs);
        if let [least, .., most] = Samples(rounds.collect()).sorted()[..] {
            write!(f, " ({least:.2} to {most:.2})")?;
        }
        writeln!(f, " |")
    }
}

/// A Markdown table, and after it each grid.
pub struct Table<'a>(pub &'a [Row]);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Measure | Unit | zcstore | Peer | Peer's figure | Ratio |\n|---|---|---|---|---|---|"
        )?;
        self.0.iter().filter(|row| row.cell.is_none()).try_for_each(|row| row.fmt(f))?;
        let ratios = self.0.iter().filter_map(|row| row.cell.as_ref().zip(row.peer.as_ref()));
        let ratios = Vec::from_iter(ratios.map(|(cell, peer)| (cell, peer.ratio)));
        ratios.chunk_by(|one, next| one.0.grid == next.0.grid).try_for_each(|part| grid(f, part))
    }
}

fn grid(f: &mut fmt::Formatter<'_>, ratios: &[(&Cell, f64)]) -> fmt::Result {
    let mut columns = Vec::from_iter(ratios.iter().map(|(cell, _)| &*cell.column));
    // They differ only in their numbers.
    columns.sort_by_key(|&column| (column.len(), column));
    columns.dedup();
    let (name, rule) = (ratios[0].0.grid, "---|".repeat(columns.len()));
    writeln!(f, "\n| {name} | {} |\n|---|{rule}", columns.join(" | "))?;
    for line in ratios.chunk_by(|one, next| one.0.line == next.0.line) {
        write!(f, "| {} |", line[0].0.line)?;
        for &column in &columns {
            match line.iter().find(|(cell, _)| cell.column == column) {
                Some((_, ratio)) => write!(f, " {ratio:.2} |")?,
                None => write!(f, " |")?,
            }
        }
        writeln!(f)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_gives_medians_spreads_and_the_range_of_its_rounds_ratios() {
        let peer = ("bare", Samples(vec![3.0, 2.0, 4.0]));
        let row = Row::new("read", "us", Samples(vec![9.0, 1.0, 6.0]), Some(peer));
        assert_eq!(
            row.to_string(),
            "| read | us | 6.00 (1.00 to 9.00) | bare | 3.00 (2.00 to 4.00) | 2.00 (0.50 to 3.00) |\n"
        );
    }

    #[test]
    fn a_grid_gives_only_ratios() {
        let rows =
            [("a", "1", 3.0), ("a", "4", 1.0), ("b", "4", 4.0)].map(|(line, column, ours)| {
                let peer = Some(("bare", Samples(vec![2.0])));
                Row::new(&format!("{line}{column}"), "IOPS", Samples(vec![ours]), peer)
                    .in_grid(Cell { grid: "Ratio", line: line.into(), column: column.into() })
            });
        let end = "---|\n\n| Ratio | 1 | 4 |\n|---|---|---|\n| a | 1.50 | 0.50 |\n| b | | 2.00 |\n";
        assert!(Table(&rows).to_string().ends_with(end), "{}", Table(&rows));
    }
}
