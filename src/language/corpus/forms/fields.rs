//! A row's values, which are parsed only when a form asks for them.

use super::columns::{Columns, Form, OF_MESSAGES};
use super::python;
use crate::BoxError;
use crate::language::chat::message::{self, ASSISTANT};
use minijinja::Value;
use minijinja::value::ValueKind;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::json;
use serde_json::value::RawValue;
use std::fmt;

/// What pandas calls its index, in a header and in Parquet.
const INDEXES: [&str; 3] = ["", "Unnamed: 0", "__index_level_0__"];
/// What other files call a prompt, and a completion.
const PROMPTS: [&str; 8] =
    ["prompt", "question", "query", "instruction", "problem", "input", "user", "source"];
const COMPLETIONS: [&str; 8] =
    ["completion", "answer", "response", "output", "solution", "reply", "assistant", "target"];
/// ShareGPT's names for roles.
const ROLES: [[&str; 2]; 8] = [
    ["human", "user"],
    ["gpt", ASSISTANT],
    ["chatgpt", ASSISTANT],
    ["bing", ASSISTANT],
    ["bard", ASSISTANT],
    ["model", ASSISTANT],
    ["observation", "tool"],
    ["function_response", "tool"],
];

/// An object's keys and values, in their order and with any repeats.
pub fn pairs(json: &str) -> serde_json::Result<Vec<(String, &RawValue)>> {
    struct Pairs;
    impl<'a> Visitor<'a> for Pairs {
        type Value = Vec<(String, &'a RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| entries.next_entry().transpose()).collect()
        }
    }
    let mut text = serde_json::Deserializer::from_str(json);
    let pairs = text.deserialize_map(Pairs)?;
    text.end().map(|()| pairs)
}

struct Field<'a> {
    key: String,
    ours: Option<&'static str>,
    json: &'a str,
}

