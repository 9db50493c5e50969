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

pub struct Template {
    jinja: Environment<'static>,
    end_token: String,
}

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
        let end_token = specials.get("eos_token").cloned().unwrap_or_default();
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
        Ok(Self { jinja, end_token })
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
        self.jinja.get_template(NAME)?.render(BTreeMap::from(context))
    }

    /// Where the assistant speaks in a conversation's text. Replies that start after `enough` bytes
    /// are not looked for.
    pub fn replies(
        &self,
        messages: &[Value],
        tools: &Value,
        text: &str,
        enough: usize,
    ) -> Result<Vec<Range<usize>>, Cause> {
        let mut replies = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            if message.get_attr("role")?.as_str() != Some("assistant") {
                continue;
            }
            let lost = || {
                format!(
                    "the chat template rewrites message {} as the conversation goes on, so its tokens cannot be found",
                    index + 1
                )
            };
            let start = self.reply_start(&messages[..=index], tools, text).ok_or_else(lost)?;
            if start >= enough {
                break;
            }
            // Some templates close a whole conversation with one more end token.
            let so_far = self.render(&messages[..=index], tools, false)?;
            let ends = [Some(&so_far[..]), so_far.strip_suffix(&self.end_token)];
            replies.push(
                start
                    ..ends
                        .into_iter()
                        .flatten()
                        .find(|own| text.starts_with(own))
                        .ok_or_else(lost)?
                        .len(),
            );
        }
        Ok(replies)
    }

    /// Where the last message starts: after the invitation to write it or, if the template has
    /// none there, at its content.
    fn reply_start(&self, messages: &[Value], tools: &Value, text: &str) -> Option<usize> {
        const MARK: &str = "\u{e000}\u{1}\u{e000}";
        let (last, before) = messages.split_last()?;
        let [plain, inviting] =
            [false, true].map(|invites| self.render(before, tools, invites).ok());
        let invited = inviting
            .as_ref()
            .filter(|own| !before.is_empty() && text.starts_with(*own))
            .map(String::len);
        let at_content = || {
            let keys = last
                .try_iter()
                .ok()?
                .filter_map(|key| Some((key.to_string(), last.get_item(&key).ok()?)));
            let marked = BTreeMap::from_iter(keys.chain([("content".into(), MARK.into())]));
            let marked = self.render(&[before, &[marked.into()]].concat(), tools, false).ok()?;
            marked.rfind(MARK).filter(|&at| text.starts_with(&marked[..at]))
        };
        invited.filter(|_| inviting != plain).or_else(at_content).or(invited)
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

#[cfg(test)]
mod tests {
    use super::*;

    const TURNS: &str = "{% for m in messages %}{% if loop.first %}[rules]{% endif %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}";

    fn replies(source: &str) -> Result<Vec<String>, Cause> {
        let template = Template::new(source, [("eos_token".into(), "<|eos|>".into())].into())?;
        let turns =
            [("assistant", "Hi."), ("user", "Deep?"), ("assistant", "Yes."), ("user", "Good.")];
        let messages = turns.map(|(role, content)| {
            Value::from(BTreeMap::from([("role", role), ("content", content)]))
        });
        let text = template.render(&messages, &().into(), false)?;
        Ok(template
            .replies(&messages, &().into(), &text, usize::MAX)?
            .into_iter()
            .map(|reply| text[reply].into())
            .collect())
    }

    #[test]
    fn a_reply_has_no_part_of_a_header_or_of_another_turn() {
        for source in [
            format!("{TURNS}{{% if add_generation_prompt %}}<|assistant|>{{% endif %}}"),
            format!(
                "{TURNS}{{% if add_generation_prompt %}}<|assistant|>{{% else %}}{{{{ eos_token }}}}{{% endif %}}"
            ),
            format!("{{% if messages[0]['role'] == 'system' %}}{{% endif %}}{TURNS}"),
        ] {
            assert_eq!(replies(&source).unwrap(), ["Hi.<|end|>", "Yes.<|end|>"], "{source}");
        }
        let counting = format!("{{{{ messages | length }}}}{TURNS}");
        assert!(replies(&counting).unwrap_err().to_string().contains("rewrites message 1"));
    }
}
