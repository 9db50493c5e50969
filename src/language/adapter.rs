//! A folder that `peft` or we have saved LoRA in.

use super::config::Config;
use super::folder::{Folder, Json};
use super::lora::{self, Lora};
use crate::files::export::{ADAPTER, ADAPTER_CONFIG};
use crate::{Error, Result, TensorFile};
use serde_json::json;
use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;

pub struct Adapter {
    pub folder: Folder,
    pub config: Json,
    /// With its rank, alpha and dropout, and no targets.
    lora: Lora,
}

impl Adapter {
    /// A folder that holds none is given back.
    pub fn open(folder: Folder) -> Result<Result<Self, Folder>> {
        let Some(config) = folder.json(ADAPTER_CONFIG)? else { return Ok(Err(folder)) };
        config.only(json!({
            "peft_type": "LORA", "use_rslora": false, "use_dora": false, "rank_pattern": {}, "alpha_pattern": {},
            "layer_replication": null, "alora_invocation_tokens": null, "modules_to_save": [], "bias": "none",
            "lora_bias": false, "trainable_token_indices": null, "target_parameters": [], "use_qalora": false,
        }))?;
        // The other ways of starting also change the base weights.
        if config.value("init_lora_weights").is_some_and(|way| way.is_string() && way != "gaussian")
        {
            return Err(config.unimplemented("init_lora_weights"));
        }
        let lora = Lora::new(config.get("r")?.map_or(8, NonZeroUsize::get))
            .alpha(config.get("lora_alpha")?.unwrap_or(8.0))
            .dropout(config.get("lora_dropout")?.unwrap_or(0.0));
        Ok(Ok(Self { folder, config, lora }))
    }

    /// What it multiplies `B · A` by.
    pub fn scale(&self) -> f32 {
        self.lora.scale()
    }

    pub fn file(&self) -> Result<PathBuf> {
        self.folder.first_of(&[ADAPTER])?.ok_or_else(|| self.folder.lacks(ADAPTER, ""))
    }

    /// Those of the table that it has in place of its base's, if it has one.
    pub fn table_rows(&self, config: &Config) -> Result<Option<usize>> {
        let file = TensorFile::open(self.file()?)?;
        let table =
            file.shapes().find(|(name, _)| name.strip_prefix(lora::PREFIX) == Some(config.table()));
        Ok(table.and_then(|(_, shape)| shape.first().copied()))
    }

    /// The settings with which its training goes on. The inner error is how those that were `given` differ.
    pub fn continued(&self, given: Option<&Lora>, config: &Config) -> Result<Result<Lora, Error>> {
        let file = TensorFile::open(self.file()?)?;
        let names = file.shapes().filter_map(|(name, _)| {
            name.strip_prefix(lora::PREFIX)?.strip_suffix(".lora_A.weight")
        });
        let layers = BTreeSet::from_iter(names.map(String::from));
        let adapts_those = |lora: &Lora| {
            layers == config.dense_layers().filter(|layer| lora.adapts(layer)).collect()
        };
        let ends = BTreeSet::from_iter(layers.iter().filter_map(|layer| layer.rsplit('.').next()));
        let own = Some(self.lora.clone().targets(ends.clone())).filter(adapts_those);
        let own = own.unwrap_or_else(|| self.lora.clone().targets(&layers));
        let given = given.unwrap_or(&own);
        let (name, value) = if given.rank != own.rank {
            ("lora_rank", own.rank.to_string())
        } else if given.alpha.is_some() && given.scale() != own.scale() {
            ("lora_alpha", own.alpha.unwrap_or_default().to_string())
        } else if given.targets.is_some() && !adapts_those(&given.clone().fitted_to(config)?) {
            ("lora_targets", json!(ends).to_string())
        } else {
            return Ok(Ok(Lora { dropout: given.dropout.or(own.dropout), ..own }));
        };
        Ok(Err(Error::setting(
            name,
            format!("to go on from the adapter {}, it must be {value}", self.folder),
        )))
    }
}
