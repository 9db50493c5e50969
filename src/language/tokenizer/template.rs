//! Gives a tokenizer another chat template, and the tokens that that needs.

use super::Tokenizer;
use crate::files::export::{NAMED_TEMPLATES, TEMPLATE, TOKENIZER};
use crate::language::config::Config;
use crate::language::folder::{Folder, read_text};
use crate::{Error, Result};
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use tokenizers::AddedToken;

pub struct ChatTemplate {
    /// For messages.
    place: String,
    /// By the name of the file that each is saved in.
    sources: BTreeMap<String, String>,
    /// What they write that is to be one token.
    markers: Vec<AddedToken>,
}

impl ChatTemplate {
    /// The template in the file at `path`, or else that of the model in that folder or of this name.
    pub fn open(name: &str, path: &Path) -> Result<Self> {
        if path.is_file()
            || path
                .extension()
                .is_some_and(|end| ["jinja", "jinja2", "j2"].iter().any(|own| end == *own))
        {
            return Self::in_file(path);
        }
        let folder = Folder::open(name, path, None)?;
        let file = folder.first_of(&[TOKENIZER])?.ok_or_else(|| folder.lacks(TOKENIZER, ""))?;
        let lender = Tokenizer::read(&file, &folder, None)?;
        let file_of = |name| {
            if name == "default" {
                TEMPLATE.into()
            } else {
                format!("{NAMED_TEMPLATES}/{name}.jinja")
            }
        };
        let sources = BTreeMap::from_iter(
            lender.templates.sources().map(|(name, source)| (file_of(name), source.to_owned())),
        );
        if !sources.contains_key(TEMPLATE) {
            return Err(folder.lacks("chat template", ""));
        }
        // A template may put a marker together, as in `'<|' + role + '|>'`.
        let written =
            [String::from_iter(sources.values().cloned()), lender.templates.sample()].concat();
        let own = [lender.id_of("bos_token"), lender.end];
        let is_marker = |(id, token): &(u32, AddedToken)| {
            let is_spelled = sources.values().any(|source| source.contains(&token.content));
            written.contains(&token.content)
                && !token.content.trim().is_empty()
                && (is_spelled || !own.contains(&Some(*id)))
        };
        let added = BTreeMap::from_iter(lender.inner.get_added_tokens_decoder());
        let markers = added.into_iter().filter(is_marker).map(|pair| pair.1).collect();
        Ok(Self { place: folder.to_string(), sources, markers })
    }

    fn in_file(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let settings = serde_json::from_str::<serde_json::Value>(&text).unwrap_or_default();
        let source = settings["chat_template"].as_str().map_or(text, String::from);
        if !source.contains("messages") {
            return Err(Error::read(
                path,
                "it is no chat template, since it never reads `messages`",
            ));
        }
        let pattern = Regex::new(r"<\|\w+\|>|<(start|end)_of_turn>").expect("it is sound");
        let markers = BTreeSet::from_iter(pattern.find_iter(&source).map(|marker| marker.as_str()));
        let markers = markers.into_iter().map(|text| AddedToken::from(text, true)).collect();
        Ok(Self {
            place: path.display().to_string(),
            sources: [(TEMPLATE.into(), source)].into(),
            markers,
        })
    }
}

impl Tokenizer {
    /// Also returns the template's markers that the model cannot be expected to know.
    pub fn with_template(
        mut self,
        template: ChatTemplate,
        config: Option<&Config>,
    ) -> Result<(Self, Vec<String>)> {
        let ChatTemplate { place, sources, mut markers } = template;
        let known = String::from_iter(self.templates.sources().map(|pair| pair.1))
            + &self.templates.sample();
        let usual = ["bos_token", "eos_token"].map(|name| self.specials.text_of(name));
        markers.retain(|token| {
            !self.is_bytes
                && !known.contains(&token.content)
                && !usual.contains(&Some(&token.content))
        });
        let unknown = Vec::from_iter(markers.iter().map(|token| token.content.clone()));
        let added = self.inner.get_added_tokens_decoder();
        markers.retain(|token| !added.values().any(|own| own.content == token.content));
        if !markers.is_empty() {
            let text = self.inner.add_tokens(markers).and_then(|_| self.inner.to_string(false));
            self.files.insert(
                TOKENIZER.into(),
                text.map_err(|cause| Error::invalid(format!("{place}: {cause}")))?,
            );
        }
        self.files.retain(|name, _| !name.starts_with(NAMED_TEMPLATES));
        self.files.extend(sources);
        let tokenizer = Self { end: self.end, ..Self::new(self.files, &place, config)? };
        tokenizer
            .templates
            .chat(Default::default())
            .map_err(|cause| Error::invalid(format!("{place}: {cause}")))?;
        Ok((tokenizer, unknown))
    }
}
