//! Turns text into ids and back, and knows the special tokens around a sample.
//!
//! It may import `chat`, `config` and `folder`.

mod specials;
mod template;

pub use template::ChatTemplate;

use super::chat::Templates;
use super::config::Config;
use super::folder::{Folder, Json, read_text};
use crate::files::export::{
    NAMED_TEMPLATES, TEMPLATE, TOKENIZER, TOKENIZER_FILES, TOKENIZER_SETTINGS,
};
use crate::files::facts::{self, Fact};
use crate::{BoxError, Error, Result};
use serde_json::{Value, json};
use specials::Specials;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use tokenizers::AddedToken;
use xxhash_rust::xxh3::xxh3_128_with_seed;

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
    specials: Specials,
    /// What it puts before a text when special tokens are asked for.
    pub start: Vec<u32>,
    pub end: Option<u32>,
    /// How a text spells that token, if one can.
    pub end_text: Option<String>,
    pub templates: Templates,
    /// One more than the highest id: of `tokenizer.json` alone, and with what the other files add.
    pub vocabulary: [usize; 2],
    /// What to save beside a model, by name.
    pub files: BTreeMap<String, String>,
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
        let files = [(TOKENIZER.into(), bytes_file())].into();
        let tokenizer = Self::new(files, "the `bytes` tokenizer", None).expect("it is well formed");
        Self { end: Some(BYTES_END), ..tokenizer }
    }

    /// A `tokenizer.json` of any name, with what its folder says of it.
    pub fn read(path: &Path, folder: &Folder, config: Option<&Config>) -> Result<Self> {
        let mut files = BTreeMap::from([(TOKENIZER.to_owned(), read_text(path)?)]);
        let mut names = Vec::from_iter(TOKENIZER_FILES[1..].iter().map(|&name| name.to_owned()));
        if folder.file(TEMPLATE)?.is_some() || matches!(folder, Folder::Local(_)) {
            names.extend(folder.list(NAMED_TEMPLATES, "tool_use.jinja"));
        }
        for name in names.into_iter().filter(|name| !name.contains('/') || name.ends_with(".jinja"))
        {
            files.extend(folder.text(&name)?.map(|text| (name, text)));
        }
        Self::new(files, &path.display().to_string(), config)
    }

    fn new(
        mut files: BTreeMap<String, String>,
        place: &str,
        config: Option<&Config>,
    ) -> Result<Self> {
        let refuse = |cause| Error::invalid(format!("{place}: {cause}"));
        let mut inner: tokenizers::Tokenizer = files[TOKENIZER].parse().map_err(refuse)?;
        inner.with_padding(None).with_truncation(None).map_err(refuse)?;
        let (is_bytes, mut specials) =
            (files[TOKENIZER] == bytes_file(), Specials::read(&files, place)?);
        let configured = config.map_or(Ok(vec![]), |config| config.json.ids("eos_token_id"))?;
        let mut configured = configured.into_iter().flat_map(u32::try_from);
        let usual = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"];
        let mut end = configured.find(|&id| inner.id_to_token(id).is_some());
        end = end.or_else(|| usual.iter().find_map(|name| inner.token_to_id(name)));
        // Another tool must find the same end token, whatever kind of model this is saved with.
        if specials.text_of("eos_token").is_none() {
            // Naming the end of `bytes` would make a character of Latin-1 stand for it.
            let text = end.filter(|_| !is_bytes).and_then(|id| inner.id_to_token(id));
            let saved = files
                .get(TOKENIZER_SETTINGS)
                .map_or(r#"{"tokenizer_class": "PreTrainedTokenizerFast"}"#, String::as_str);
            let mut fields = Json::parse(place.into(), saved)?.fields;
            fields.insert("eos_token".into(), json!(text));
            files.insert(TOKENIZER_SETTINGS.into(), format!("{:#}\n", Value::from(fields)));
            specials
                .named
                .extend(text.map(|text| ("eos_token".into(), AddedToken::from(text, true))));
        }

        let own = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        specials.add_to(&mut inner).map_err(refuse)?;
        let added = inner.get_added_tokens_decoder().into_keys().map(|id| id as usize + 1);
        let end_text = specials.text_of("eos_token").map(String::from);
        let named = specials
            .named
            .iter()
            .map(|(name, token)| (name.clone(), token.content.as_str().into()));
        let probe = inner.encode("a", true).map_err(refuse)?;
        let marked = probe.get_ids().iter().zip(probe.get_sequence_ids());
        Ok(Self {
            is_bytes: is_bytes && added.len() == 0,
            vocabulary: [own, added.fold(own, usize::max)],
            start: marked
                .take_while(|(_, sequence)| sequence.is_none())
                .map(|(&id, _)| id)
                .collect(),
            end: end_text.as_ref().map_or(end, |text| inner.token_to_id(text)),
            templates: Templates::new(
                template_sources(&files, &specials.settings),
                named.collect(),
                place,
            ),
            end_text,
            inner,
            specials,
            files,
        })
    }

    /// What each id stands for. All else about a tokenizer shows in the tokens of the data.
    pub fn fact(&self) -> Fact {
        let tokens = self.inner.get_vocab(true).into_iter();
        let hashes = tokens.map(|(text, id)| xxh3_128_with_seed(text.as_bytes(), id.into()));
        ("the tokenizer's vocabulary", facts::checksum(hashes.fold(0, u128::wrapping_add)))
    }

    /// The id of a special token such as `bos_token`.
    pub fn id_of(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.specials.text_of(name)?)
    }

    /// The token with which its chat template ends a reply, if that is one of the added ones.
    pub fn turn_end(&self) -> Option<u32> {
        let tokens = self.encode(&self.templates.chat(BTreeMap::new()).ok()?.ending()?).ok()?;
        let is_blank = |id: &u32| self.decode(&[*id]).is_ok_and(|text| text.trim().is_empty());
        let last = tokens.iter().map(|token| token.id).rfind(|id| !is_blank(id));
        last.filter(|id| self.inner.get_added_tokens_decoder().contains_key(id))
    }

    /// A whole text, with the special tokens that go around one unless it has its start token already.
    pub fn encode_alone(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        if self.is_bytes {
            return Ok(text.bytes().map(u32::from).collect());
        }
        let has_start = self.specials.text_of("bos_token").is_some_and(|bos| text.starts_with(bos));
        Ok(self.inner.encode_fast(text, !has_start)?.get_ids().into())
    }

    /// With no special tokens but those that the text spells out.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>, BoxError> {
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

    pub fn decode(&self, ids: &[u32]) -> Result<String, BoxError> {
        self.inner.decode(ids, false)
    }
}

