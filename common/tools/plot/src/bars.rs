//! Medians side by side, each with its range.

use std::fmt;

use crate::axis::Axis;
use crate::svg::{GRID, INK, Svg, WIDTH, colour};

const LEFT: f64 = 20.0;
const TOP: f64 = 44.0;
const ROW_HEIGHT: f64 = 56.0;

/// A chart of horizontal bars that start at zero.
pub struct Bars {
    /// Above the chart.
    pub title: String,
    /// Below the axis.
    pub unit: String,
    /// From the top down.
    pub bars: Vec<Bar>,
}

/// One side of a comparison.
pub struct Bar {
    /// Above the bar.
    pub label: String,
    /// Where the bar ends.
    pub median: f64,
    /// Where its whisker starts and ends.
    pub spread: [f64; 2],
}

impl fmt::Display for Bars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bottom = TOP + ROW_HEIGHT * self.bars.len() as f64;
        let axis = Axis::linear(self.bars.iter().map(|bar| bar.spread[1]), LEFT..WIDTH - 40.0);
        let mut svg = Svg::begin(f, bottom + 52.0, &self.title)?;
        for (x, label) in axis.ticks() {
            svg.line(&[(x, TOP), (x, bottom)], GRID, 1.0)?;
            svg.text((x, bottom + 18.0), "middle", &label)?;
        }
        svg.text((WIDTH / 2.0, bottom + 40.0), "middle", &self.unit)?;
        for (index, bar) in self.bars.iter().enumerate() {
            let y = TOP + ROW_HEIGHT * index as f64 + 34.0;
            svg.text((LEFT + 4.0, y - 18.0), "start", &bar.label)?;
            svg.line(&[(LEFT, y), (axis.pixel(bar.median), y)], colour(index), 22.0)?;
            let ends = bar.spread.map(|value| axis.pixel(value));
            svg.line(&ends.map(|x| (x, y)), INK, 1.5)?;
            for x in ends {
                svg.line(&[(x, y - 6.0), (x, y + 6.0)], INK, 1.5)?;
            }
        }
        svg.end()
    }
}
