//! Where values fall on a chart, and which round ones are marked.

use std::ops::Range;

pub struct Axis {
    /// At least two, ascending. The first and the last are the axis's ends.
    ticks: Vec<f64>,
    scale: fn(f64) -> f64,
    pixels: Range<f64>,
}

impl Axis {
    /// From zero, in a few steps of 1, 2 or 5 times a power of ten.
    pub fn linear(values: impl Iterator<Item = f64>, pixels: Range<f64>) -> Self {
        let (_, most) = extremes(values);
        let step = round_numbers().find(|step| step * 6.0 >= most).unwrap_or(most);
        let ticks = (0..=(most / step).ceil() as u32).map(|it| f64::from(it) * step).collect();
        Self { ticks, scale: |value| value, pixels }
    }

    /// For values that differ by orders of magnitude.
    pub fn logarithmic(values: impl Iterator<Item = f64>, pixels: Range<f64>) -> Self {
        let (least, most) = extremes(values);
        let first = round_numbers().take_while(|&it| it < least).count().saturating_sub(1);
        let last = round_numbers().take_while(|&it| it <= most).count().max(first + 1);
        let ticks = round_numbers().take(last + 1).skip(first).collect();
        Self { ticks, scale: f64::ln, pixels }
    }

    /// A value beyond an end is put at that end.
    pub fn pixel(&self, value: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let [low, value, high] = [low, value.max(low).min(high), high].map(self.scale);
        self.pixels.start + (self.pixels.end - self.pixels.start) * (value - low) / (high - low)
    }

    /// Each mark's pixel and label.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks.iter().map(|&tick| (self.pixel(tick), ((tick * 1e6).round() / 1e6).to_string()))
    }
}

fn round_numbers() -> impl Iterator<Item = f64> {
    (-6..=18).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)))
}

/// Of the values that an axis can show, or 1 if there are none.
fn extremes(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let shown = values.filter(|value| (1e-6..1e18).contains(value)).map(|value| (value, value));
    shown.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: &Axis) -> Vec<String> {
        axis.ticks().map(|(_, label)| label).collect()
    }

    #[test]
    fn round_ticks_enclose_the_values() {
        let linear = Axis::linear([0.1, 0.7].into_iter(), 0.0..80.0);
        assert_eq!(labels(&linear), ["0", "0.2", "0.4", "0.6", "0.8"]);
        assert_eq!(linear.pixel(0.4), 40.0);
        let logarithmic = Axis::logarithmic([7.0, 60.0].into_iter(), 0.0..1.0);
        assert_eq!(labels(&logarithmic), ["5", "10", "20", "50", "100"]);
    }

    #[test]
    fn values_that_cannot_be_shown_stay_on_the_chart() {
        for axis in [Axis::linear, Axis::logarithmic] {
            let values = [0.0, f64::NAN, f64::INFINITY];
            let axis = axis(values.into_iter(), 0.0..9.0);
            assert!(values.iter().all(|&value| (0.0..=9.0).contains(&axis.pixel(value))));
        }
    }
}
