//! The kinds of model that job files can name.

use crate::classifier::{self, Classifier};
use crate::facts::Fact;
use crate::failure::Failure;
use crate::language::{self, Language};
use crate::settings::Settings;
use serde::Deserialize;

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
    Language(Option<language::Kind>),
}

impl Kind {
    pub fn read(settings: &mut Settings) -> Result<Self, Failure> {
        if settings.has("model.pretrained") && !settings.has("model.kind") {
            return Ok(Self::Language(None));
        }
        Ok(match settings.require("model.kind")? {
            Name::MnistCnn => Self::Classifier(classifier::Kind::MnistCnn),
            Name::Mlp => Self::Classifier(classifier::Kind::Mlp),
            Name::EmbeddingMlp => Self::Classifier(classifier::Kind::EmbeddingMlp),
            Name::Gpt2 => Self::Language(Some(language::Kind::Gpt2)),
            Name::Llama => Self::Language(Some(language::Kind::Llama)),
        })
    }
}

pub enum Model {
    Classifier(Classifier),
    Language(Box<Language>),
}

impl Model {
    /// What tells apart models whose parameters have the same shapes.
    pub fn facts(&self) -> Vec<Fact> {
        match self {
            Self::Classifier(classifier) => classifier.facts(),
            Self::Language(language) => language.facts(),
        }
    }

    pub fn language(&self) -> Option<&Language> {
        if let Self::Language(language) = self { Some(language) } else { None }
    }
}
