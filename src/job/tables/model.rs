//! The kinds of model that job files can name.

use super::classifier::{self, Classifier};
use crate::Result;
use crate::files::facts::Fact;
use crate::job::settings::Settings;
use crate::language::{LanguageModel, config};
use serde::Deserialize;

pub const KEYS: &str = "
    model.kind model.weights";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Name {
    MnistCnn,
    Mlp,
    EmbeddingMlp,
    Gpt2,
    Llama,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Classifier(classifier::Kind),
    /// None leaves it to the pretrained model.
    Language(Option<config::Kind>),
}

impl Kind {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        if settings.has("model.pretrained") && !settings.has("model.kind") {
            return Ok(Self::Language(None));
        }
        Ok(match settings.require("model.kind")? {
            Name::MnistCnn => Self::Classifier(classifier::Kind::MnistCnn),
            Name::Mlp => Self::Classifier(classifier::Kind::Mlp),
            Name::EmbeddingMlp => Self::Classifier(classifier::Kind::EmbeddingMlp),
            Name::Gpt2 => Self::Language(Some(config::Kind::Gpt2)),
            Name::Llama => Self::Language(Some(config::Kind::Llama)),
        })
    }
}

pub enum Model {
    Classifier(Classifier),
    Language(Box<LanguageModel>),
}

impl Model {
    /// What tells apart models whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<Fact> {
        match self {
            Self::Classifier(classifier) => classifier.facts(),
            Self::Language(language) => language.facts(),
        }
    }

    pub fn has_lora(&self) -> bool {
        self.language().is_some_and(LanguageModel::has_lora)
    }

    pub fn language(&self) -> Option<&LanguageModel> {
        if let Self::Language(language) = self { Some(language) } else { None }
    }
}
