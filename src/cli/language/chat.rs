//! A model's chat template, set up as `transformers` sets Jinja up.

use crate::failure::Cause;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

/// The instructions that one rendering may take. A template comes from a stranger, and may loop.
const FUEL: u64 = 50_000_000;

const NAME: &str = "the chat template";

pub struct Template(Environment<'static>);

impl Template {
    /// `specials` are the tokens that it may name, such as `bos_token`.
    pub fn new(source: &str, specials: BTreeMap<String, String>) -> Result<Self, String> {
        let mut jinja = Environment::new();
        jinja.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()
                .expect("it is the usual one"),
        );
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_filter("tojson", to_json);
        specials.into_iter().for_each(|(name, token)| jinja.add_global(name, token));
        // These tags only mark the replies, which are found another way here.
        let mut source = source.to_owned();
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in
                [("{% ", " %}"), ("{%- ", " %}"), ("{% ", " -%}"), ("{%- ", " -%}")]
            {
                source =
                    source.replace(&[open, tag, close].concat(), &[open, plain, close].concat());
            }
        }
        jinja.add_template_owned(NAME, source).map_err(|cause| cause.to_string())?;
        Ok(Self(jinja))
    }

    /// With `invites`, the text ends where the assistant's next turn begins.
    pub fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        invites: bool,
    ) -> Result<String, Error> {
        let context = [
            ("messages", Value::from(messages.to_vec())),
            ("tools", tools.clone()),
            ("add_generation_prompt", invites.into()),
        ];
        self.0.get_template(NAME)?.render(BTreeMap::from(context))
    }

    /// Where the assistant speaks in a conversation's text: what each of its messages adds to the
    /// invitation before it. Replies that start after `enough` bytes are not looked for.
    pub fn replies(
        &self,
        messages: &[Value],
        tools: &Value,
        text: &str,
        enough: usize,
    ) -> Result<Vec<Range<usize>>, Cause> {
        let mut replies = Vec::new();
        let shared = |count: usize, invites| {
            let part = self.render(&messages[..count], tools, invites)?;
            Ok::<_, Error>(text.floor_char_boundary(
                part.bytes().zip(text.bytes()).take_while(|(a, b)| a == b).count(),
            ))
        };
        for (index, message) in messages.iter().enumerate() {
            if message.get_attr("role")?.as_str() != Some("assistant") {
                continue;
            }
            let reply = shared(index, true)?..shared(index + 1, false)?;
            if reply.start >= enough {
                break;
            }
            // Some templates drop a reply's reasoning, but all keep its last line.
            let content = message.get_attr("content")?;
            let last_line =
                content.as_str().and_then(|own| own.trim().lines().last()).unwrap_or("");
            if !text.get(reply.clone()).is_some_and(|own| own.contains(last_line.trim())) {
                return Err(format!("the chat template rewrites message {} as the conversation goes on, so its tokens cannot be found", index + 1).into());
            }
            replies.push(reply);
        }
        Ok(replies)
    }
}

/// Python's spacing on one line.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: Write + ?Sized>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: Write + ?Sized>(
        &mut self,
        writer: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

/// Unlike Jinja's own filter, it escapes nothing for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let (indent, mut bytes) = (options.get::<Option<u8>>("indent")?, Vec::new());
    options.assert_all_used()?;
    let written = match indent.map(|width| " ".repeat(width.into())) {
        Some(indent) => value.serialize(&mut Serializer::with_formatter(
            &mut bytes,
            PrettyFormatter::with_indent(indent.as_bytes()),
        )),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|cause| Error::new(ErrorKind::InvalidOperation, cause.to_string()))?;
    Ok(String::from_utf8(bytes).expect("JSON is UTF-8"))
}
