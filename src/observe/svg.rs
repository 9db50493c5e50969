//! Draws a timeline as an SVG picture.

use super::timeline::{KINDS, PLOT_WIDTH, Timeline, duration};
use std::fmt::Display;

const ROW_HEIGHT: usize = 28;

/// A terminal's colour, as SVG names it.
fn hex(colour: u8) -> String {
    let level =
        |place: u8| [0x00, 0x5f, 0x87, 0xaf, 0xd7, 0xff][usize::from((colour - 16) / place % 6)];
    format!("#{:02x}{:02x}{:02x}", level(36), level(6), level(1))
}

fn text(x: impl Display, y: usize, style: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x}" y="{y}"{style}>{words}</text>"#)
}

fn rect(x: impl Display, y: usize, width: impl Display, height: usize, fill: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{fill}"/>"#)
}

impl Timeline {
    pub fn svg(&self) -> String {
        let (left, top) = (24 + 7 * self.name_width(), 40);
        let bottom = top + ROW_HEIGHT * self.rows.len();
        let (width, height) = (left + PLOT_WIDTH + 16, bottom + 56);
        let mut lines = vec![
            format!(
                r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
            ),
            format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
            text(12, 24, r#" font-size="14" font-weight="bold""#, &self.title),
        ];
        for (row, (name, [_, runs])) in self.rows.iter().enumerate() {
            let (y, tall) = (top + ROW_HEIGHT * row, ROW_HEIGHT - 4);
            lines.push(text(12, y + 16, "", name));
            lines.push(rect(left, y, PLOT_WIDTH, tall, "#f6f6f6"));
            for (columns, (kind, shade, microbatch)) in runs {
                let x = left as f64 + columns.start as f64 / 2.0;
                let wide = columns.len() as f64 / 2.0;
                // A gap parts neighbours of one colour, where they are wide enough to spare it.
                let filled = if wide > 3.0 { wide - 1.0 } else { wide };
                let (letter, _, shades) = KINDS[*kind];
                lines.push(rect(x, y, filled, tall, &hex(shades[*shade])));
                let label = microbatch.map_or(letter.to_string(), |number| number.to_string());
                if wide >= 3.0 + 6.0 * label.len() as f64 {
                    let style = r#" font-size="10" text-anchor="middle""#;
                    lines.push(text(x + filled / 2.0, y + 16, style, &label));
                }
            }
        }
        let caption = |anchor| format!(r#" text-anchor="{anchor}" fill="dimgray""#);
        for (quarter, anchor) in ["start", "middle", "middle", "middle", "end"].iter().enumerate() {
            let (x, time) = (left + PLOT_WIDTH * quarter / 4, self.seconds * quarter as f64 / 4.0);
            let label = if quarter == 0 { "0".into() } else { duration(time) };
            lines.push(format!(r#"<path d="M{x} {}v5" stroke="gray"/>"#, bottom - 3));
            lines.push(text(x, bottom + 15, &caption(*anchor), &label));
        }
        let ((kinds, has_shades), mut x, y) = (self.legend(), left, bottom + 32);
        for (_, meaning, shades) in kinds {
            lines.push(rect(x, y, 12, 12, &hex(shades[0])));
            lines.push(text(x + 17, y + 10, "", meaning));
            x += 36 + 7 * meaning.len();
        }
        let shades = if has_shades { "; darker is a stage's other section" } else { "" };
        let note = format!("Numbers are microbatches{shades}.");
        lines.push(text(left + PLOT_WIDTH, y + 10, &caption("end"), &note));
        lines.join("\n") + "\n</svg>\n"
    }
}
