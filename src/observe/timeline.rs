//! One step, predicted or measured, as rows of bars, and how a terminal shows them.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Write};
use std::ops::Range;
use sternwheel_runtime::schedule::{Action, Pass};

const TERMINAL_COLUMNS: usize = 100;
/// In pixels. A bar's ends are rounded to half of one, which also bounds a picture's size.
pub(super) const PLOT_WIDTH: usize = 960;

/// Each kind's letter and meaning, and its shades as colours of a 256-colour terminal.
pub(super) const KINDS: [(char, &str, [u8; 2]); 6] = [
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
    pub(super) seconds: f64,
    /// Each with its name, and its runs of columns on a terminal and in a picture.
    pub(super) rows: Vec<(String, [Runs; 2])>,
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
                            sections.iter().position(|&seen| seen == section).unwrap_or(0) % 2;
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
    pub(super) fn legend(&self) -> (impl Iterator<Item = (char, &str, [u8; 2])>, bool) {
        let cells =
            || self.rows.iter().flat_map(|(_, runs)| runs.iter().flatten()).map(|(_, cell)| cell);
        let drawn = (0..KINDS.len()).filter(move |&kind| cells().any(|cell| cell.0 == kind));
        (drawn.map(|kind| KINDS[kind]), cells().any(|cell| cell.1 == 1))
    }

    pub(super) fn name_width(&self) -> usize {
        self.rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0)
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
                let full = microbatch.map(|number| format!("{letter}{number}"));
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
