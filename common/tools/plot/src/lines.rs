//! Lines through labelled points.

use std::fmt;

use crate::axis::Axis;
use crate::svg::{GRID, Svg, WIDTH, colour};

const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 130.0;
const TOP: f64 = 70.0;
const BOTTOM: f64 = 420.0;

/// A chart with a linear horizontal axis and a logarithmic vertical one.
pub struct Lines {
    /// Above the chart.
    pub title: String,
    /// What the horizontal axis shows.
    pub x_label: String,
    /// What the vertical axis shows.
    pub y_label: String,
    /// Each has a colour, and an entry in the legend.
    pub lines: Vec<Line>,
}

/// One series.
pub struct Line {
    /// In the legend.
    pub name: String,
    /// In the order in which they are joined.
    pub points: Vec<Point>,
}

/// One measurement.
pub struct Point {
    /// On the horizontal axis.
    pub x: f64,
    /// On the vertical axis.
    pub y: f64,
    /// Beside its dot.
    pub label: String,
}

impl fmt::Display for Lines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let points = || self.lines.iter().flat_map(|line| &line.points);
        let across = Axis::linear(points().map(|point| point.x), LEFT..RIGHT);
        let up = Axis::logarithmic(points().map(|point| point.y), BOTTOM..TOP);
        let mut svg = Svg::begin(f, BOTTOM + 56.0, &self.title)?;
        for (x, label) in across.ticks() {
            svg.line(&[(x, TOP), (x, BOTTOM)], GRID, 1.0)?;
            svg.text((x, BOTTOM + 20.0), "middle", &label)?;
        }
        for (y, label) in up.ticks() {
            svg.line(&[(LEFT, y), (RIGHT, y)], GRID, 1.0)?;
            svg.text((LEFT - 8.0, y + 4.0), "end", &label)?;
        }
        svg.text(((LEFT + RIGHT) / 2.0, BOTTOM + 44.0), "middle", &self.x_label)?;
        svg.text((20.0, TOP - 18.0), "start", &self.y_label)?;

        for (index, Line { name, points }) in self.lines.iter().enumerate() {
            let dots: Vec<_> =
                points.iter().map(|it| (across.pixel(it.x), up.pixel(it.y))).collect();
            svg.line(&dots, colour(index), 2.0)?;
            for (point, &(x, y)) in points.iter().zip(&dots) {
                svg.dot((x, y), colour(index))?;
                svg.text((x - 5.0, y - 7.0), "end", &point.label)?;
            }
            let legend = TOP + 8.0 + 20.0 * index as f64;
            svg.dot((RIGHT + 24.0, legend), colour(index))?;
            svg.text((RIGHT + 36.0, legend + 4.0), "start", name)?;
        }
        svg.end()
    }
}
