//! The tables of a job file. Each file lists its keys, and reads them into the library's types.
//!
//! Within `job`, it may import only `settings`.

pub mod checkpoint;
pub mod classifier;
pub mod data;
pub mod kind;
pub mod language;
mod mnist;
pub mod model;
pub mod optimizer;
pub mod output;
pub mod parallel;
pub mod train;

/// `docs/jobs.md` describes them, and a test keeps the two in step.
pub fn all_keys() -> impl Iterator<Item = &'static str> {
    let of_model = [kind::KEYS, classifier::KEYS, language::KEYS, data::KEYS];
    let of_run = [optimizer::KEYS, parallel::KEYS, train::KEYS, checkpoint::KEYS, output::KEYS];
    of_model.into_iter().chain(of_run).flat_map(str::split_whitespace)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_manual_describes_exactly_the_keys_there_are() {
        let rows = include_str!("../../../docs/jobs.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| `"));
        let first_cells = rows.filter_map(|row| row.split_once('`')).map(|(cell, _)| cell);
        let described: BTreeSet<_> = first_cells.filter(|cell| cell.contains('.')).collect();
        assert_eq!(described, super::all_keys().collect());
    }
}
