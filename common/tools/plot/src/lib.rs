//! The two kinds of chart that the benchmarks draw. Each displays as an SVG document.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![forbid(unsafe_code)]

mod axis;
mod bars;
mod lines;
mod svg;

pub use bars::{Bar, Bars};
pub use lines::{Line, Lines, Point};
