//! The few SVG elements that the charts are made of.

use std::fmt::{self, Formatter};

pub const WIDTH: f64 = 760.0;
pub const INK: &str = "#222";
pub const GRID: &str = "#ddd";

/// In pixels, from the left and from the top.
pub type Position = (f64, f64);

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
pub fn colour(index: usize) -> &'static str {
    const COLOURS: [&str; 6] = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"];
    COLOURS[index % COLOURS.len()]
}

pub struct Svg<'a, 'f>(&'a mut Formatter<'f>);

impl<'a, 'f> Svg<'a, 'f> {
    pub fn begin(f: &'a mut Formatter<'f>, height: f64, title: &str) -> Result<Self, fmt::Error> {
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" "#)?;
        writeln!(
            f,
            r#"width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">"#
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        writeln!(f, r#"<text x="20" y="26" font-weight="bold">{}</text>"#, escape(title))?;
        Ok(Self(f))
    }

    /// `anchor` is `start`, `middle` or `end`.
    pub fn text(&mut self, (x, y): Position, anchor: &str, text: &str) -> fmt::Result {
        let text = escape(text);
        writeln!(self.0, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
    }

    pub fn line(&mut self, through: &[Position], colour: &str, width: f64) -> fmt::Result {
        write!(
            self.0,
            r#"<polyline fill="none" stroke="{colour}" stroke-width="{width}" points=""#
        )?;
        through.iter().try_for_each(|(x, y)| write!(self.0, "{x:.1},{y:.1} "))?;
        writeln!(self.0, r#""/>"#)
    }

    pub fn dot(&mut self, (x, y): Position, colour: &str) -> fmt::Result {
        writeln!(self.0, r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#)
    }

    pub fn end(self) -> fmt::Result {
        writeln!(self.0, "</svg>")
    }
}

/// XML has no way to write most control characters, so they go.
fn escape(text: &str) -> String {
    let text = text.replace(char::is_control, " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_become_markup() {
        assert_eq!(super::escape("<a>&lt;\0"), "&lt;a&gt;&amp;lt; ");
    }
}
