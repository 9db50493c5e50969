//! Lists and objects as pandas and `datasets` print them in a cell. Nothing is evaluated.

use minijinja::Value;
use regex::{Captures, Regex};
use serde_json::json;
use std::sync::LazyLock;

static TOKENS: LazyLock<Regex> = LazyLock::new(|| {
    let strings = r#"'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*""#;
    Regex::new(&format!(
        r"(?s){strings}|None|True|False|array\(|(?:,\s*dtype=\w+)?\)|\}}\s+\{{|\]\s+\["
    ))
    .expect("it is sound")
});
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\\(x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|.)")
        .expect("it is sound")
});

static NANS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?s)"(?:\\.|[^"\\])*"|NaN"#).expect("it is sound"));

/// JSON with null for each `NaN`, which Python writes for what pandas is missing. None if it has none.
pub fn without_nan(json: &str) -> Option<String> {
    let nulled = NANS.replace_all(json, |token: &Captures| {
        if &token[0] == "NaN" { "null".into() } else { token[0].to_owned() }
    });
    (nulled != json).then(|| nulled.into())
}

fn unescaped(escape: &Captures) -> String {
    let code =
        escape[1].get(1..).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
    match &escape[1] {
        "n" => "\n".into(),
        "r" => "\r".into(),
        "t" => "\t".into(),
        other => code.map_or(other.into(), String::from),
    }
}

fn in_json(token: &Captures) -> String {
    match &token[0] {
        "None" => "null".into(),
        word @ ("True" | "False") => word.to_lowercase(),
        quoted if quoted.starts_with(['\'', '"']) => {
            json!(ESCAPES.replace_all(&quoted[1..quoted.len() - 1], unescaped)).to_string()
        }
        // numpy puts no comma between an array's items.
        gap if gap.starts_with('}') => "},{".into(),
        gap if gap.starts_with(']') => "],[".into(),
        _ => String::new(),
    }
}

/// A list or an object, in JSON or as Python prints it.
pub fn parse(text: &str) -> Option<Value> {
    text.trim_start().starts_with(['[', '{']).then_some(())?;
    serde_json::from_str(text)
        .or_else(|_| serde_json::from_str(&TOKENS.replace_all(text, in_json)))
        .ok()
}
