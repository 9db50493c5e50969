//! Writes a language model's checkpoint as a model or an adapter, with no job and no trainer.

use super::config::Config;
use super::folder::{Folder, Json};
use super::pretrained::base_of;
use super::save::Trained;
use super::{LORA_SCALE, Stored};
use crate::files::export::{ADAPTER_CONFIG, CONFIG, Export, GENERATION_CONFIG};
use crate::files::facts;
use crate::files::output::{Companions, Encoding, Output};
use crate::files::place::Staged;
use crate::{Checkpoint, Error, Result};
use std::path::Path;

/// `base` is where the model that it started from is now, if it has moved. `check` may refuse the place.
pub fn stage(
    checkpoint: &Checkpoint,
    mut files: Companions,
    (path, export, encoding): (&Path, Export, Encoding),
    base: Option<&Path>,
    check: impl FnOnce(&Output) -> Result<()>,
) -> Result<Staged> {
    let refuse = |cause: &str| Error::read(checkpoint.path(), cause);
    let json = |name: &str| {
        let text = files.0.get(name).ok_or_else(|| refuse(&format!("it has no {name}")))?;
        Json::parse(format!("{}: {name}", checkpoint.path().display()), text)
    };
    let scale = checkpoint.fact(LORA_SCALE).map(str::parse).transpose();
    let scale = scale.map_err(|cause| refuse(&format!("`{LORA_SCALE}`: {cause}")))?;
    let trained = Trained {
        shapes: checkpoint.parameters().map(|(name, shape)| (name.into(), shape.into())).collect(),
        scale,
    };
    if !checkpoint.omits_frozen() && (export == Export::Adapter || base.is_some()) {
        return Err(refuse("it holds a whole model, and no adapter of a pretrained one"));
    }
    let (config, checksum) = (Config::read(json(CONFIG)?)?, checkpoint.fact(facts::BASE));
    let mut adapter = checkpoint.omits_frozen().then(|| json(ADAPTER_CONFIG)).transpose()?;
    if let Some((adapter, base)) = adapter.as_mut().zip(base) {
        let whole = base.canonicalize().map_err(|cause| Error::read(base, cause))?;
        adapter.fields.insert("base_model_name_or_path".into(), whole.display().to_string().into());
        adapter.fields.insert("revision".into(), ().into());
    }
    let stored =
        adapter.as_ref().filter(|_| export == Export::Model || base.is_some()).map(|adapter| {
            let advice =
                "the model that the checkpoint started from, whose folder `--base` can name";
            let folder: Folder = base_of(adapter).map_err(|failure| failure.within(advice))?;
            let stored = Stored::in_folder(&config, &folder)?;
            match checksum == Some(&stored.checksum()?) {
                true => Ok(stored),
                false => {
                    Err(refuse(&format!("it was trained on other weights than those in {folder}")))
                }
            }
        });
    let stored = stored.transpose()?;
    let mut facts = Vec::new();
    if let Some(adapter) = adapter.filter(|_| export == Export::Adapter) {
        files.0.retain(|name, _| ![CONFIG, GENERATION_CONFIG].contains(&name.as_str()));
        files.0.insert(
            ADAPTER_CONFIG.into(),
            format!("{:#}\n", serde_json::Value::from(adapter.fields)),
        );
        facts.extend(
            config.facts().into_iter().chain(checksum.map(|sum| (facts::BASE, sum.into()))),
        );
    } else {
        files.0.remove(ADAPTER_CONFIG);
    }
    let output = Output::folder(path.into(), export, files, facts).encoded(encoding);
    check(&output)?;
    trained.stage(&output, stored.as_ref(), &mut |name| checkpoint.weight(name))
}
