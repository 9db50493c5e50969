//! Makes of a row, in whatever form, a text or a conversation.
//!
//! It may import `chat`.

mod columns;
mod fields;
mod python;
mod tables;

pub use columns::Columns;

use crate::BoxError;
use crate::language::chat::message::{self, ASSISTANT};
use crate::language::chat::template::Variables;
use columns::Form;
use fields::Fields;
use minijinja::Value;
use minijinja::value::ValueKind;

/// What `apply_chat_template` would take as an order, and not as a variable.
const RESERVED: [&str; 4] =
    ["messages", "add_generation_prompt", "continue_final_message", "chat_template"];

pub enum Example {
    Text { prompt: Option<String>, completion: String },
    Chat { messages: Vec<Value>, variables: Variables },
}

pub struct Reader<'a> {
    pub columns: &'a Columns,
    /// Whether the model has a chat template, which instructions then go through.
    pub can_chat: bool,
    /// Whether every value is text, even where it spells a list.
    pub is_flat: bool,
}

/// Is given an example, and the keys of its row that it has no place for.
pub type Take<'a> = &'a mut dyn FnMut(Example, Vec<String>) -> Result<(), BoxError>;

impl Reader<'_> {
    /// An empty row has no example, and one that is a whole table has many.
    pub fn read(&self, json: &str, take: Take) -> Result<(), BoxError> {
        let Err(cause) = self.read_row(json, take) else { return Ok(()) };
        if let Some(json) = python::without_nan(json) {
            return self.read(&json, take);
        }
        let Some(rows) = tables::rows_in(json, self.columns) else { return Err(cause) };
        let mut numbered = rows.iter().zip(1..);
        numbered.try_for_each(|(row, number)| {
            self.read_row(row, take).map_err(|cause| format!("its row {number}: {cause}").into())
        })
    }

    fn read_row(&self, json: &str, take: Take) -> Result<(), BoxError> {
        let mut row = Fields::parse(json, self.columns, self.is_flat)?;
        if row.is_empty() {
            return Ok(());
        }
        let example = match row.form()? {
            Form::Messages => chat(row.messages("messages")?, &mut row)?,
            Form::Conversations => chat(row.messages("conversations")?, &mut row)?,
            Form::Completion => completion(&mut row)?,
            Form::Instruction => self.instruction(&mut row)?,
            Form::Text => Example::Text { prompt: None, completion: row.text("text")? },
        };
        take(example, row.unread())
    }

    /// Alpaca's form.
    fn instruction(&self, row: &mut Fields) -> Result<Example, BoxError> {
        let (instruction, input, output) =
            (row.text("instruction")?, row.optional_text("input")?, row.text("output")?);
        if !self.can_chat {
            let input = input.map_or(String::new(), |input| format!("### Input:\n{input}\n\n"));
            let prompt = format!("### Instruction:\n{instruction}\n\n{input}### Response:\n");
            return Ok(Example::Text { prompt: Some(prompt), completion: output });
        }
        let history = row.nested("history", ValueKind::Seq, "a list of pairs of texts")?;
        let earlier = history.iter().flat_map(Value::try_iter).flatten().map(|pair| {
            let text = |at| Some(pair.get_item_by_index(at).ok()?.as_str()?.to_owned());
            text(0)
                .zip(text(1))
                .filter(|_| pair.len() == Some(2))
                .ok_or("`history` must be a list of pairs of texts")
        });
        let mut exchanges = earlier.collect::<Result<Vec<_>, _>>()?;
        exchanges.push((
            input.map_or(instruction.clone(), |input| format!("{instruction}\n\n{input}")),
            output,
        ));
        let turns = exchanges
            .iter()
            .flat_map(|(asked, said)| [message::new("user", asked), message::new(ASSISTANT, said)]);
        chat(turns.collect(), row)
    }
}

fn completion(row: &mut Fields) -> Result<Example, BoxError> {
    if !row.has_messages("prompt") && !row.has_messages("completion") {
        return Ok(Example::Text {
            prompt: Some(row.text("prompt")?),
            completion: row.text("completion")?,
        });
    }
    let mut turns = |key, role| match row.has_messages(key) {
        true => row.messages(key),
        false => Ok(vec![message::new(role, &row.text(key)?)]),
    };
    // Replies in the prompt are only context.
    let prompt = turns("prompt", "user")?.into_iter().map(|turn| message::with(&turn, "weight", 0));
    let messages = prompt.chain(turns("completion", ASSISTANT)?).collect();
    chat(messages, row)
}

/// With what else of the row the chat template takes.
fn chat(mut messages: Vec<Value>, row: &mut Fields) -> Result<Example, BoxError> {
    if message::role(&messages[0]) != "system"
        && let Some(system) = row.optional_text("system")?
    {
        messages.insert(0, message::new("system", &system));
    }
    let tools = row.nested("tools", ValueKind::Seq, "a list of objects")?;
    if tools.iter().flat_map(Value::try_iter).flatten().any(|item| item.kind() != ValueKind::Map) {
        return Err("`tools` must be a list of objects".into());
    }
    let more = row.nested("chat_template_kwargs", ValueKind::Map, "an object")?;
    let more = more.iter().flat_map(message::pairs).map(|(name, value)| (name.to_string(), value));
    let variables =
        Variables::from_iter(tools.map(|list| ("tools".into(), list)).into_iter().chain(more));
    match RESERVED.into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(format!("`chat_template_kwargs` may not set `{name}`").into()),
        None => Ok(Example::Chat { messages, variables }),
    }
}
