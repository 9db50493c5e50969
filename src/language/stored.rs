//! A model's weights in Hugging Face's files, read one at a time in the layout that we train in.

use super::adapter::Adapter;
use super::config::Config;
use super::folder::Folder;
use super::lora;
use super::network::HEAD;
use crate::files::export::{INDEX, WEIGHTS};
use crate::files::facts::{self, Fact};
use crate::files::output::Shapes;
use crate::{BoxError, DType, Error, Program, Result, Tensor, TensorError, TensorFile};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

/// Constants that old checkpoints carry.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

/// By our name: the file, and the name in it.
type Tensors = BTreeMap<String, (usize, String)>;

pub struct Stored<'a> {
    config: &'a Config,
    /// For messages.
    place: String,
    files: Vec<TensorFile>,
    tensors: Tensors,
    /// The base's own, if an adapter's factors stay apart from them.
    base: Option<Tensors>,
    /// That of an adapter's factors, if they are merged into the weights as those are read.
    scale: Option<f32>,
    /// Whether it is a whole model in a folder, in place of the pretrained one.
    pub(super) is_result: bool,
}

/// Whether files hold this parameter as `[inputs, outputs]`, as they do GPT-2's dense layers.
pub fn is_transposed(name: &str) -> bool {
    [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"].iter().any(|end| name.ends_with(end))
}

/// A parameter's shape in the files, or from there back to ours.
pub fn as_in_files(name: &str, shape: &[usize]) -> Vec<usize> {
    if is_transposed(name) { shape.iter().rev().copied().collect() } else { shape.into() }
}

/// The new rows are the mean of the others, so that a new token starts neither likely nor strange.
fn grown(table: &Tensor, rows: usize) -> Result<Tensor, TensorError> {
    let (old, width) = (table.as_slice::<f32>(), table.shape()[1]);
    let mut sums = vec![0.0; width];
    for row in old.chunks(width) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += f64::from(*value));
    }
    let mean = sums.iter().map(|sum| (sum / table.shape()[0] as f64) as f32);
    let mut result = Tensor::try_zeros(DType::F32, &[rows, width])?;
    result
        .as_mut_slice()
        .iter_mut()
        .zip(old.iter().copied().chain(mean.cycle()))
        .for_each(|(to, from)| *to = from);
    Ok(result)
}

pub fn transposed(matrix: &Tensor) -> Tensor {
    let &[rows, columns] = matrix.shape() else { return matrix.clone() };
    let mut result = Tensor::zeros(DType::F32, &[columns, rows]);
    let (source, target) = (matrix.as_slice::<f32>(), result.as_mut_slice());
    // In bands, so that the rows being read stay in the cache.
    for first in (0..rows).step_by(16) {
        for column in 0..columns {
            (first..rows.min(first + 16))
                .for_each(|row| target[column * rows + row] = source[row * columns + column]);
        }
    }
    result
}

impl<'a> Stored<'a> {
    fn new(config: &'a Config, place: String) -> Self {
        Self {
            config,
            place,
            files: Vec::new(),
            tensors: BTreeMap::new(),
            base: None,
            scale: None,
            is_result: false,
        }
    }

    fn refuse<T>(&self, cause: impl Display) -> Result<T> {
        Err(Error::invalid(format!("{}: {cause}", self.place)))
    }

    pub fn in_file(config: &'a Config, path: &Path) -> Result<Self> {
        Self::new(config, path.display().to_string()).with_file(path)?.without_tied_head()
    }

    /// From one file, or from the shards of an index.
    pub fn in_folder(config: &'a Config, folder: &Folder) -> Result<Self> {
        let (this, lacks) =
            (Self::new(config, folder.to_string()), |name: &str| folder.lacks(name, ""));
        let first = folder
            .first_of(&[WEIGHTS, INDEX])?
            .ok_or_else(|| lacks("weights in safetensors files"))?;
        if first.ends_with(WEIGHTS) {
            return this.with_file(&first)?.without_tied_head();
        }
        let index: BTreeMap<String, String> =
            folder.json(INDEX)?.unwrap_or_default().require("weight_map")?;
        let files = BTreeSet::from_iter(index.into_values());
        let with_shard = |this: Self, name: &String| {
            this.with_file(&folder.first_of(&[name])?.ok_or_else(|| lacks(name))?)
        };
        files.iter().try_fold(this, with_shard)?.without_tied_head()
    }

