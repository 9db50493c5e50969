//! Jinja as `transformers` sets it up, with Python's ways where minijinja has others.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use std::fmt::Write;

/// The instructions that one rendering may take. A template comes from a stranger, and may loop.
const FUEL: u64 = 50_000_000;
/// Twice what a line of JSON may have. A template can make a value that holds itself.
const MAX_DEPTH: usize = 256;
/// A job's tokens must not depend on the day. This is the date that Llama 3's templates default to.
const TODAY: jiff::civil::DateTime = jiff::civil::datetime(2024, 7, 26, 0, 0, 0, 0);

pub fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

pub fn environment() -> Environment<'static> {
    let mut jinja = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    jinja.set_syntax(syntax.expect("it is the usual one"));
    jinja.set_fuel(Some(FUEL));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, _, value| Ok(out.write_str(&string(value)?)?));
    jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, TODAY).map_err(invalid)
    });
    jinja.add_filter("string", string);
    jinja.add_filter("tojson", to_json);
    // What is undefined is empty.
    let length = |value: &Value| {
        if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
    };
    jinja.add_filter("length", length);
    jinja.add_filter("count", length);
    jinja.add_filter("items", |value: &Value| match value.is_undefined() {
        true => Ok(Value::from(Vec::<Value>::new())),
        false => minijinja::filters::items(value),
    });
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    jinja
}

/// Python's `str`.
fn string(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Map | ValueKind::Number => Notation::PYTHON.spell(value),
        _ => Ok(value.to_string()),
    }
}

/// Python's `json.dumps`, which unlike Jinja's own filter escapes nothing for HTML.
pub fn to_json(value: &Value, is_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let is_on = |flag: Option<Value>| flag.is_some_and(|flag| flag.is_true());
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(width) if width.is_integer() => Some(" ".repeat(u8::try_from(width)?.into())),
        text => text.map(|text| text.to_string()),
    };
    let separators: Option<Vec<String>> = options.get("separators")?;
    let notation = Notation {
        is_json: true,
        is_ascii: is_on(is_ascii.or(options.get("ensure_ascii")?)),
        sorts_keys: is_on(options.get("sort_keys")?),
        separators: match separators.as_deref() {
            None => [if indent.is_some() { "," } else { ", " }, ": "],
            Some([items, keys]) => [items, keys],
            Some(_) => return Err(invalid("`separators` must be two strings")),
        },
        indent: indent.as_deref(),
    };
    options.assert_all_used()?;
    notation.spell(value)
}

/// A way of Python's to write values out.
struct Notation<'a> {
    is_json: bool,
    is_ascii: bool,
    sorts_keys: bool,
    /// Between items, and after a key.
    separators: [&'a str; 2],
    indent: Option<&'a str>,
}

impl Notation<'_> {
    const PYTHON: Self = Self {
        is_json: false,
        is_ascii: false,
        sorts_keys: false,
        separators: [", ", ": "],
        indent: None,
    };

    fn spell(&self, value: &Value) -> Result<String, Error> {
        let mut out = String::new();
        self.write(&mut out, value, 0).map(|()| out)
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("a value is nested too deeply")),
            ValueKind::Undefined if self.is_json => return Err(invalid("it is undefined")),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                return self.write_items(out, value, depth);
            }
            ValueKind::Number if !value.is_integer() => *out += &float(value.clone().try_into()?),
            ValueKind::String if self.is_json => {
                for c in serde_json::to_string(value).map_err(invalid)?.chars() {
                    match c {
                        '\x7f'.. if self.is_ascii => c
                            .encode_utf16(&mut [0; 2])
                            .iter()
                            .try_for_each(|unit| write!(out, "\\u{unit:04x}"))?,
                        _ => out.push(c),
                    }
                }
            }
            _ if self.is_json => *out += &serde_json::to_string(value).map_err(invalid)?,
            _ => write!(out, "{value:?}")?,
        }
        Ok(())
    }

    fn write_items(&self, out: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        let (is_map, mut items) =
            (value.kind() == ValueKind::Map, Vec::from_iter(value.try_iter()?));
        if is_map && self.sorts_keys {
            items.sort();
        }
        let new_line = |out: &mut String, depth| {
            self.indent.inspect(|indent| out.extend(["\n", &indent.repeat(depth)]));
        };
        out.push(if is_map { '{' } else { '[' });
        for (at, item) in items.iter().enumerate() {
            *out += if at > 0 { self.separators[0] } else { "" };
            new_line(out, depth + 1);
            if is_map {
                let key = if self.is_json { item.to_string().into() } else { item.clone() };
                self.write(out, &key, depth + 1)?;
                *out += self.separators[1];
                self.write(out, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(out, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            new_line(out, depth);
        }
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }
}

/// Rust takes to an exponent at the same sizes as Python, but gives it no sign and no second digit.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
