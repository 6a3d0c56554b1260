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
        Self { measure: measure.into(), unit, zcstore, peer, missing: None }
    }

    /// Both sides, if both ran.
    pub fn chart(&self) -> Option<Bars> {
        let Peer { name, samples, ratio } = self.peer.as_ref()?;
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

/// A Markdown table.
pub struct Table<'a>(pub &'a [Row]);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Measure | Unit | zcstore | Peer | Peer's figure | Ratio |\n|---|---|---|---|---|---|"
        )?;
        for Row { measure, unit, zcstore, peer, missing } in self.0 {
            write!(f, "| {measure} | {unit} | {zcstore} |")?;
            match peer {
                Some(Peer { name, samples, ratio }) => {
                    writeln!(f, " {name} | {samples} | {ratio:.2} |")?
                }
                None => writeln!(f, " {} | | |", missing.as_deref().unwrap_or_default())?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_gives_medians_spreads_and_their_ratio() {
        let peer = ("bare", Samples(vec![4.0, 1.0, 2.0, 9.0]));
        let row = Row::new("read", "us", Samples(vec![9.0, 1.0, 6.0]), Some(peer));
        let line = "| read | us | 6.00 (1.00 to 9.00) | bare | 3.00 (1.00 to 9.00) | 2.00 |\n";
        assert!(Table(&[row]).to_string().ends_with(line));
    }
}
