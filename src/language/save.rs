//! Saves a trained model, in each form that is asked for.

use super::export::{self, check_foreign};
use super::lora::is_lora;
use super::{LanguageModel, Stored};
use crate::files::export::Export;
use crate::files::output::{Output, finite_weights};
use crate::files::place::Staged;
use crate::files::writable::check_replaceable;
use crate::train::ranks::first_error;
use crate::{Error, Result, Tensor, Trainer, Weights};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

impl LanguageModel {
    /// Refuses a folder that [`save`](Self::save) would, so that a run need not find that out at its end.
    pub fn check_save(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.result_in(folder.as_ref(), None).map(drop)
    }

    /// Saves a folder that `peft` loads, for LoRA on a whole model. Otherwise it saves one that
    /// `transformers` loads, with any LoRA merged in.
    ///
    /// An earlier result there is kept in a folder inside it, and another tool's model is refused. Under
    /// a launcher, every rank must call it, and rank 0 writes.
    pub fn save(&self, trainer: &mut Trainer, folder: impl AsRef<Path>) -> Result<()> {
        let prepare = || {
            let base = if self.has_lora() { self.weights(None, &self.program(0)?)? } else { None };
            let checksum = base.as_ref().map(Stored::checksum).transpose()?;
            Ok((base, self.result_in(folder.as_ref(), checksum.as_deref())?))
        };
        let prepared = (trainer.rank() == 0).then(prepare).transpose();
        let (base, output) = trainer.refuse_together(prepared)?.unzip();
        let blame = |name: &str| Error::unfinished(format!("the updated `{name}` is not finite"));
        let staged = self.stage(trainer, base.flatten().as_ref(), output.as_slice(), blame)?;
        let saved = staged.into_iter().try_for_each(|staged| staged?.install(None).map(drop));
        first_error(trainer, saved.err())
    }

    fn result_in(&self, folder: &Path, base: Option<&str>) -> Result<Output> {
        let export = if self.has_adapter() { Export::Adapter } else { Export::Model };
        let output = self.output(export, folder, self.has_chats.load(Relaxed), base)?;
        for file in output.files() {
            check_replaceable(&file, &[]).map_err(|cause| Error::write(&file, cause))?;
        }
        check_foreign(&output).map_err(Error::invalid).map(|()| output)
    }

    /// `base` is the checksum of the weights that it started from.
    pub(crate) fn output(
        &self,
        export: Export,
        path: &Path,
        has_chats: bool,
        base: Option<&str>,
    ) -> Result<Output> {
        let facts = if export == Export::Adapter { self.base_facts(base) } else { Vec::new() };
        Ok(Output::folder(path.into(), export, self.companions(export, has_chats)?, facts))
    }

    /// Every rank must call it, with the outputs that it writes. Each of those is tried, whatever becomes of
    /// the others. Frozen weights come from any `base`, since training may have rounded them.
    pub(crate) fn stage(
        &self,
        trainer: &mut Trainer,
        base: Option<&Stored>,
        outputs: &[Output],
        blame: impl Fn(&str) -> Error,
    ) -> Result<Vec<Result<Staged>>> {
        let is_whole = outputs.iter().any(|output| output.export() != Some(Export::Adapter));
        let is_chosen =
            |name: &str| is_whole && base.is_none() || !outputs.is_empty() && is_lora(name);
        // One copy of the weights passes through each form, so that saving needs room for no more.
        let mut weights = BTreeMap::from_iter(finite_weights(trainer, is_chosen, blame)?);
        let stage = |output: &Output| {
            if output.export() == Some(Export::Adapter) {
                return output.stage(&export::adapter(&weights));
            }
            base.map_or(Ok(()), |base| self.add_frozen(base, &mut weights))?;
            let mut whole = std::mem::take(&mut weights);
            if output.export().is_some() {
                whole = export::merged(whole, self.lora_scale());
            }
            let stored = Weights::from_iter(export::transpose_for_files(whole));
            let staged = output.stage(&stored);
            if output.export().is_none() && outputs.len() > 1 {
                weights = export::transpose_for_files(stored.into_iter().collect());
            }
            staged
        };
        Ok(outputs.iter().map(stage).collect())
    }

    fn add_frozen(&self, base: &Stored, weights: &mut BTreeMap<String, Tensor>) -> Result<()> {
        for (name, _) in self.program(0)?.parameters() {
            if !weights.contains_key(name) {
                let tensor = base.read(name).map_err(Error::unfinished)?;
                weights.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
            }
        }
        Ok(())
    }
}
