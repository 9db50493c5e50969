//! One result, with all the files that go with its weights.

use super::export::{CONFIG, Export, INDEX, shard};
use super::facts::Fact;
use super::place::{Place, Staged};
use super::write_whole;
use crate::tensor_file::write_each;
use crate::{DType, Error, Result, Tensor};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A folder's files but for its weights.
#[derive(Clone, Default)]
pub struct Companions(pub BTreeMap<String, String>);

/// One result. It is made ready before step 1, so that files that move during a long run cannot cost it.
pub struct Output {
    pub place: Place,
    companions: Companions,
    /// For the header of its weights.
    facts: Vec<Fact>,
    encoding: Encoding,
}

/// How weights are stored.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub dtype: DType,
    /// The most in one file of a model's folder, unless one tensor has more.
    pub shard_bytes: u64,
}

impl Default for Encoding {
    fn default() -> Self {
        Self { dtype: DType::F32, shard_bytes: 5_000_000_000 }
    }
}

/// Each tensor's name and shape.
pub type Shapes = BTreeMap<String, Vec<usize>>;
/// Makes a tensor in `f32`, by name.
pub type Read<'a> = &'a mut dyn FnMut(&str) -> Result<Tensor>;

impl Output {
    pub fn file(path: PathBuf, facts: Vec<Fact>) -> Self {
        Self {
            place: Place::File(path),
            companions: Companions::default(),
            facts,
            encoding: Encoding::default(),
        }
    }

    pub fn folder(path: PathBuf, export: Export, companions: Companions, facts: Vec<Fact>) -> Self {
        Self {
            place: Place::Folder(path, export),
            companions,
            facts,
            encoding: Encoding::default(),
        }
    }

    pub fn encoded(mut self, encoding: Encoding) -> Self {
        if let Some(config) = self.companions.0.get_mut(CONFIG)
            && let Ok(mut fields) = serde_json::from_str::<Map<_, _>>(config)
        {
            let name = match encoding.dtype {
                DType::BF16 => "bfloat16",
                DType::F16 => "float16",
                _ => "float32",
            };
            fields.extend(["dtype", "torch_dtype"].map(|key| (key.into(), name.into())));
            *config = format!("{:#}\n", Value::from(fields));
        }
        Self { encoding, ..self }
    }

    pub fn export(&self) -> Option<Export> {
        if let Place::Folder(_, export) = self.place { Some(export) } else { None }
    }

    pub fn key(&self) -> &'static str {
        self.export().map_or("output.weights", Export::key)
    }

    fn weights_file(&self, at: &Path) -> PathBuf {
        self.export().map_or(at.into(), |export| at.join(export.weights_file()))
    }

    /// Every file that it writes.
    pub fn files(&self) -> Vec<PathBuf> {
        let (path, names) = (self.place.path(), self.companions.0.keys());
        // One in a folder of its own would have that made, which then looks like another model's.
        names
            .filter(|name| !name.contains('/'))
            .map(|name| path.join(name))
            .chain([self.weights_file(path)])
            .collect()
    }

    /// Writes it under a spare name, with one tensor in memory at a time.
    pub fn stage(&self, shapes: &Shapes, read: Read) -> Result<Staged> {
        let (shards, dtype) = (self.shards(shapes), self.encoding.dtype);
        let metadata = BTreeMap::from_iter(
            self.facts.iter().map(|(name, value)| (name.to_string(), value.clone())),
        );
        let mut write = |path: &Path, names: &[&String]| {
            let entries = names.iter().map(|&name| (name.clone(), dtype, shapes[name].clone()));
            write_each(
                path,
                entries,
                metadata.clone(),
                names.iter().map(|name| narrowed(name, read(name)?, dtype)),
            )
        };
        self.place.stage(|spare| {
            if let [all] = &shards[..] {
                write(&self.weights_file(spare), all)?;
            } else {
                let mut files = BTreeMap::new();
                for (names, file) in
                    shards.iter().zip((1..).map(|number| shard(number, shards.len())))
                {
                    write(&spare.join(&file), names)?;
                    files.extend(names.iter().map(|name| (name, file.clone())));
                }
                let bytes: u64 = shapes.values().map(|shape| self.bytes(shape)).sum();
                let index = json!({ "metadata": { "total_size": bytes }, "weight_map": files });
                write_whole(&spare.join(INDEX), format!("{index:#}\n").as_bytes())?;
            }
            let mut texts = self.companions.0.iter();
            texts.try_for_each(|(name, text)| write_whole(&spare.join(name), text.as_bytes()))
        })
    }

    fn bytes(&self, shape: &[usize]) -> u64 {
        (self.encoding.dtype.size() * shape.iter().product::<usize>()) as u64
    }

    /// The names in each file.
    fn shards<'a>(&self, shapes: &'a Shapes) -> Vec<Vec<&'a String>> {
        let most =
            if self.export() == Some(Export::Model) { self.encoding.shard_bytes } else { u64::MAX };
        let (mut shards, mut filled) = (vec![Vec::new()], 0);
        for (name, bytes) in shapes.iter().map(|(name, shape)| (name, self.bytes(shape))) {
            if filled > 0 && filled + bytes > most {
                shards.push(Vec::new());
                filled = 0;
            }
            shards.last_mut().expect("there is one").push(name);
            filled += bytes;
        }
        shards
    }
}

fn narrowed(name: &str, tensor: Tensor, dtype: DType) -> Result<Tensor> {
    const LARGEST_F16: f32 = 65504.0;
    match tensor
        .as_slice::<f32>()
        .iter()
        .find(|value| dtype == DType::F16 && value.abs() > LARGEST_F16)
    {
        Some(value) => Err(Error::unfinished(format!(
            "`{name}` holds {value}, which fp16 cannot; save in bf16 or f32"
        ))),
        None => Ok(tensor.into_dtype(dtype)),
    }
}
