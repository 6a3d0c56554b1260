//! Whether a figure has fallen by more than the old release differs from itself.

use std::fmt;

use serde::Serialize;

use crate::report::Samples;

#[derive(Clone, Copy)]
pub enum Unit {
    KiloIops,
    Microseconds,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::KiloIops => "k IOPS",
            Self::Microseconds => "us",
        }
    }

    /// A figure of which more is better.
    fn speed(self, sample: f64) -> f64 {
        match self {
            Self::KiloIops => sample,
            Self::Microseconds => sample.recip(),
        }
    }
}

#[derive(Serialize)]
pub struct Comparison {
    old: Samples,
    new: Samples,
    /// The median, over the rounds, of new's speed over the mean of the old runs on either side.
    ratio: f64,
    /// The mean, over the rounds, of the difference between those two old runs, over their mean.
    spread: f64,
    pub has_fallen: bool,
}

impl Comparison {
    /// Each of `new` ran between two neighbours in `old`.
    pub fn new(old: Vec<f64>, new: Vec<f64>, unit: Unit) -> Self {
        assert_eq!(old.len(), new.len() + 1);
        let round = |(old, &new): (&[f64], &f64)| {
            let [before, between, after] = [old[0], new, old[1]].map(|it| unit.speed(it));
            let mean = before.midpoint(after);
            (between / mean, (before - after).abs() / mean)
        };
        let (ratios, differences): (_, Vec<_>) = old.windows(2).zip(&new).map(round).unzip();
        let ratio = Samples(ratios).median();
        let spread = differences.iter().sum::<f64>() / differences.len() as f64;
        Self {
            old: Samples(old),
            new: Samples(new),
            ratio,
            spread,
            has_fallen: ratio < 1.0 - spread,
        }
    }
}

#[derive(Serialize)]
pub struct Row {
    pub measure: String,
    pub unit: &'static str,
    pub comparison: Option<Comparison>,
    /// Why there is no comparison.
    pub missing: Option<String>,
}

/// A Markdown table.
pub struct Table<'a>(pub &'a [Row]);

impl fmt::Display for Table<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Measure | Unit | Old | New | New's speed to old's | Old's spread | Verdict |"
        )?;
        writeln!(f, "|---|---|---|---|---|---|---|")?;
        for Row { measure, unit, comparison, missing } in self.0 {
            write!(f, "| {measure} | {unit} |")?;
            match comparison {
                Some(Comparison { old, new, ratio, spread, has_fallen }) => {
                    let verdict = if *has_fallen { "**FELL**" } else { "held" };
                    writeln!(f, " {old} | {new} | {ratio:.3} | {spread:.3} | {verdict} |")?
                }
                None => {
                    let why = missing.as_deref().unwrap_or_default();
                    writeln!(f, " | | | | not measured: {why} |")?
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn beside_noise(new: f64, unit: Unit) -> Comparison {
        Comparison::new(vec![95.0, 105.0, 95.0], vec![new; 2], unit)
    }

    #[test]
    fn only_a_fall_beyond_the_spread_is_marked() {
        let marks = |unit| [89.0, 91.0, 110.0, 112.0].map(|new| beside_noise(new, unit).has_fallen);
        assert_eq!(marks(Unit::KiloIops), [true, false, false, false]);
        assert_eq!(marks(Unit::Microseconds), [false, false, false, true]);
    }

    #[test]
    fn a_machine_that_slows_down_changes_no_ratio() {
        let old = vec![100.0, 80.0, 60.0, 40.0];
        assert_eq!(Comparison::new(old, vec![90.0, 70.0, 50.0], Unit::KiloIops).ratio, 1.0);
    }

    #[test]
    fn a_row_gives_the_ratio_beside_the_spread() {
        let comparison = Some(beside_noise(80.0, Unit::KiloIops));
        let row = Row { measure: "read".into(), unit: "k IOPS", comparison, missing: None };
        assert!(Table(&[row]).to_string().ends_with("| 0.800 | 0.100 | **FELL** |\n"));
    }
}