    /// Refuses an adapter that says that it was trained on another base.
    pub fn with_adapter(mut self, adapter: &Adapter, merges: bool) -> Result<Self> {
        let (folder, path, scale) = (&adapter.folder, adapter.file()?, adapter.scale());
        let (adapter, mut own) = (TensorFile::open(&path)?, self.config.facts());
        if adapter.metadata(facts::BASE).is_some() {
            own.push((facts::BASE, self.checksum()?));
        }
        if let Some(difference) = facts::difference(&own, |name| adapter.metadata(name)) {
            return Err(Error::invalid(format!(
                "{folder} is no adapter of {}: {difference}",
                self.place
            )));
        }
        let place = format!("{} with the adapter {folder}", self.place);
        let base = (!merges).then(|| self.tensors.clone());
        // It has a table and a head of its own if it has trained them.
        let is_replaced = |name: &str| adapter.dtype(&format!("{}{name}", lora::PREFIX)).is_some();
        self.tensors.retain(|name, _| {
            !([self.config.table(), HEAD].contains(&name.as_str()) && is_replaced(name))
        });
        Self { scale: merges.then_some(scale), base, place, ..self }
            .with_file(&path)?
            .without_tied_head()
    }

    /// Refuses files that say that they are of another model.
    pub fn check(&self, own: &[Fact]) -> Result<()> {
        let difference =
            self.files.iter().find_map(|file| facts::difference(own, |name| file.metadata(name)));
        difference.map_or(Ok(()), |cause| self.refuse(cause))
    }

    /// It does not depend on how the tensors are divided among files, nor on an adapter that stays apart.
    pub fn checksum(&self) -> Result<String> {
        let of_tensor = |(name, (file, stored)): (&String, &(usize, String))| {
            Ok((name.clone(), self.files[*file].checksum(stored)?))
        };
        let scale = self.scale.map(|scale| Ok(("scale".into(), scale.to_bits().into())));
        facts::of_tensors(
            self.base.as_ref().unwrap_or(&self.tensors).iter().map(of_tensor).chain(scale),
        )
    }

    fn with_file(mut self, path: &Path) -> Result<Self> {
        let (file, table) = (TensorFile::open(path)?, self.config.table());
        let body = &table[..=table.find('.').expect("it is inside the body")];
        for (stored, _) in
            file.shapes().filter(|(name, _)| !BUFFERS.iter().any(|end| name.ends_with(end)))
        {
            // A model that was saved without its head has no prefix.
            let name = match stored.strip_prefix(lora::PREFIX).unwrap_or(stored) {
                name if name.starts_with(body) || name == HEAD => name.to_owned(),
                name => format!("{body}{name}"),
            };
            if self.tensors.insert(name, (self.files.len(), stored.into())).is_some() {
                return Err(Error::read(path, format!("`{stored}` is stored twice")));
            }
        }
        self.files.push(file);
        Ok(self)
    }

    /// Makes sure that the files hold a program's parameters and no others. LoRA's may be missing.
    pub fn fitted_to(self, program: &Program) -> Result<Self> {
        let shapes =
            Vec::from_iter(self.files.iter().map(|file| BTreeMap::from_iter(file.shapes())));
        let mut unused: BTreeSet<_> = self.tensors.keys().collect();
        for (name, shape) in program.parameters() {
            let shape = as_in_files(name, &shape);
            match self.tensors.get(name) {
                _ if lora::is_lora(name) && self.scale.is_some() => {}
                None if lora::is_lora(name) => {}
                None => return self.refuse(format!("`{name}` is missing")),
                Some((file, stored)) => {
                    let found = shapes[*file][stored.as_str()];
                    if found != shape && !(self.has_grown(name, found) && found[1..] == shape[1..])
                    {
                        return self.refuse(format!(
                            "`{stored}` has shape {found:?}, but the model needs {shape:?}"
                        ));
                    }
                    unused.remove(&name.to_owned());
                    self.factors(name)
                        .iter()
                        .flatten()
                        .for_each(|factor| _ = unused.remove(factor));
                }
            }
        }
        match unused.first() {
            Some(&name) => {
                self.refuse(format!("the model has no parameter `{}`", self.tensors[name].1))
            }
            None => Ok(self),
        }
    }

