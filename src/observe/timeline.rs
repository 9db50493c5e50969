//! One step, predicted or measured, drawn for a terminal or as SVG.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Write};
use std::ops::Range;
use sternwheel_runtime::schedule::{Action, Pass};

const TERMINAL_COLUMNS: usize = 100;
/// In pixels. A bar's ends are rounded to half of one, which also bounds a picture's size.
const PLOT_WIDTH: usize = 960;
const ROW_HEIGHT: usize = 28;

/// Each kind's letter and meaning, and its shades as colours of a 256-colour terminal.
const KINDS: [(char, &str, [u8; 2]); 6] = [
    ('F', "forward", [117, 75]),
    ('B', "backward", [114, 71]),
    ('I', "input gradient", [222, 214]),
    ('W', "weight gradient", [183, 140]),
    ('R', "reduction", [217, 217]),
    ('U', "update", [188, 188]),
];

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    Action(Action),
    Reduce,
    Update,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bar {
    pub kind: Kind,
    /// Its start and end, in seconds.
    pub span: [f64; 2],
}

/// What a row shows in some columns: a kind by its number, a shade, and a microbatch.
type Cell = (usize, usize, Option<usize>);
type Runs = Vec<(Range<usize>, Cell)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    pub title: String,
    seconds: f64,
    /// Each with its name, and its runs of columns on a terminal and in a picture.
    rows: Vec<(String, [Runs; 2])>,
}

