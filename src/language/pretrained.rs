//! A model that exists already: its own folder, or an adapter's together with its base's.

use super::adapter::Adapter;
use super::config::Config;
use super::folder::{Folder, Json};
use super::tokenizer::Tokenizer;
use crate::files::export::{CONFIG, TOKENIZER};
use crate::{Checkpoint, Result};
use std::path::Path;
use sternwheel_kernels::expand_home;

pub struct Pretrained {
    pub base: Folder,
    pub adapter: Option<Adapter>,
}

/// The model that an `adapter_config.json` names.
pub fn base_of(adapter: &Json) -> Result<Folder> {
    let (name, revision): (String, Option<String>) =
        (adapter.require("base_model_name_or_path")?, adapter.get("revision")?);
    Folder::open(&name, &expand_home((&name).into()), revision.as_deref())
}

impl Pretrained {
    /// The folder at `path` if there is one, or else the model on the hub that is called `name`.
    pub fn open(name: &str, path: &Path) -> Result<Self> {
        let adapter = match Adapter::open(Folder::open(name, path, None)?)? {
            Ok(adapter) => adapter,
            Err(base) => return Ok(Self { base, adapter: None }),
        };
        let base = base_of(&adapter.config).map_err(|failure| {
            failure.within(format!("the base of the adapter {}", adapter.folder))
        })?;
        Ok(Self { base, adapter: Some(adapter) })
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

    pub fn folders(&self) -> impl Iterator<Item = &Folder> {
        self.adapter.iter().map(|adapter| &adapter.folder).chain([&self.base])
    }
}
