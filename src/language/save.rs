//! Saves a trained model, in each form that is asked for.

use super::export::check_foreign;
use super::lora::{PREFIX, factors_of, is_lora, merge};
use super::stored::{as_in_files, is_transposed, transposed};
use super::{LanguageModel, Stored};
use crate::files::export::Export;
use crate::files::gather::gathering;
use crate::files::output::{Output, Read, Shapes};
use crate::files::place::Staged;
use crate::files::writable::check_replaceable;
use crate::train::ranks::first_error;
use crate::{Error, Result, Trainer};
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
        let (trained, base) =
            (self.trained(base.as_ref().is_some_and(Option::is_some))?, base.flatten());
        let stage = |read: Read| output.map(|output| trained.stage(&output, base.as_ref(), read));
        let staged = gathering(trainer, &trained.shapes, blame, stage)?;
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

    /// What a result takes from training. With a base, frozen weights come from that, since training may have
    /// rounded them.
    pub(crate) fn trained(&self, has_base: bool) -> Result<Trained> {
        let program = self.program(0)?;
        let own = program.parameters().filter(|(name, _)| !(has_base && self.is_frozen(name)));
        Ok(Trained {
            shapes: own.map(|(name, shape)| (name.into(), shape)).collect(),
            scale: self.lora_scale(),
        })
    }
}

/// Some of a model's parameters, or all.
pub struct Trained {
    pub shapes: Shapes,
    /// That of its LoRA.
    pub scale: Option<f32>,
}

impl Trained {
    /// Writes a result in the layout of `transformers` and `peft`. `read` gives these parameters, and `base`
    /// any others.
    pub fn stage(&self, output: &Output, base: Option<&Stored>, read: Read) -> Result<Staged> {
        if output.export() == Some(Export::Adapter) {
            let shapes =
                self.shapes.iter().map(|(name, shape)| (format!("{PREFIX}{name}"), shape.clone()));
            return output.stage(&shapes.collect(), &mut |name| read(&name[PREFIX.len()..]));
        }
        let scale = self.scale.filter(|_| output.export().is_some());
        let frozen = base
            .map(Stored::shapes)
            .unwrap_or_default()
            .into_iter()
            .filter(|(name, _)| !is_lora(name));
        let all = frozen
            .chain(self.shapes.clone())
            .filter(|(name, _)| !(scale.is_some() && is_lora(name)));
        let shapes = all.map(|(name, shape)| (name.clone(), as_in_files(&name, &shape))).collect();
        output.stage(&shapes, &mut |name| {
            let factors =
                factors_of(name).filter(|[a, _]| scale.is_some() && self.shapes.contains_key(a));
            let factors =
                factors.map(|[a, b]| Ok::<_, Error>([read(&a)?, read(&b)?])).transpose()?;
            let mut tensor = match base.filter(|_| !self.shapes.contains_key(name)) {
                Some(base) => {
                    base.read(name).map_err(Error::unfinished)?.expect("it has that shape")
                }
                None => read(name)?,
            };
            if let Some(([a, b], scale)) = factors.zip(scale) {
                merge(name, &mut tensor, [&a, &b], scale).map_err(Error::unfinished)?;
            }
            Ok(if is_transposed(name) { transposed(&tensor) } else { tensor })
        })
    }
}
