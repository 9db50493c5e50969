//! A whole table in one JSON object, as pandas writes one by default.

use super::Columns;
use super::fields::pairs;
use serde_json::json;
use serde_json::value::RawValue;

fn items(value: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(value.get()).ok()
}

/// The values of an object whose keys are rows' numbers, and those keys.
fn numbered(json: &str) -> Option<(Vec<String>, Vec<&RawValue>)> {
    let pairs = pairs(json).ok()?;
    pairs.iter().all(|(key, _)| key.parse::<i64>().is_ok()).then(|| pairs.into_iter().unzip())
}

fn object<'a>(names: &[String], cells: impl Iterator<Item = &'a RawValue>) -> String {
    let pairs = names.iter().zip(cells).map(|(name, cell)| format!("{}:{cell}", json!(name)));
    format!("{{{}}}", Vec::from_iter(pairs).join(","))
}

fn is_object(value: &&RawValue) -> bool {
    value.get().starts_with('{')
}

/// Its rows, if it is a table.
pub fn rows_in(json: &str, columns: &Columns) -> Option<Vec<String>> {
    let (names, values): (Vec<_>, Vec<_>) = pairs(json).ok()?.into_iter().unzip();
    let value_of = |name| Some(values[names.iter().position(|own| own == name)?]);
    let as_rows = |rows: Vec<&RawValue>| {
        rows.iter().all(is_object).then(|| rows.iter().map(ToString::to_string).collect())
    };
    let by_rows = || as_rows(numbered(json)?.1);
    let split = || {
        let names: Vec<String> = serde_json::from_str(value_of("columns")?.get()).ok()?;
        items(value_of("data")?)?
            .into_iter()
            .map(|row| Some(object(&names, items(row)?.into_iter())))
            .collect()
    };
    let wrapped = || {
        let fits = |row: &&RawValue| {
            pairs(row.get()).is_ok_and(|row| columns.fit(row.iter().map(|pair| pair.0.as_str())))
        };
        let lists = values
            .iter()
            .filter_map(|value| items(value))
            .filter(|rows| rows.first().is_some_and(fits));
        let [only] = Vec::from_iter(lists).try_into().ok()?;
        as_rows(only).filter(|_| names.iter().all(|name| columns.ours(name).is_none()))
    };
    let by_columns = || {
        let listed = |value| {
            items(value)
                .filter(|cells| !cells.iter().any(is_object))
                .map(|cells| (Vec::new(), cells))
        };
        let all: Vec<_> = values
            .iter()
            .map(|value| numbered(value.get()).or_else(|| listed(value)))
            .collect::<Option<_>>()?;
        let (keys, first) = all.first()?;
        all.iter().all(|(own, cells)| own == keys && cells.len() == first.len()).then_some(())?;
        Some(
            (0..first.len())
                .map(|row| object(&names, all.iter().map(|column| column.1[row])))
                .collect(),
        )
    };
    by_rows()
        .or_else(split)
        .or_else(wrapped)
        .or_else(by_columns)
        .filter(|rows: &Vec<String>| !rows.is_empty())
}
