//! Parquet, of which only the columns that a form can use are decoded.

use super::{MAX_ROW_BYTES, Place, Row, Take, too_long};
use crate::files::progress::Progress;
use crate::language::corpus::data_file::check_unpacked;
use crate::language::corpus::fault::Fault;
use crate::language::corpus::forms::Columns;
use crate::{BoxError, Error};
use ::parquet::column::reader::ColumnReader;
use ::parquet::file::reader::{FileReader, SerializedFileReader};
use ::parquet::record::Field;
use ::parquet::record::reader::TreeBuilder;
use ::parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use serde_json::json;
use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

/// What a value counts as, beside its text, in the size that a file unpacks to.
const VALUE_BYTES: u64 = 128;
/// The rows that are decoded at once. Each keeps its page in memory.
const RUN: usize = 16;

/// The library panics at some kinds of damage.
fn guarded<T, E: Into<BoxError>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, BoxError> {
    let done = catch_unwind(AssertUnwindSafe(work))
        .map_err(|_| "it is damaged, or has a type that cannot be read")?;
    done.map_err(Into::into)
}

/// Finds a file that unpacks past the limit, far sooner than tokenizing it would.
fn check_size(reader: &dyn FileReader, packed: u64, wanted: &[TypePtr]) -> Result<(), BoxError> {
    let mut unpacked = 0u64;
    let mut count = |bytes: u64| {
        unpacked = unpacked.saturating_add(bytes);
        check_unpacked(packed, unpacked)
    };
    for group in (0..reader.num_row_groups()).map(|index| reader.get_row_group(index)) {
        let group = group?;
        for (index, chunk) in group.metadata().columns().iter().enumerate() {
            if !wanted.iter().any(|column| column.name() == chunk.column_path().parts()[0]) {
                continue;
            }
            check_unpacked(packed, chunk.uncompressed_size() as u64)?;
            count((chunk.num_values() as u64).saturating_mul(VALUE_BYTES))?;
            // A dictionary stores a text once, however many rows have it.
            let ColumnReader::ByteArrayColumnReader(mut column) = group.get_column_reader(index)?
            else {
                continue;
            };
            loop {
                let (mut depths, mut repeats, mut texts) = (Vec::new(), Vec::new(), Vec::new());
                if column.read_records(1, Some(&mut depths), Some(&mut repeats), &mut texts)?.0 == 0
                {
                    break;
                }
                match texts.iter().map(|text| text.len() as u64).sum() {
                    bytes if bytes > MAX_ROW_BYTES => {
                        return Err(format!("one of its rows: {}", too_long()).into());
                    }
                    bytes => count(bytes)?,
                }
            }
        }
    }
    Ok(())
}

/// Every row of a struct has all of its keys, so one that is null was never there.
fn object<'a>(pairs: impl Iterator<Item = (&'a String, &'a Field)>) -> Result<String, BoxError> {
    let pairs = pairs
        .filter(|pair| *pair.1 != Field::Null)
        .map(|(key, value)| Ok(format!("{}:{}", json!(key), as_json(value)?)));
    Ok(format!("{{{}}}", pairs.collect::<Result<Vec<_>, BoxError>>()?.join(",")))
}

fn as_json(field: &Field) -> Result<String, BoxError> {
    Ok(match field {
        Field::Group(row) => object(row.get_column_iter())?,
        Field::MapInternal(map) => {
            let key = |key: &Field| {
                if let Field::Str(text) = key { text.clone() } else { key.to_string() }
            };
            let keys = Vec::from_iter(map.entries().iter().map(|entry| key(&entry.0)));
            object(keys.iter().zip(map.entries().iter().map(|entry| &entry.1)))?
        }
        Field::ListInternal(list) => {
            format!(
                "[{}]",
                list.elements().iter().map(as_json).collect::<Result<Vec<_>, _>>()?.join(",")
            )
        }
        Field::Str(text) => json!(text).to_string(),
        Field::Bytes(bytes) => {
            json!(str::from_utf8(bytes.data()).map_err(|_| crate::files::NOT_UTF8)?).to_string()
        }
        Field::Float(number) => json!(number).to_string(),
        Field::Double(number) => json!(number).to_string(),
        // Null, a truth value or a whole number reads as JSON, and a date does not.
        other => Some(other.to_string())
            .filter(|text| text.parse::<serde_json::Value>().is_ok())
            .unwrap_or_else(|| json!(other.to_string()).to_string()),
    })
}

pub fn read(path: &Path, file: File, columns: &Columns, take: Take) -> Result<(), Fault> {
    let (refuse, packed) = (|cause| Error::read(path, cause), file.metadata()?.len());
    let reader = guarded(|| SerializedFileReader::new(file));
    let reader = reader
        .map_err(|cause| Error::read(path, format!("it is not a whole Parquet file ({cause})")))?;
    let about = reader.metadata().file_metadata();
    let fields = about.schema().get_fields().iter().cloned();
    let (wanted, others): (Vec<_>, Vec<_>) =
        fields.partition(|column| columns.ours(column.name()).is_some());
    guarded(|| check_size(&reader, packed, &wanted)).map_err(refuse)?;
    // The others' values only show whether they could be text or messages.
    let stand_in = |column: &TypePtr| {
        format!("{}:{}", json!(column.name()), if column.is_group() { "[{}]" } else { "\"?\"" })
    };
    let others = Vec::from_iter(others.iter().map(stand_in)).join(",");
    let mut take = |number, mut json: String| {
        let comma = if json.len() > 2 && !others.is_empty() { "," } else { "" };
        json.insert_str(json.len() - 1, &format!("{comma}{others}"));
        take(Row { place: Place::Row(number), json: json.into(), is_flat: false })
    };
    if wanted.is_empty() {
        return take(1, "{}".into());
    }
    let schema = Type::group_type_builder(about.schema().name()).with_fields(wanted).build();
    let schema = std::sync::Arc::new(SchemaDescriptor::new(
        schema.map_err(|cause| refuse(cause.into()))?.into(),
    ));
    let (mut progress, mut number) = (Progress { from: (), done: 0, total: packed }, 0);
    for index in 0..reader.num_row_groups() {
        let open = || {
            TreeBuilder::new()
                .with_batch_size(RUN)
                .as_iter(schema.clone(), &*reader.get_row_group(index)?)
        };
        let mut rows = guarded(open).map_err(refuse)?;
        loop {
            let row = guarded(|| rows.next().map(|row| object(row?.get_column_iter())).transpose());
            let Some(json) = row.map_err(|cause| Place::Row(number + 1).blame(path, cause))? else {
                break;
            };
            number += 1;
            progress.advance(packed / about.num_rows().max(1) as u64);
            if json != "{}" {
                take(number, json)?;
            }
        }
    }
    Ok(())
}
