//! Tables of text, as pandas and spreadsheets write them.

use super::{Counted, Place, Row, Take};
use crate::language::corpus::fault::Fault;
use crate::language::corpus::forms::Columns;
use ::csv::{ByteRecord, Reader, ReaderBuilder, Terminator};
use serde_json::json;
use std::cell::Cell;
use std::io::Read;
use std::path::Path;

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is among so many first rows.
const MAX_TITLE_ROWS: usize = 20;
/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 1 << 14;
/// A last row of our own. A quote that is never closed takes it in.
const END: &[u8] = b"\n\xff\xfe\xff";

fn reader<R: Read>(text: R, separator: u8) -> Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .terminator(Terminator::Any(b'\n'))
        .delimiter(separator)
        .from_reader(text)
}

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

/// The separator, and how many rows are above the header.
fn layout(opening: &str, columns: &Columns) -> (u8, usize) {
    let opening = opening.replace("\r\n", "\n").replace('\r', "\n");
    let best_with = |separator| {
        let rows =
            reader(opening.as_bytes(), separator).into_records().flatten().take(MAX_TITLE_ROWS);
        // Excel may start with a line such as `sep=;`.
        let rows = rows
            .enumerate()
            .filter(|(_, row)| !row.iter().all(is_blank) && !row[0].starts_with("sep="));
        let rows = Vec::from_iter(rows.map(|(at, row)| (columns.fit(row.iter()), at, row.len())));
        let &(fits, at, cells) = rows.iter().find(|row| row.0).or(rows.first())?;
        let uneven = rows.iter().filter(|row| row.2 != cells).count();
        // Ties go to the earlier row, the more columns, the evener rows and then the earlier separator.
        Some(((!fits, at, usize::MAX - cells, uneven), separator))
    };
    let best = SEPARATORS.into_iter().filter_map(best_with).min_by_key(|layout| layout.0);
    best.map_or((b',', 0), |((_, at, ..), separator)| (separator, at))
}

fn object(header: &[String], cells: &[String]) -> Result<Vec<u8>, String> {
    if cells.len() < header.len() || !cells[header.len()..].iter().all(|cell| is_blank(cell)) {
        let (cells, names) = (cells.len(), header.len());
        return Err(format!(
            "it has {cells} cells, but the header has {names}; a cell with a separator or a line break in it needs quotes"
        ));
    }
    let pairs =
        header.iter().zip(cells).map(|(name, cell)| format!("{}:{}", json!(name), json!(cell)));
    Ok(format!("{{{}}}", Vec::from_iter(pairs).join(",")).into())
}

pub fn read(
    path: &Path,
    opening: &str,
    text: impl Read,
    columns: &Columns,
    take: Take,
) -> Result<(), Fault> {
    let ((separator, titles), bytes) = (layout(opening, columns), Cell::new(0));
    let (mut table, mut record) =
        (reader(Counted(text.chain(END), &bytes), separator), ByteRecord::new());
    let mut header = Vec::new();
    for number in 0.. {
        bytes.set(0);
        let read = table.read_byte_record(&mut record);
        // The reader's own position for a row is that of any empty lines before it.
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let is_cut = read.is_err() || record.as_slice().ends_with(END);
        let place =
            Place::Line(table.position().line().saturating_sub(breaks + u64::from(!is_cut)).max(1));
        let blame = |cause: &str| Err(place.blame(path, cause).into());
        match read {
            Err(cause) => return blame(&cause.to_string()),
            Ok(_) if is_cut => return blame("a quote is never closed"),
            Ok(has_more) if !has_more || record.as_slice() == &END[1..] => break,
            Ok(_) if record.len() > MAX_COLUMNS => {
                return blame(&format!("it has more than {MAX_COLUMNS} cells, which is the limit"));
            }
            Ok(_) => {}
        }
        let cells = record.iter().map(|cell| String::from_utf8(cell.into()));
        let Ok(mut cells) = cells.collect::<Result<Vec<_>, _>>() else {
            return blame(crate::files::NOT_UTF8);
        };
        // Files that were joined have their header again, perhaps behind a byte-order mark.
        cells[0] = cells[0].trim_start_matches('\u{feff}').into();
        // Some of its lines may end in CRLF, and others not.
        cells.last_mut().filter(|last| last.ends_with('\r')).map(String::pop);
        if number == titles {
            let named = cells.iter().rposition(|name| !is_blank(name));
            header = cells[..named.map_or(0, |last| last + 1)].into();
        } else if number > titles
            && !cells.starts_with(&header)
            && !cells.iter().all(|cell| is_blank(cell))
        {
            let json = object(&header, &cells).map_err(|cause| place.blame(path, cause))?;
            take(Row { place, json, is_flat: true })?;
        }
    }
    Ok(())
}
