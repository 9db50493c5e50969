//! The kinds of model that job files can name.

use crate::Result;
use crate::job::settings::Settings;
use serde::Deserialize;

pub const KEYS: &str = "
    model.kind model.weights";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    MnistCnn,
    Mlp,
    EmbeddingMlp,
    Gpt2,
    Llama,
    /// Whatever `model.pretrained` holds.
    #[serde(skip)]
    Pretrained,
}

impl Kind {
    pub fn read(settings: &mut Settings) -> Result<Self> {
        match settings.has("model.pretrained") && !settings.has("model.kind") {
            true => Ok(Self::Pretrained),
            false => settings.require("model.kind"),
        }
    }

    pub fn is_language(self) -> bool {
        matches!(self, Self::Gpt2 | Self::Llama | Self::Pretrained)
    }
}