pub fn duration(seconds: f64) -> String {
    let (value, unit) = match seconds {
        1.0.. => (seconds, "s"),
        1e-3.. => (seconds * 1e3, "ms"),
        _ => (seconds * 1e6, "µs"),
    };
    format!("{value:.*} {unit}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

pub fn amount(bytes: f64) -> String {
    let power = (1..=3).rfind(|&power| bytes >= 1024f64.powi(power)).unwrap_or(1);
    format!("{:.2} {}", bytes / 1024f64.powi(power), ["KiB", "MiB", "GiB"][power as usize - 1])
}

/// A terminal's colour, as SVG names it.
fn hex(colour: u8) -> String {
    let level =
        |place: u8| [0x00, 0x5f, 0x87, 0xaf, 0xd7, 0xff][usize::from((colour - 16) / place % 6)];
    format!("#{:02x}{:02x}{:02x}", level(36), level(6), level(1))
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl Timeline {
    /// Each row's bars are in order. Its sections take the two shades in turn.
    pub fn new(title: String, rows: impl Iterator<Item = (String, Vec<Bar>)>) -> Self {
        let rows = Vec::from_iter(rows);
        let spans = || rows.iter().flat_map(|(_, bars)| bars).map(|bar| bar.span);
        let start = spans().map(|span| span[0]).fold(f64::INFINITY, f64::min);
        let seconds = spans().map(|span| span[1] - start).fold(0.0, f64::max);
        let runs = |bars: &[Bar], width: usize| {
            let (mut sections, mut runs) = (Vec::new(), Runs::new());
            for bar in bars {
                let cell = match bar.kind {
                    Kind::Action(Action { section, pass, microbatch }) => {
                        sections
                            .extend((pass == Pass::Forward && microbatch == 0).then_some(section));
                        let shade =
                            sections.iter().position(|&own| own == section).unwrap_or(0) % 2;
                        (pass as usize, shade, Some(microbatch))
                    }
                    Kind::Reduce => (4, 0, None),
                    Kind::Update => (5, 0, None),
                };
                let [from, to] =
                    bar.span.map(|time| ((time - start) / seconds * width as f64).round() as usize);
                let taken = runs.last().map_or(0, |(columns, _)| columns.end);
                match runs.last_mut() {
                    _ if to <= from.max(taken) => {}
                    Some((columns, last)) if *last == cell && from <= taken => columns.end = to,
                    _ => runs.push((from.max(taken)..to, cell)),
                }
            }
            runs
        };
        let drawn = |(name, bars): &(String, Vec<Bar>)| {
            (name.clone(), [TERMINAL_COLUMNS, 2 * PLOT_WIDTH].map(|width| runs(bars, width)))
        };
        Self { title, seconds, rows: rows.iter().map(drawn).collect() }
    }

    /// The kinds that are drawn, and whether the second shade is.
    fn legend(&self) -> (impl Iterator<Item = (char, &str, [u8; 2])>, bool) {
        let cells =
            || self.rows.iter().flat_map(|(_, runs)| runs.iter().flatten()).map(|(_, cell)| cell);
        let drawn = (0..KINDS.len()).filter(move |&kind| cells().any(|cell| cell.0 == kind));
        (drawn.map(|kind| KINDS[kind]), cells().any(|cell| cell.1 == 1))
    }

    fn name_width(&self) -> usize {
        self.rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0)
    }

    pub fn svg(&self) -> String {
        fmt::from_fn(|f| self.write_svg(f)).to_string()
    }

    fn write_svg(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (left, top) = (24 + 7 * self.name_width(), 40);
        let bottom = top + ROW_HEIGHT * self.rows.len();
        let (width, height) = (left + PLOT_WIDTH + 16, bottom + 56);
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        )?;
        writeln!(f, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
        writeln!(
            f,
            r#"<text x="12" y="24" font-size="14" font-weight="bold">{}</text>"#,
            escaped(&self.title)
        )?;
        for (row, (name, [_, runs])) in self.rows.iter().enumerate() {
            let (y, tall) = (top + ROW_HEIGHT * row, ROW_HEIGHT - 4);
            writeln!(f, r#"<text x="12" y="{}">{}</text>"#, y + 16, escaped(name))?;
            writeln!(
                f,
                r##"<rect x="{left}" y="{y}" width="{PLOT_WIDTH}" height="{tall}" fill="#f6f6f6"/>"##
            )?;
            for (columns, (kind, shade, microbatch)) in runs {
                let (x, wide) =
                    (left as f64 + columns.start as f64 / 2.0, columns.len() as f64 / 2.0);
                // A gap parts neighbours of one colour, where they are wide enough to spare it.
                let (filled, fill) =
                    (if wide > 3.0 { wide - 1.0 } else { wide }, hex(KINDS[*kind].2[*shade]));
                writeln!(
                    f,
                    r#"<rect x="{x}" y="{y}" width="{filled}" height="{tall}" fill="{fill}"/>"#
                )?;
                let label = microbatch.map_or(KINDS[*kind].0.to_string(), |own| own.to_string());
                if wide >= 3.0 + 6.0 * label.len() as f64 {
                    let middle = x + filled / 2.0;
                    writeln!(
                        f,
                        r#"<text x="{middle}" y="{}" font-size="10" text-anchor="middle">{label}</text>"#,
                        y + 16
                    )?;
                }
            }
        }
        for (quarter, anchor) in
            ["start", "middle", "middle", "middle", "end"].into_iter().enumerate()
        {
            let (x, time) = (left + PLOT_WIDTH * quarter / 4, self.seconds * quarter as f64 / 4.0);
            let label = if quarter == 0 { "0".into() } else { duration(time) };
            writeln!(f, r#"<path d="M{x} {}v5" stroke="gray"/>"#, bottom - 3)?;
            writeln!(
                f,
                r#"<text x="{x}" y="{}" text-anchor="{anchor}" fill="dimgray">{label}</text>"#,
                bottom + 15
            )?;
        }
        let ((kinds, has_shades), mut x, y) = (self.legend(), left, bottom + 32);
        for (_, meaning, shades) in kinds {
            writeln!(
                f,
                r#"<rect x="{x}" y="{y}" width="12" height="12" fill="{}"/>"#,
                hex(shades[0])
            )?;
            writeln!(f, r#"<text x="{}" y="{}">{meaning}</text>"#, x + 17, y + 10)?;
            x += 36 + 7 * meaning.len();
        }
        let note = if has_shades {
            "Numbers are microbatches; darker is a stage's other section."
        } else {
            "Numbers are microbatches."
        };
        writeln!(
            f,
            r#"<text x="{}" y="{}" text-anchor="end" fill="dimgray">{note}</text>"#,
            left + PLOT_WIDTH,
            y + 10
        )?;
        f.write_str("</svg>\n")
    }
}

/// A line for each row, and a legend. `{:#}` colours them.
impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_coloured, indent) = (f.alternate(), self.name_width());
        let paint = |text: &str, colour: u8| match is_coloured {
            true => format!("\x1b[38;5;16;48;5;{colour}m{text}\x1b[0m"),
            false => text.into(),
        };
        for (name, [runs, _]) in &self.rows {
            write!(f, "{name:indent$} |")?;
            let mut column = 0;
            for (columns, (kind, shade, microbatch)) in runs {
                let (letter, _, shades) = KINDS[*kind];
                let letter = if *shade == 1 { letter.to_ascii_lowercase() } else { letter };
                let full = microbatch.map(|own| format!("{letter}{own}"));
                let mut label =
                    full.filter(|full| full.len() <= columns.len()).unwrap_or(letter.into());
                label.extend(std::iter::repeat_n(
                    if is_coloured { ' ' } else { '-' },
                    columns.len() - label.len(),
                ));
                write!(
                    f,
                    "{:gap$}{}",
                    "",
                    paint(&label, shades[*shade]),
                    gap = columns.start - column
                )?;
                column = columns.end;
            }
            writeln!(f, "{:gap$}|", "", gap = TERMINAL_COLUMNS - column)?;
        }
        let (kinds, has_shades) = self.legend();
        write!(f, "{:indent$} ", "")?;
        for (letter, meaning, shades) in kinds {
            write!(f, " {} {meaning} ", paint(&letter.to_string(), shades[0]))?;
        }
        f.write_str(if has_shades { " (lower case: a stage's other section)" } else { "" })?;
        f.write_char('\n')
    }
}