/// By name: those in files of their own, or else those in the settings.
fn template_sources(files: &BTreeMap<String, String>, settings: &Json) -> BTreeMap<String, String> {
    let name_of = |file: &'_ str| match file {
        TEMPLATE => Some("default".to_owned()),
        _ => Some(file.split_once('/')?.1.strip_suffix(".jinja")?.into()),
    };
    let own = BTreeMap::from_iter(
        files.iter().filter_map(|(file, text)| Some((name_of(file)?, text.clone()))),
    );
    let pair =
        |name: &Value, source: &Value| Some((name.as_str()?.into(), source.as_str()?.into()));
    match settings.value("chat_template").filter(|_| own.is_empty()) {
        Some(Value::Array(listed)) => {
            listed.iter().filter_map(|entry| pair(&entry["name"], &entry["template"])).collect()
        }
        Some(Value::Object(named)) => {
            named.iter().filter_map(|(name, text)| pair(&json!(name), text)).collect()
        }
        Some(source) => pair(&json!("default"), source).into_iter().collect(),
        None => own,
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// One splits text into words, one takes it whole and marks its start, and one is `bytes`.
    pub fn tokenizers() -> [Tokenizer; 3] {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/language");
        let read = |kind| {
            Tokenizer::read(
                &folders.join(kind).join(TOKENIZER),
                &Folder::Local(folders.join(kind)),
                None,
            )
            .unwrap()
        };
        [read("gpt2"), read("llama"), Tokenizer::bytes()]
    }
}
