//! A job's model, of whatever kind.

use super::classifier::Classifier;
use crate::files::facts::Fact;
use crate::language::LanguageModel;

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
