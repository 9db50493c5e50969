//! A model that exists already: its own folder, or an adapter's together with its base's.

use super::config::Config;
use super::folder::Folder;
use super::lora;
use super::stored::Stored;
use super::tokenizer::Tokenizer;
use crate::files::export::{ADAPTER_CONFIG, CONFIG, TOKENIZER};
use crate::{Checkpoint, Result};
use std::path::Path;
use sternwheel_kernels::expand_home;

pub struct Pretrained {
    pub base: Folder,
    /// With its scale.
    pub adapter: Option<(Folder, f32)>,
}

impl Pretrained {
    /// The folder at `path` if there is one, or else the model on the hub that is called `name`.
    pub fn open(name: &str, path: &Path) -> Result<Self> {
        let folder = Folder::open(name, path, None)?;
        let Some(adapter) = folder.json(ADAPTER_CONFIG)? else {
            return Ok(Self { base: folder, adapter: None });
        };
        let (name, scale) =
            (adapter.require::<String>("base_model_name_or_path")?, lora::stored_scale(&adapter)?);
        let revision: Option<String> = adapter.get("revision")?;
        let base = Folder::open(&name, &expand_home((&name).into()), revision.as_deref())
            .map_err(|failure| failure.within(format!("the base of the adapter {folder}")))?;
        Ok(Self { base, adapter: Some((folder, scale)) })
    }

    pub fn config(&self) -> Result<Config> {
        let advice = || match self.base.path() {
            path if Checkpoint::is_at(&path) => {
                "; it holds a checkpoint, which `sternwheel export` makes into a model"
            }
            path if path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) => {
                "; it is empty, as a job's `output.model_dir` is until the job has finished"
            }
            _ => "",
        };
        self.base.first_of(&[CONFIG])?;
        Config::read(self.base.json(CONFIG)?.ok_or_else(|| self.base.lacks(CONFIG, advice()))?)
    }

    /// An adapter's own, or else the base's. `advice` follows the news that there is none.
    pub fn tokenizer(&self, config: &Config, advice: &str) -> Result<Tokenizer> {
        for folder in self.folders() {
            if let Some(path) = folder.first_of(&[TOKENIZER])? {
                return Tokenizer::read(&path, folder, Some(config));
            }
        }
        Err(self.base.lacks(TOKENIZER, advice))
    }

    pub fn weights<'a>(&self, config: &'a Config) -> Result<Stored<'a>> {
        let stored = Stored::in_folder(config, &self.base)?;
        self.adapter
            .iter()
            .try_fold(stored, |stored, (folder, scale)| stored.with_adapter(folder, *scale))
    }

    pub fn folders(&self) -> impl Iterator<Item = &Folder> {
        self.adapter.iter().map(|(folder, _)| folder).chain([&self.base])
    }
}
