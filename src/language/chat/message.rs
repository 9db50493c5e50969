//! A conversation's messages, as JSON gives them and as a template is to get them.

use crate::BoxError;
use minijinja::Value;
use minijinja::value::ValueKind;

pub const ASSISTANT: &str = "assistant";
/// The names that reasoning comes under. Templates read the first two.
pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// How reasoning is set off inside a reply's content.
const THOUGHTS: [[&str; 2]; 2] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];
/// OpenAI's key for a tool call, before there could be several.
pub const OLD_CALL: &str = "function_call";
/// The keys by which OpenAI's, Axolotl's and ms-swift's files say whether a reply is to be learned.
const WEIGHTS: [&str; 3] = ["weight", "train", "loss"];

pub fn new(role: &str, content: &str) -> Value {
    Value::from_pairs([("role", role), ("content", content)])
}

/// A key's value, unless it is missing or null.
pub fn field(object: &Value, key: &str) -> Option<Value> {
    object.get_attr(key).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub fn pairs(object: &Value) -> impl Iterator<Item = (Value, Value)> {
    let keys = object.try_iter().into_iter().flatten();
    keys.filter_map(|key| object.get_item(&key).ok().map(|value| (key, value)))
}

/// A copy with a key changed or added.
pub fn with(object: &Value, key: &str, value: impl Into<Value>) -> Value {
    Value::from_pairs(pairs(object).chain([(key.into(), value.into())]))
}

pub fn role(message: &Value) -> String {
    field(message, "role").unwrap_or_default().to_string()
}

pub fn is_reply(message: &Value) -> bool {
    role(message) == ASSISTANT
}

/// Where any reasoning that a reply's content starts with ends.
pub fn end_of_thought(content: &str) -> Option<usize> {
    THOUGHTS.iter().find_map(|[open, close]| {
        let thought = content.split_once(close)?.0;
        (!["", open].contains(&thought.trim())).then_some(thought.len())
    })
}

/// Whether its author wants it learned.
pub fn is_wanted(message: &Value) -> bool {
    WEIGHTS.iter().flat_map(|key| field(message, key)).all(|weight| weight.is_true())
}

/// A copy with one key of each tool call's function changed, where `change` has a new value for it.
pub fn with_calls(
    message: &Value,
    key: &str,
    mut change: impl FnMut(&str) -> Option<Value>,
) -> Value {
    let Some(calls) = field(message, "tool_calls").filter(|calls| calls.kind() == ValueKind::Seq)
    else {
        return message.clone();
    };
    let mut changed = |function: &Value| {
        let value = field(function, key).and_then(|value| change(value.as_str()?));
        value.map_or(function.clone(), |value| with(function, key, value))
    };
    let calls = calls.try_iter().into_iter().flatten().map(|call| match field(&call, "function") {
        Some(function) => with(&call, "function", changed(&function)),
        None => changed(&call),
    });
    with(message, "tool_calls", Value::from_iter(calls))
}

/// Checks a line's list of messages. As in `transformers`, nulls are dropped and reasoning gets its usual names.
pub fn read_all(key: &str, messages: &Value) -> Result<Vec<Value>, BoxError> {
    if messages.kind() != ValueKind::Seq || messages.len() == Some(0) {
        return Err(format!("`{key}` must be a list of at least one message").into());
    }
    let numbered = |(message, number)| {
        read(&message).map_err(|cause| format!("message {number} {cause}").into())
    };
    messages.try_iter()?.zip(1..).map(numbered).collect()
}

/// The text of a content that is a list of nothing but parts of text.
fn joined_text(content: &Value) -> Option<String> {
    let text = |part: Value| {
        field(&part, "type").filter(|kind| kind.as_str() == Some("text"))?;
        Some(field(&part, "text")?.as_str()?.to_owned())
    };
    (content.kind() == ValueKind::Seq && content.is_true()).then_some(())?;
    content.try_iter().ok()?.map(text).collect()
}

fn read(message: &Value) -> Result<Value, String> {
    let text = field(message, "content").and_then(|content| joined_text(&content));
    let message = &text.map_or(message.clone(), |text| with(message, "content", text));
    let is_string = |key| field(message, key).map(|value| value.as_str().is_some());
    // A table gives an empty string for each name that a row does not use.
    let reasoning =
        REASONING.iter().filter_map(|key| field(message, key)).min_by_key(|text| !text.is_true());
    let has_more = reasoning.is_some()
        || ["tool_calls", OLD_CALL].iter().any(|key| field(message, key).is_some());
    let is_result = role(message) == "tool" && field(message, "content").is_some();
    if is_string("role") != Some(true) || !(is_result || is_string("content").unwrap_or(has_more)) {
        return Err("must have the strings `role` and `content`".into());
    }
    if field(message, "tool_calls").is_some_and(|calls| calls.kind() != ValueKind::Seq) {
        return Err("must have a list as its `tool_calls`".into());
    }
    let is_switch =
        |value: &Value| [Value::from(0), 1.into(), false.into(), true.into()].contains(value);
    if let Some(key) =
        WEIGHTS.iter().find(|key| field(message, key).is_some_and(|value| !is_switch(&value)))
    {
        return Err(format!("must have 0 or 1 as its `{key}`"));
    }
    let kept = pairs(message).filter(|(_, value)| !value.is_none());
    let named = |key: &str| reasoning.clone().map(|reasoning| (key.into(), reasoning));
    Ok(Value::from_pairs(named(REASONING[1]).into_iter().chain(kept).chain(named(REASONING[0]))))
}
