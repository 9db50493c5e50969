//! The keys that rows may have, under our names or a file's own.

use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy)]
pub enum Form {
    Messages,
    Conversations,
    Completion,
    Instruction,
    Text,
}

/// Each with the keys that it needs. A row takes the first that it has the keys for.
const FORMS: [(Form, &[&str]); 5] = [
    (Form::Messages, &["messages"]),
    (Form::Conversations, &["conversations"]),
    (Form::Completion, &["prompt", "completion"]),
    (Form::Instruction, &["instruction", "output"]),
    (Form::Text, &["text"]),
];
const OPTIONAL: [&str; 5] = ["input", "history", "system", "tools", "chat_template_kwargs"];
/// Those of a message, and what ShareGPT calls them.
pub const OF_MESSAGES: [[&str; 2]; 2] = [["role", "from"], ["content", "value"]];

fn all_ours() -> impl Iterator<Item = &'static str> {
    FORMS.iter().flat_map(|form| form.1).chain(&OPTIONAL).copied()
}

fn is_alike(one: &str, other: &str) -> bool {
    one.trim().to_lowercase() == other.trim().to_lowercase()
}

/// The file's names for ours, where they differ by more than their case.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Columns(BTreeMap<String, String>);

impl TryFrom<BTreeMap<String, String>> for Columns {
    type Error = String;

    fn try_from(names: BTreeMap<String, String>) -> Result<Self, String> {
        let known = Vec::from_iter(all_ours().chain(OF_MESSAGES.map(|pair| pair[0])));
        match names.keys().find(|ours| !known.contains(&ours.as_str())) {
            Some(name) => Err(format!(
                "`{name}` is none of our names, which go on the left, as in {{ prompt = \"question\" }}; they are {}",
                known.join(", ")
            )),
            None => Ok(Self(names)),
        }
    }
}

impl Columns {
    /// What the file calls one of ours.
    pub fn theirs<'a>(&'a self, ours: &'a str) -> &'a str {
        self.0.get(ours).map_or(ours, String::as_str)
    }

    /// Which of ours a file's key is.
    pub fn ours(&self, key: &str) -> Option<&'static str> {
        let matching = all_ours().filter(|ours| is_alike(self.theirs(ours), key));
        matching.min_by_key(|ours| !self.0.contains_key(*ours))
    }

    /// Naming a key of a form rules out the other forms.
    pub fn forms(&self) -> impl Iterator<Item = (Form, &'static [&'static str])> {
        let is_named = |keys: &[&str]| keys.iter().any(|key| self.0.contains_key(*key));
        let has_any = FORMS.iter().any(|form| is_named(form.1));
        FORMS.into_iter().filter(move |form| !has_any || is_named(form.1))
    }

    /// Whether a row with these keys has a form.
    pub fn fit<'a>(&self, keys: impl Iterator<Item = &'a str>) -> bool {
        let present = Vec::from_iter(keys.filter_map(|key| self.ours(key)));
        self.forms().any(|(_, needed)| needed.iter().all(|key| present.contains(key)))
    }

    /// The first of the file's names that was given for a form, and is not among these.
    pub fn missing<'a>(&self, keys: impl Iterator<Item = &'a str> + Clone) -> Option<&str> {
        let mut given = self.forms().flat_map(|form| form.1).filter_map(|ours| self.0.get(*ours));
        given.find(|name| !keys.clone().any(|key| is_alike(name, key))).map(String::as_str)
    }
}
