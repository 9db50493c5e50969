//! What the files beside a `tokenizer.json` add to it, by the rules of `PreTrainedTokenizerFast`.

use crate::Result;
use crate::files::export::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_SETTINGS};
use crate::language::folder::Json;
use serde_json::Value;
use std::collections::BTreeMap;
use tokenizers::AddedToken;

/// In the order in which those that are new get their ids.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct Specials {
    pub settings: Json,
    /// Such as `bos_token`, in order.
    pub named: Vec<(String, AddedToken)>,
    /// Those with ids, in that order. They replace what `tokenizer.json` says of them.
    listed: Vec<AddedToken>,
    /// Those that count only if `tokenizer.json` lacks them, with the named ones in the middle.
    unlisted: [Vec<AddedToken>; 2],
}

/// A text, or an object with the text and how to match it.
fn token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |key| value.get(key).and_then(Value::as_bool);
    let special = is_special || flag("special") == Some(true);
    let [single_word, lstrip, rstrip] =
        ["single_word", "lstrip", "rstrip"].map(|key| flag(key) == Some(true));
    let content = value.get("content").unwrap_or(value).as_str()?.into();
    Some(AddedToken {
        content,
        single_word,
        lstrip,
        rstrip,
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}

impl Specials {
    pub fn read(files: &BTreeMap<String, String>, place: &str) -> Result<Self> {
        let json = |name: &str| match files.get(name) {
            Some(text) => Json::parse(format!("{name} beside {place}"), text),
            None => Ok(Json::default()),
        };
        let (mut settings, mut added) = (json(TOKENIZER_SETTINGS)?, Json::default());
        let extra = |json: &Json| {
            let keys = ["extra_special_tokens", "additional_special_tokens"];
            Vec::from_iter(
                keys.iter()
                    .find_map(|key| json.value(key)?.as_array())
                    .into_iter()
                    .flatten()
                    .cloned(),
            )
        };
        let (mut extras, listed) =
            (extra(&settings), settings.get::<BTreeMap<String, Value>>("added_tokens_decoder")?);
        // That list replaced the two older files.
        if listed.is_none() {
            let older = json(SPECIAL_TOKENS)?;
            if extras.is_empty() || older.value("extra_special_tokens").is_some() {
                extras.extend(extra(&older));
            }
            settings.fields.extend(older.fields);
            added = json(ADDED_TOKENS)?;
        }
        let others = settings
            .fields
            .iter()
            .filter(|(key, _)| key.ends_with("_token") && !USUAL_NAMES.contains(&key.as_str()));
        let tables = ["model_specific_special_tokens", "extra_special_tokens"];
        let others = others
            .chain(tables.iter().filter_map(|key| settings.value(key)?.as_object()).flatten());
        let usual = USUAL_NAMES.iter().filter_map(|&name| settings.fields.get_key_value(name));
        let named = Vec::from_iter(
            usual
                .chain(others)
                .filter_map(|(name, value)| Some((name.clone(), token(value, true)?))),
        );
        let extras = Vec::from_iter(extras.iter().filter_map(|extra| token(extra, true)));

        let is_named = |text: &str| named.iter().any(|pair| pair.1.content == text);
        let mut listed = Vec::from_iter(listed.into_iter().flatten());
        listed.sort_by_key(|(id, _)| id.parse::<u64>().ok());
        let listed = listed.iter().filter_map(|(_, value)| token(value, false));
        let listed = listed
            .map(|token| AddedToken { special: token.special || is_named(&token.content), ..token })
            .collect();
        let mut added = Vec::from_iter(added.fields);
        added.sort_by_key(|(_, id)| id.as_u64());
        let is_special =
            |text: &str| is_named(text) || extras.iter().any(|token| token.content == text);
        let added =
            added.iter().map(|(text, _)| AddedToken::from(text, is_special(text))).collect();
        Ok(Self { settings, named, listed, unlisted: [added, extras] })
    }

    pub fn text_of(&self, name: &str) -> Option<&str> {
        Some(&self.named.iter().rfind(|pair| pair.0 == name)?.1.content)
    }

    pub fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let known = tokenizer.get_added_tokens_decoder().into_values();
        let mut known = BTreeMap::from_iter(known.map(|token| (token.content.clone(), token)));
        let mut new = Vec::from_iter(
            self.listed.iter().filter(|token| known.get(&token.content) != Some(token)).cloned(),
        );
        known.extend(new.iter().map(|token| (token.content.clone(), token.clone())));
        let [before, after] = &self.unlisted;
        for token in before.iter().chain(self.named.iter().map(|pair| &pair.1)).chain(after) {
            if known.insert(token.content.clone(), token.clone()).is_none() {
                new.push(token.clone());
            }
        }
        tokenizer.set_encode_special_tokens(
            self.settings.value("split_special_tokens") == Some(&true.into()),
        );
        tokenizer.add_tokens(new).map(drop)
    }
}
