//! Renders a chat template, and learns on the way which message each part of the text is for.
//!
//! Every loop is given calls that note where the output stands as it takes up a message. So one
//! rendering finds all the turns, however the template rewrites earlier ones as a conversation goes on.

use super::jinja;
use crate::BoxError;
use minijinja::value::Object;
use minijinja::{Environment, Error, State, Value};
use regex::{Captures, Regex};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

const NAME: &str = "the chat template";
const TRACE: &str = "sternwheel_trace";

pub type Variables = BTreeMap<String, Value>;

pub struct Template(Environment<'static>);

/// What a loop wrote for one message.
#[derive(Debug)]
pub struct Turn {
    pub message: Value,
    pub bytes: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Rendering {
    pub text: String,
    /// In order. A turn that wrote nothing is left out.
    pub turns: Vec<Turn>,
    /// What was inside `{% generation %}` tags.
    pub generated: Vec<Range<usize>>,
    /// For each loop that is running, any message that it is at, and the step that took it up.
    loops: Vec<Option<(Value, usize)>>,
    steps: usize,
    /// That of the last turn.
    last_step: usize,
}

#[derive(Debug, Default)]
struct Trace(Mutex<Rendering>);

impl Trace {
    fn lock(&self) -> MutexGuard<'_, Rendering> {
        self.0.lock().expect("one thread renders")
    }
}

impl Object for Trace {
    fn call_method(
        self: &Arc<Self>,
        _: &mut State,
        name: &str,
        item: &[Value],
    ) -> Result<Value, Error> {
        let Rendering { loops, steps, .. } = &mut *self.lock();
        if name != "enter" {
            loops.pop();
        }
        if name != "leave" {
            *steps += 1;
            let is_message =
                |item: &&Value| item.get_attr("role").is_ok_and(|role| role.as_str().is_some());
            loops.push(item.iter().find(is_message).map(|message| (message.clone(), *steps)));
        }
        Ok(Value::UNDEFINED)
    }
}

impl io::Write for &Trace {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Rendering { text, turns, loops, last_step, .. } = &mut *self.lock();
        let start = text.len();
        *text += str::from_utf8(bytes).map_err(io::Error::other)?;
        match (loops.iter().flatten().next_back(), turns.last_mut()) {
            (Some((_, step)), Some(turn)) if step == last_step => turn.bytes.end = text.len(),
            (Some((message, step)), _) if !bytes.is_empty() => {
                turns.push(Turn { message: message.clone(), bytes: start..text.len() });
                *last_step = *step;
            }
            _ => {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The source with the trace's calls. Each tag's outer marks stay, and with them its white space.
fn instrumented(source: &str) -> String {
    static TAGS: LazyLock<Regex> = LazyLock::new(|| {
        let code = r#"(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?"#;
        let skipped = format!(r"\{{#.*?#\}}|\{{%[-+]?\s*raw\b.*?endraw|\{{\{{{code}\}}\}}");
        Regex::new(&format!(r"(?s){skipped}|(\{{%[-+]?)\s*(\w+)({code})([-+]?%\}})"))
            .expect("it is sound")
    });
    let rewrite = |tag: &Captures| {
        let [open, word, rest, close] =
            [1, 2, 3, 4].map(|at| tag.get(at).map_or("", |word| word.as_str()));
        let inside = match word {
            "for" => {
                let words = rest.split(|c: char| !c.is_alphanumeric() && c != '_');
                let items = Vec::from_iter(
                    words.filter(|word| !word.is_empty()).take_while(|word| *word != "in"),
                );
                let items = items.join(", ");
                format!("do {TRACE}.enter() %}}{{% for{rest} %}}{{% do {TRACE}.step({items})")
            }
            "endfor" => format!("endfor %}}{{% do {TRACE}.leave()"),
            "generation" => format!("filter generation({TRACE})"),
            "endgeneration" => "endfilter".into(),
            _ => return tag[0].to_owned(),
        };
        format!("{open} {inside} {close}")
    };
    TAGS.replace_all(source, rewrite).into()
}

impl Template {
    pub fn new(source: &str) -> Result<Self, String> {
        let mut jinja = jinja::environment();
        jinja.add_filter("generation", |text: String, trace: &Trace| {
            let mut rendering = trace.lock();
            let start = rendering.text.len();
            rendering.generated.push(start..start + text.len());
            text
        });
        // Jinja reads every line ending as a newline.
        let source = instrumented(&source.replace("\r\n", "\n").replace('\r', "\n"));
        jinja.add_template_owned(NAME, source).map_err(|cause| cause.to_string())?;
        Ok(Self(jinja))
    }

    /// With `invites`, the text ends where the assistant's next turn begins.
    pub fn render(
        &self,
        messages: &[Value],
        variables: &Variables,
        invites: bool,
    ) -> Result<Rendering, BoxError> {
        let (trace, mut context) = (Arc::new(Trace::default()), variables.clone());
        context.extend([
            ("messages".into(), Value::from(messages.to_vec())),
            ("add_generation_prompt".into(), invites.into()),
            (TRACE.into(), Value::from_dyn_object(trace.clone())),
        ]);
        self.0.get_template(NAME)?.render_captured_to(context, &*trace)?;
        Ok(std::mem::take(&mut trace.lock()))
    }
}
