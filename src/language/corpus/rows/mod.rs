//! Streams the rows of a file in any format, each as the text of a JSON object.
//!
//! It may import `data_file`, `fault` and `forms`.

mod csv;
mod json;
mod parquet;

pub use self::{csv::read as read_csv, parquet::read as read_parquet};
pub use json::{read_lines, read_values};

use super::fault::Fault;
use crate::Error;
use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Read};
use std::path::Path;

const MAX_ROW_BYTES: u64 = 64 << 20;

pub struct Row {
    pub place: Place,
    pub json: Vec<u8>,
    /// Whether it is from a file whose every value is text.
    pub is_flat: bool,
}

/// Counted from 1.
#[derive(Clone, Copy)]
pub enum Place {
    Line(u64),
    Row(u64),
}

pub type Take<'a> = &'a mut dyn FnMut(Row) -> Result<(), Fault>;

impl Place {
    pub fn blame(self, path: &Path, cause: impl Display) -> Error {
        match self {
            Self::Line(number) => {
                Error::invalid(format!("{}, line {number}: {cause}", path.display()))
            }
            Self::Row(number) => {
                Error::invalid(format!("{}, row {number}: {cause}", path.display()))
            }
        }
    }
}

fn too_long() -> String {
    format!("it is longer than a row may be ({MAX_ROW_BYTES} bytes)")
}

/// Fails once a row is too long, where a library would read on. The count must be cleared after each row.
struct Counted<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.get() > MAX_ROW_BYTES {
            return Err(io::Error::other(too_long()));
        }
        self.0.read(buffer).inspect(|&len| self.1.set(self.1.get() + len as u64))
    }
}