/// Those that have not been read yet, but for nulls.
pub struct Fields<'a> {
    fields: Vec<Field<'a>>,
    columns: &'a Columns,
    is_flat: bool,
}

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str, columns: &'a Columns, is_flat: bool) -> Result<Self, String> {
        if !json.starts_with('{') {
            return Err("it must be an object with `text`, with `prompt` and `completion`, or with `messages`".into());
        }
        let pairs = pairs(json).map_err(|cause| {
            format!(
                "it is not one JSON object: {}",
                cause.to_string().replace("line 1 column", "column")
            )
        })?;
        let fields = pairs.into_iter().map(|(key, value)| Field {
            ours: columns.ours(&key),
            key,
            json: value.get(),
        });
        let mut fields = Vec::from_iter(fields);
        // An empty row of a table may still have its id, which is at most a word.
        let is_blank = |field: &Field| field.json == "null" || is_flat && field.json == "\"\"";
        let is_id = |field: &Field| {
            field.ours.is_none() && field.json.len() < 64 && !field.json.contains([' ', '[', '{'])
        };
        let has_form = columns.fit(fields.iter().map(|field| field.key.as_str()));
        if fields.iter().all(|field| is_blank(field) || has_form && is_id(field)) {
            fields.clear();
        }
        fields.retain(|field| {
            field.json != "null" && (field.ours.is_some() || !INDEXES.contains(&&*field.key))
        });
        Ok(Self { fields, columns, is_flat })
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    pub fn unread(self) -> Vec<String> {
        let said = self.fields.into_iter().filter(|field| field.json != "\"\"");
        said.map(|field| field.key.chars().take(64).collect()).collect()
    }

    /// A table has an empty text where a row lacks a key, so those count only if no other form fits.
    pub fn form(&self) -> Result<Form, String> {
        let fitting = |takes_empty: bool| {
            let has = |key| {
                self.fields
                    .iter()
                    .any(|field| field.ours == Some(key) && (takes_empty || field.json != "\"\""))
            };
            self.columns.forms().find(|(_, needed)| needed.iter().all(|&key| has(key)))
        };
        let partly_filled = || {
            let is_filled = |key: &&str| {
                self.fields.iter().any(|field| field.ours == Some(key) && field.json != "\"\"")
            };
            let is_there = |key: &&str| self.fields.iter().any(|field| field.ours == Some(key));
            self.columns
                .forms()
                .find(|(_, needed)| needed.iter().all(is_there) && needed.iter().any(is_filled))
        };
        fitting(false)
            .or_else(partly_filled)
            .or_else(|| fitting(true))
            .map(|form| form.0)
            .ok_or_else(|| self.misfit())
    }

    fn misfit(&self) -> String {
        let keys = self.fields.iter().map(|field| field.key.as_str());
        let shown = keys
            .clone()
            .take(20)
            .map(|key| format!("`{}`", String::from_iter(key.escape_debug().take(64))));
        let shown = Vec::from_iter(shown).join(", ");
        if let Some(name) = self.columns.missing(keys) {
            return format!("it has no `{name}`, which `data.columns` names; its keys are {shown}");
        }
        let advice = self.guess().map_or(String::new(), |names| {
            format!("; set `data.columns = {{ {names} }}` if those are meant")
        });
        format!(
            "its keys are {shown}, but it must have `text`, `prompt` and `completion`, `instruction` and `output`, \
             `messages` or `conversations`{advice}"
        )
    }

    /// The names that would most likely make it fit.
    fn guess(&self) -> Option<String> {
        let plausible = || self.fields.iter().filter(|field| field.key.len() <= 64);
        let texts = Vec::from_iter(
            plausible()
                .filter(|field| field.json.starts_with('"') && field.key.to_lowercase() != "id"),
        );
        let called = |names: [&str; 8]| {
            names
                .iter()
                .find_map(|name| plausible().find(|field| field.key.to_lowercase() == *name))
        };
        let is_chat = |field: &&Field| {
            field.json.trim_start_matches('"').replace(char::is_whitespace, "").starts_with("[{")
        };
        let pair = |[prompt, completion]: [&Field; 2]| {
            format!("prompt = {}, completion = {}", json!(prompt.key), json!(completion.key))
        };
        match (called(PROMPTS), called(COMPLETIONS), plausible().find(is_chat), &texts[..]) {
            (Some(prompt), Some(completion), ..) => Some(pair([prompt, completion])),
            (.., Some(chat), _) => Some(format!("messages = {}", json!(chat.key))),
            (.., &[only]) if only.ours.is_none() => Some(format!("text = {}", json!(only.key))),
            (.., &[prompt, completion, ..]) => Some(pair([prompt, completion])),
            _ => None,
        }
    }

    /// Of several keys that differ only in case, it is the one that is spelled as it was named.
    fn take(&mut self, ours: &str) -> Result<Option<Field<'a>>, String> {
        let mut found =
            Vec::from_iter((0..self.fields.len()).filter(|&at| self.fields[at].ours == Some(ours)));
        if found.len() > 1 {
            found.retain(|&at| self.fields[at].key == self.columns.theirs(ours));
            if found.len() != 1 {
                return Err(format!("it has `{}` twice", self.columns.theirs(ours)));
            }
        }
        Ok(found.pop().map(|at| self.fields.remove(at)))
    }

    /// A reply or an input may be a number, which a table cannot tell from its text.
    pub fn text(&mut self, ours: &str) -> Result<String, String> {
        let Field { key, json, .. } = self.take(ours)?.expect("its form has it");
        match json.chars().next() {
            Some('"') => serde_json::from_str(json).map_err(|cause| format!("`{key}`: {cause}")),
            Some('0'..='9' | '-') if ["completion", "input", "output"].contains(&ours) => {
                Ok(json.into())
            }
            _ => Err(format!("`{key}` must be a string")),
        }
    }

    /// None if it is missing or blank.
    pub fn optional_text(&mut self, ours: &str) -> Result<Option<String>, String> {
        let is_there = self.fields.iter().any(|field| field.ours == Some(ours));
        Ok(is_there.then(|| self.text(ours)).transpose()?.filter(|text| !text.trim().is_empty()))
    }

    /// A list or an object. None if it is empty.
    pub fn nested(
        &mut self,
        ours: &str,
        kind: ValueKind,
        what: &str,
    ) -> Result<Option<Value>, String> {
        let Some(Field { key, json, .. }) = self.take(ours)? else { return Ok(None) };
        match unpacked(json).map_err(|cause| format!("`{key}`: {cause}"))? {
            value if !value.is_true() => Ok(None),
            value if value.kind() == kind => Ok(Some(value)),
            _ => Err(format!("`{key}` must be {what}")),
        }
    }

    /// Whether a key that could be text is a list of messages.
    pub fn has_messages(&self, ours: &str) -> bool {
        let spells_messages = |json: &str| {
            let first = unpacked(json).ok().and_then(|list| list.get_item_by_index(0).ok());
            first.is_some_and(|first| message::field(&self.with_our_keys(first), "role").is_some())
        };
        let mut own = self.fields.iter().filter(|field| field.ours == Some(ours));
        own.any(|Field { json, .. }| {
            json.starts_with('[')
                || self.is_flat && json.starts_with("\"[") && spells_messages(json)
        })
    }

    pub fn messages(&mut self, ours: &str) -> Result<Vec<Value>, BoxError> {
        let Field { key, json, .. } = self.take(ours)?.expect("its form has it");
        let mut list = unpacked(json).map_err(|cause| format!("`{key}`: {cause}"))?;
        list = by_items(&list).unwrap_or(list);
        if list.kind() == ValueKind::Seq {
            list = list.try_iter()?.map(|message| self.with_our_keys(message)).collect();
        }
        message::read_all(&key, &list)
    }

    /// A message with `role` and `content`, from ShareGPT's keys and roles or from the file's own.
    fn with_our_keys(&self, message: Value) -> Value {
        let keys = Vec::from_iter(message::pairs(&message).map(|(key, _)| key.to_string()));
        let find = |name: &str| {
            keys.iter()
                .find(|key| *key == name)
                .or(keys.iter().find(|key| key.eq_ignore_ascii_case(name)))
        };
        let names = OF_MESSAGES.map(|[ours, other]| {
            find(self.columns.theirs(ours)).or(find(other)).map_or(ours, String::as_str)
        });
        let [role, content] = names.map(|key| message::field(&message, key).unwrap_or_default());
        // Under our own keys, other roles may mean something to the template.
        if names == ["role", "content"] && !matches!(role.as_str(), Some("human" | "gpt")) {
            return message;
        }
        let role = ROLES
            .iter()
            .find(|pair| role.as_str() == Some(pair[0]))
            .map_or(role, |pair| pair[1].into());
        let call = content
            .as_str()
            .filter(|_| role.as_str() == Some("function_call"))
            .and_then(python::parse);
        let own = match call {
            Some(call) => {
                let calls =
                    if call.kind() == ValueKind::Seq { call } else { Value::from(vec![call]) };
                let wrap =
                    |call| Value::from_pairs([("type", "function".into()), ("function", call)]);
                let calls = calls.try_iter().into_iter().flatten().map(wrap).collect();
                vec![("role", ASSISTANT.into()), ("content", "".into()), ("tool_calls", calls)]
            }
            None => vec![("role", role), ("content", content)],
        };
        let others = message::pairs(&message)
            .filter(|(key, _)| !names.contains(&key.as_str().unwrap_or_default()));
        Value::from_pairs(
            others.chain(own.into_iter().map(|(key, value): (&str, Value)| (key.into(), value))),
        )
    }
}

/// `datasets` may store a list of objects as an object of lists.
fn by_items(lists: &Value) -> Option<Value> {
    let lists = Vec::from_iter(message::pairs(lists));
    let len = lists.first()?.1.len()?;
    let item = |at| {
        Value::from_pairs(
            lists
                .iter()
                .map(|(key, list)| (key.clone(), list.get_item_by_index(at).unwrap_or_default())),
        )
    };
    let are_alike =
        lists.iter().all(|(_, list)| list.kind() == ValueKind::Seq && list.len() == Some(len));
    are_alike.then(|| (0..len).map(item).collect())
}

/// Tables hold a list or an object, or each item of a list, as a string that spells it.
fn unpacked(json: &str) -> serde_json::Result<Value> {
    let unpack = |value: Value| value.as_str().and_then(python::parse).unwrap_or(value);
    let value = unpack(serde_json::from_str(json)?);
    Ok(if value.kind() == ValueKind::Seq {
        value.try_iter().into_iter().flatten().map(unpack).collect()
    } else {
        value
    })
}
