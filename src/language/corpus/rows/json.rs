//! JSON Lines, and JSON with its objects in an array or over several lines.

use super::{Counted, MAX_ROW_BYTES, Place, Row, Take, too_long};
use crate::Error;
use crate::language::corpus::fault::Fault;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use std::cell::Cell;
use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

const ONE_A_LINE: &str = "; put each sample on a line of its own";

pub fn read_lines(path: &Path, mut text: impl BufRead, take: Take) -> Result<(), Fault> {
    for place in (1..).map(Place::Line) {
        let mut json = Vec::new();
        let read = text.by_ref().take(MAX_ROW_BYTES + 1).read_until(b'\n', &mut json);
        match read.map_err(|cause| Error::read(path, cause))? as u64 {
            0 => break,
            len if len > MAX_ROW_BYTES => {
                return Err(place.blame(path, too_long() + ONE_A_LINE).into());
            }
            _ if json.trim_ascii().is_empty() => {}
            _ => take(Row { place, json, is_flat: false })?,
        }
    }
    Ok(())
}

struct Rows<'a> {
    take: Take<'a>,
    taken: u64,
    bytes: &'a Cell<u64>,
    /// What `take` has refused, which serde cannot carry.
    fault: Option<Fault>,
}

impl Rows<'_> {
    fn take<E: de::Error>(&mut self, value: &RawValue) -> Result<(), E> {
        self.taken += 1;
        self.bytes.set(0);
        self.fault = (self.take)(Row {
            place: Place::Row(self.taken),
            json: value.get().into(),
            is_flat: false,
        })
        .err();
        self.fault.as_ref().map_or(Ok(()), |_| Err(E::custom("a row is refused")))
    }
}

impl<'de> Visitor<'de> for &mut Rows<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        std::iter::from_fn(|| items.next_element::<Box<_>>().transpose())
            .try_for_each(|item| self.take(&item?))
    }
}

/// Reads arrays of objects, or else objects, one after another.
pub fn read_values(
    path: &Path,
    text: impl Read,
    has_arrays: bool,
    take: Take,
) -> Result<(), Fault> {
    let bytes = Cell::new(0);
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(Counted(text, &bytes)));
    let mut rows = Rows { take, taken: 0, bytes: &bytes, fault: None };
    let mut read = Ok(());
    if has_arrays {
        while read.is_ok() && json.end().is_err() {
            read = json.deserialize_seq(&mut rows);
        }
    } else {
        read = json.into_iter::<Box<_>>().try_for_each(|value| rows.take(&value?));
    }
    read.map_err(|cause| {
        let place = Place::Row(rows.taken + 1);
        let advice = if cause.is_io() { ONE_A_LINE } else { "" };
        let cause = cause.to_string().replace("invalid unicode code point", crate::files::NOT_UTF8);
        rows.fault.unwrap_or_else(|| place.blame(path, format!("{cause}{advice}")).into())
    })
}