    /// A tied weight may be stored under either name, or under both.
    fn without_tied_head(mut self) -> Result<Self> {
        let table = self.config.table();
        if !self.config.is_tied || !self.tensors.contains_key(HEAD) {
            return Ok(self);
        }
        if self.tensors.contains_key(table) && self.raw(table)? != self.raw(HEAD)? {
            return self
                .refuse(format!("`tie_word_embeddings` is on, but `{HEAD}` is not `{table}`"));
        }
        let head = self.tensors.remove(HEAD).expect("it is there");
        self.tensors.entry(table.into()).or_insert(head);
        Ok(self)
    }

    /// Whether this is the table or the head, from before it gained rows for new tokens.
    fn has_grown(&self, name: &str, shape: &[usize]) -> bool {
        [self.config.table(), HEAD].contains(&name)
            && shape.len() == 2
            && self.config.grown_from == Some(shape[0])
    }

    /// Each parameter's name and shape, as we train it.
    pub fn shapes(&self) -> Shapes {
        let stored =
            Vec::from_iter(self.files.iter().map(|file| BTreeMap::from_iter(file.shapes())));
        let shape = |(name, (file, own)): (&String, &(usize, String))| {
            (name.clone(), as_in_files(name, stored[*file][own.as_str()]))
        };
        self.tensors.iter().map(shape).collect()
    }

    /// Whether LoRA is in its weights, or will be as they are read.
    pub fn is_merged(&self) -> bool {
        self.scale.is_some() || self.is_result
    }

    /// The narrowest type that holds every chosen matrix as it is read.
    pub fn dtype_of(&self, is_chosen: impl Fn(&str) -> bool) -> DType {
        let matrices =
            self.shapes().into_iter().filter(|(name, shape)| shape.len() == 2 && is_chosen(name));
        let dtype = |(name, shape): (String, Vec<usize>)| {
            let (file, own) = &self.tensors[&name];
            self.files[*file]
                .dtype(own)
                .filter(|dtype| dtype.is_float() && !self.has_grown(&name, &shape))
        };
        let common = matrices.map(dtype).reduce(|one, other| one.filter(|_| one == other));
        common.flatten().filter(|_| self.scale.is_none()).unwrap_or(DType::F32)
    }

    fn factors(&self, weight: &str) -> Option<[String; 2]> {
        let is_there =
            |names: &[String; 2]| names.iter().all(|name| self.tensors.contains_key(name));
        self.scale.and(lora::factors_of(weight)).filter(is_there)
    }

    fn raw(&self, name: &str) -> Result<Tensor> {
        let (file, stored) = &self.tensors[name];
        match self.files[*file].read(stored)? {
            tensor if tensor.dtype().is_float() => Ok(tensor.into_dtype(DType::F32)),
            _ => self.refuse(format!("`{stored}` holds integers, not floats")),
        }
    }

    /// A parameter in `f32`, if the files have it.
    pub fn read(&self, name: &str) -> Result<Option<Tensor>, BoxError> {
        if !self.tensors.contains_key(name) || lora::is_lora(name) && self.scale.is_some() {
            return Ok(None);
        }
        let mut tensor = self.raw(name)?;
        if is_transposed(name) {
            tensor = transposed(&tensor);
        }
        if self.has_grown(name, tensor.shape()) {
            tensor = grown(&tensor, self.config.vocabulary)?;
        }
        if let Some(([a, b], scale)) = self.factors(name).zip(self.scale) {
            let merged = lora::merge(name, &mut tensor, [&self.raw(&a)?, &self.raw(&b)?], scale);
            merged.map_err(|cause| format!("{}: {cause}", self.place))?;
        }
        // The trainer would find it too, but could not name the file.
        match tensor.as_slice::<f32>().iter().find(|value| !value.is_finite()) {
            Some(value) => Err(format!("{}: `{name}` holds {value}", self.place).into()),
            None => Ok(Some(tensor)),
        }
    }
}
