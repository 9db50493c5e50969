//! Schedules as data: for each stage, the list of its actions.
//!
//! Tables print in PyTorch's notation, where `1F0` is section 1's forward pass of microbatch 0.
//!
//! It may import only the plain types.
//!
//! ```
//! use sternwheel_runtime::schedule::Schedule;
//!
//! let rows = "0F0,0F1,0B0,0F2,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n";
//! assert_eq!(Schedule::OneFOneB.table(2, 3).to_string(), rows);
//! ```

mod check;
mod csv;
mod named;
mod simulate;

pub use crate::action::{Action, Pass};
pub use crate::error::TableError;
use crate::layout::even_piece;
pub use check::Checked;
pub use named::evaluation;
use serde::{Deserialize, Serialize};
pub use simulate::{Costs, Play, SectionCosts, StageCosts, Tie, simulate, simulate_each};
use std::fmt;
use std::sync::Arc;

/// A family of tables, with one for every number of microbatches.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "`named` describes them")]
pub enum Schedule {
    GPipe,
    OneFOneB,
    /// With this many sections on each stage.
    Interleaved(usize),
    ZbH1,
    ZbV,
    DualPipeV,
    /// A sound table. It serves for as many microbatches as it has, or fewer.
    Custom(Arc<Table>),
    /// Another schedule on this many sections, which are more than it has. Each of its actions becomes
    /// those of a run of them.
    Grouped(Arc<Schedule>, usize),
}

impl Schedule {
    /// Its table. One that needs more microbatches is made for them and loses the extra ones, which
    /// keeps it sound because no action needs a later microbatch.
    pub fn table(&self, stages: usize, microbatches: usize) -> Table {
        let mut table = match self {
            Self::GPipe => named::gpipe(stages, microbatches),
            Self::OneFOneB => named::one_f_one_b(stages, microbatches),
            Self::Interleaved(depth) => {
                named::interleaved(stages, *depth, microbatches.next_multiple_of(stages))
            }
            Self::ZbH1 => named::zb_h1(stages, microbatches),
            Self::ZbV => named::zb_v(stages, microbatches.max(2 * stages - 1)),
            Self::DualPipeV => named::dualpipe_v(stages, microbatches.max(2 * stages)),
            Self::Custom(table) => Table::clone(table),
            Self::Grouped(inner, sections) => inner.table(stages, microbatches).spread(*sections),
        };
        table.0.iter_mut().for_each(|row| row.retain(|action| action.microbatch < microbatches));
        table
    }

    /// The most microbatches that it serves for, if there is a limit.
    pub fn most_microbatches(&self) -> Option<usize> {
        match self {
            Self::Custom(table) => Some(table.microbatches()),
            Self::Grouped(inner, _) => inner.most_microbatches(),
            _ => None,
        }
    }

    /// The stage of each of its sections.
    pub fn placement(&self, stages: usize) -> Vec<usize> {
        self.table(stages, 1).placement().expect("a schedule has every section")
    }
}

/// Its name in job files.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::GPipe => "gpipe",
            Self::OneFOneB => "1f1b",
            Self::Interleaved(_) => "interleaved",
            Self::ZbH1 => "zb-h1",
            Self::ZbV => "zb-v",
            Self::DualPipeV => "dualpipe-v",
            Self::Custom(_) => "file",
            Self::Grouped(inner, _) => return inner.fmt(f),
        })
    }
}

/// Each stage's actions, in the order in which it runs them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table(pub Vec<Vec<Action>>);

impl Table {
    /// The stage of each section: the first row that names it.
    pub fn placement(&self) -> Result<Vec<usize>, TableError> {
        let mut placement = Vec::new();
        for (stage, row) in self.0.iter().enumerate() {
            for action in row {
                placement.resize(placement.len().max(action.section + 1), None);
                placement[action.section].get_or_insert(stage);
            }
        }
        let found = |(section, stage): (usize, Option<usize>)| {
            stage.ok_or(TableError::Missing(Pass::Forward.of(section, 0)))
        };
        placement.into_iter().enumerate().map(found).collect()
    }

    /// The same order of work, with each section divided among this many in all.
    fn spread(self, sections: usize) -> Self {
        let groups = self.0.iter().flatten().map(|action| action.section + 1).max().unwrap_or(1);
        let members = |action: Action| {
            let own = even_piece(&(0..sections), groups, action.section);
            let mut members = Vec::from_iter(own.map(|section| Action { section, ..action }));
            if action.pass != Pass::Forward {
                members.reverse();
            }
            members
        };
        Self(self.0.into_iter().map(|row| row.into_iter().flat_map(members).collect()).collect())
    }

    /// How many microbatches it runs.
    pub fn microbatches(&self) -> usize {
        self.0.iter().flatten().map(|action| action.microbatch + 1).max().unwrap_or(0)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.0 {
            writeln!(f, "{}", row.iter().map(Action::to_string).collect::<Vec<_>>().join(","))?;
        }
        Ok(())
    }
}
