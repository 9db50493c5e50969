//! Tables in PyTorch's CSV notation.

use super::{Action, Checked, Pass, Table};
use crate::MAX_MICROBATCHES;

const MAX_SECTIONS: usize = 4096;

/// Communication follows from the other actions, and parameters are never sharded away.
const IMPLIED: [&str; 10] = [
    "SEND_F",
    "RECV_F",
    "SEND_B",
    "RECV_B",
    "WAIT_SEND_F",
    "WAIT_SEND_B",
    "UNSHARD",
    "RESHARD",
    "REDUCE_GRAD",
    "WAIT_REDUCE_GRAD",
];

impl Table {
    /// Reads a table and proves it sound, or says where it is not.
    pub fn from_csv(text: &str) -> Result<Self, String> {
        let mut format = csv::ReaderBuilder::new();
        let mut rows = Vec::new();
        for record in
            format.has_headers(false).flexible(true).from_reader(text.as_bytes()).records()
        {
            let mut row = Vec::new();
            for (column, cell) in record.map_err(|cause| cause.to_string())?.iter().enumerate() {
                read_cell(cell.trim(), &mut row).map_err(|cause| {
                    let (shown, row) = (String::from_iter(cell.chars().take(40)), rows.len() + 1);
                    format!("row {row}, cell {}: {shown:?} {cause}", column + 1)
                })?;
            }
            rows.push(row);
        }
        // A spreadsheet may end its file with rows of empty cells.
        while rows.pop_if(|row| row.is_empty()).is_some() {}
        if let Some(at) = rows.iter().position(Vec::is_empty).or(rows.is_empty().then_some(0)) {
            return Err(format!("row {} has no action", at + 1));
        }
        let table = Self(rows);
        let checked = table.placement().and_then(|placement| {
            Checked::new(table.clone(), &placement, table.microbatches(), true)
        });
        checked.map(|_| table).map_err(|cause| cause.to_string())
    }
}

/// An overlapped pair runs as two actions, in the order in which they are written.
fn read_cell(cell: &str, row: &mut Vec<Action>) -> Result<(), String> {
    let pair = cell.strip_prefix('(').and_then(|rest| rest.strip_suffix(")OVERLAP_F_B"));
    match pair {
        _ if cell.is_empty() => Ok(()),
        Some(pair) => pair.split(';').try_for_each(|half| read_action(half.trim(), row)),
        None => read_action(cell, row),
    }
}

fn read_action(text: &str, row: &mut Vec<Action>) -> Result<(), String> {
    let is_digit = |c: char| c.is_ascii_digit();
    let rest = text.trim_start_matches(is_digit);
    let word = rest.trim_end_matches(is_digit);
    let (section, microbatch) = (&text[..text.len() - rest.len()], &rest[word.len()..]);
    let passes = [Pass::Forward, Pass::Backward, Pass::InputGradient, Pass::WeightGradient];
    let number = |digits: &str, limit, what| {
        let found = digits.parse().ok().filter(|&number| number < limit);
        found.ok_or_else(|| format!("is past the limit of {limit} {what}"))
    };
    match passes.into_iter().find(|pass| word.chars().eq([pass.letter()])) {
        Some(pass) if !section.is_empty() && !microbatch.is_empty() => row.push(pass.of(
            number(section, MAX_SECTIONS, "sections")?,
            number(microbatch, MAX_MICROBATCHES, "microbatches")?,
        )),
        None if IMPLIED.contains(&word) => {}
        _ => return Err("is not one action such as 0F1; commas go between actions".into()),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "0F0,0F1,0B0,0B1\n1F0,1I0,1F1,1I1,1W0,1W1\n";

    #[test]
    fn every_way_to_write_a_table_reads_the_same() {
        for text in [
            CLEAN,
            "\u{feff}0F0, 0F1 ,,,0B0,\"0B1\"\r\n\r\n,1F0,1I0,1F1,1I1,1W0,1W1\r\n,,,\r\n",
            "0UNSHARD,0F0,0SEND_F0,(0F1;0B0)OVERLAP_F_B,0B1,0REDUCE_GRAD\r1RECV_F0,1F0,1I0,1F1,1I1,1W0,1W1",
        ] {
            assert_eq!(Table::from_csv(text).unwrap().to_string(), CLEAN);
        }
    }

    #[test]
    fn a_fault_is_refused_with_its_place() {
        for (text, cause) in [
            ("", "row 1 has no action"),
            ("0F0,0B0\n,,\n1F0,1B0", "row 2 has no action"),
            ("0F0,0B0\n1F0,1X0", "row 2, cell 2: \"1X0\" is not one action"),
            ("0F0;0B0", "commas go between actions"),
            ("0F,0B0", "row 1, cell 1"),
            ("0F0,0B99999999999999999999999", "limit of 4096 microbatches"),
            ("4096F0", "limit of 4096 sections"),
            ("0F0,0B0\n2F0,2B0", "1F0 is missing"),
            ("0F0,0F1,0B1,0B0", "0B1 in the row of stage 0 must come after 0B0"),
            ("0F0,1F0,0B0,1B0", "it deadlocks: stage 0 waits at 0B0"),
        ] {
            let found = Table::from_csv(text).unwrap_err();
            assert!(found.contains(cause), "{text:?}: {found}");
        }
    }
}
