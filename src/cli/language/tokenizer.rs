//! Turns text into ids and back, and knows the special tokens around a sample.

use super::chat::Template;
use super::config::Config;
use super::folder::{Folder, Json, read_text};
use crate::failure::{Cause, Failure};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

pub const FILE: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE: &str = "chat_template.jinja";
/// Every file that `transformers` takes a part of a tokenizer from.
pub const FILES: [&str; 5] = [FILE, SETTINGS, SPECIAL_TOKENS, TEMPLATE, "added_tokens.json"];

/// No UTF-8 text has this byte.
const BYTES_END: u32 = 0xff;

#[derive(Clone, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Where it is in its text.
    pub bytes: Range<usize>,
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// Whether each id is a byte, so that no tokenizing is needed.
    is_bytes: bool,
    /// What it puts before a text when special tokens are asked for.
    pub start: Vec<u32>,
    pub end: Option<u32>,
    /// Or else why there is none. That matters only to those who need one.
    pub template: Result<Template, String>,
    /// What to save beside a model, by name.
    pub files: BTreeMap<&'static str, String>,
}

/// A `tokenizer.json` whose ids are the bytes, in the characters that GPT-2 shows them as.
fn bytes_file() -> String {
    let mut unprintable = 0x100..;
    let shown = |byte: u32| match byte {
        0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff => byte,
        _ => unprintable.next().expect("it has no end"),
    };
    let vocabulary: BTreeMap<_, _> =
        (0..256).map(shown).filter_map(char::from_u32).zip(0u32..).collect();
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    json!({ "version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model }).to_string()
}

impl Tokenizer {
    pub fn bytes() -> Self {
        let files = [(FILE, bytes_file())].into();
        let tokenizer = Self::new(files, "the `bytes` tokenizer", None).expect("it is well formed");
        Self { end: Some(BYTES_END), ..tokenizer }
    }

    /// A `tokenizer.json` of any name, with what its folder says of it.
    pub fn read(path: &Path, folder: &Folder, config: Option<&Config>) -> Result<Self, Failure> {
        let mut files = BTreeMap::from([(FILE, read_text(path)?)]);
        for name in [SETTINGS, SPECIAL_TOKENS, TEMPLATE] {
            files.extend(folder.text(name)?.map(|text| (name, text)));
        }
        Self::new(files, &path.display().to_string(), config)
    }

    fn new(
        mut files: BTreeMap<&'static str, String>,
        place: &str,
        config: Option<&Config>,
    ) -> Result<Self, Failure> {
        let refuse = |cause| Failure::Job(format!("{place}: {cause}"));
        let mut inner: tokenizers::Tokenizer = files[FILE].parse().map_err(refuse)?;
        inner.with_padding(None).with_truncation(None).map_err(refuse)?;
        let mut settings = Json::default();
        for name in [SPECIAL_TOKENS, SETTINGS] {
            if let Some(text) = files.get(name) {
                settings.fields.extend(Json::parse(format!("{name} beside {place}"), text)?.fields);
            }
        }
        let special = |key: &str| {
            let token = settings.value(key).filter(|_| key.ends_with("_token"))?;
            Some(token.get("content").unwrap_or(token).as_str()?.to_owned())
        };
        let configured = config.map_or(Ok(vec![]), |config| config.json.ids("eos_token_id"))?;
        let configured = configured
            .into_iter()
            .flat_map(u32::try_from)
            .find(|&id| inner.id_to_token(id).is_some());
        let usual = || {
            ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]
                .iter()
                .find_map(|name| inner.token_to_id(name))
        };
        let end = special("eos_token")
            .and_then(|name| inner.token_to_id(&name))
            .or(configured)
            .or_else(usual);
        let is_bytes = files[FILE] == bytes_file();
        // Naming the end of `bytes` would make a character of Latin-1 stand for it.
        let end_name = end.filter(|_| !is_bytes).and_then(|id| inner.id_to_token(id));

        let mut specials: BTreeMap<_, _> =
            settings.fields.keys().filter_map(|key| Some((key.clone(), special(key)?))).collect();
        specials.extend(end_name.clone().map(|name| ("eos_token".into(), name)));
        let source = files
            .get(TEMPLATE)
            .map(String::as_str)
            .or_else(|| default_template(settings.value("chat_template")?));
        let template = source
            .ok_or(format!("{place} has no chat template"))
            .and_then(|source| Template::new(source, specials));

        let probe = inner.encode("a", true).map_err(refuse)?;
        let marked = probe.get_ids().iter().zip(probe.get_sequence_ids());
        let start =
            marked.take_while(|(_, sequence)| sequence.is_none()).map(|(&id, _)| id).collect();
        // Another tool must find the same end token, whatever kind of model this is saved with.
        if special("eos_token").is_none() {
            let saved = files
                .get(SETTINGS)
                .map_or(r#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#, String::as_str);
            let mut fields = Json::parse(place.into(), saved)?.fields;
            fields.insert("eos_token".into(), json!(end_name));
            files.insert(SETTINGS, format!("{:#}\n", Value::from(fields)));
        }
        Ok(Self { inner, is_bytes, start, end, template, files })
    }

    /// One more than its highest id.
    pub fn vocabulary(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }

    /// With no special tokens but those that the text spells out.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>, Cause> {
        if self.is_bytes {
            return Ok(text
                .bytes()
                .zip(0..)
                .map(|(byte, at)| Token { id: byte.into(), bytes: at..at + 1 })
                .collect());
        }
        let encoding = self.inner.encode(text, false)?;
        let pairs = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(pairs.map(|(&id, &(start, end))| Token { id, bytes: start..end }).collect())
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String, Cause> {
        self.inner.decode(ids, false)
    }
}

/// The template itself, or the one called `default` in a list.
fn default_template(value: &Value) -> Option<&str> {
    let listed =
        || value.as_array()?.iter().find(|own| own["name"] == "default")?["template"].as_str();
    value.as_str().or_else(listed)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// One splits text into words, one takes it whole and marks its start, and one is `bytes`.
    pub fn tokenizers() -> [Tokenizer; 3] {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/language");
        let read = |kind| {
            Tokenizer::read(
                &folders.join(kind).join(FILE),
                &Folder::Local(folders.join(kind)),
                None,
            )
            .unwrap()
        };
        [read("gpt2"), read("llama"), Tokenizer::bytes()]
    }
}
