//! A model's weights, outside any trainer.

use crate::{Result, Tensor, tensor_file};
use std::collections::BTreeMap;
use std::path::Path;
use sternwheel_kernels::Shape;

/// Tensors by parameter name, in PyTorch's names and layouts. Two are equal if their bits are.
///
/// ```
/// use sternwheel::{Tensor, Weights};
///
/// let weights = Weights::from_iter([("fc.bias", Tensor::new(&[2], &[0.5f32, 1.0])?)]);
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// weights.save(&path)?;
/// assert_eq!(Weights::load(&path)?, weights);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights(pub(crate) BTreeMap<String, Tensor>);

impl Weights {
    /// Reads a safetensors file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        tensor_file::read(path.as_ref()).map(Self)
    }

    /// Writes a safetensors file, which appears whole or not at all. It makes any folders that are missing.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, BTreeMap::new())
    }

    /// The same with texts in its header, which [`TensorFile::metadata`](crate::TensorFile::metadata) reads.
    pub fn save_with(
        &self,
        path: impl AsRef<Path>,
        metadata: BTreeMap<String, String>,
    ) -> Result<()> {
        tensor_file::write(path.as_ref(), &self.0, metadata)
    }

    /// One parameter's tensor.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Sets one parameter's tensor, and returns any that it replaces.
    pub fn insert(&mut self, name: &str, tensor: Tensor) -> Option<Tensor> {
        self.0.insert(name.into(), tensor)
    }

    /// Each name and tensor, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// The tensors as `f32`, if they are exactly those of a model with these parameters.
    pub(crate) fn fit(
        mut self,
        shapes: &BTreeMap<String, Shape>,
    ) -> Result<BTreeMap<String, Tensor>, String> {
        let stranger = self.0.keys().find(|name| !shapes.contains_key(*name));
        let stranger =
            stranger.map(|name| format!("the model has no parameter `{}`", name.escape_debug()));
        let mut fitted = BTreeMap::new();
        for (name, shape) in shapes {
            let Some(tensor) = self.0.remove(name) else {
                let besides =
                    stranger.map_or(String::new(), |stranger| format!(", and {stranger}"));
                return Err(format!("`{name}` is missing{besides}"));
            };
            fitted.insert(name.clone(), tensor_file::fitted(name, tensor, shape)?);
        }
        stranger.map_or(Ok(fitted), Err)
    }
}

impl IntoIterator for Weights {
    type Item = (String, Tensor);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0).into_iter()
    }
}

impl<Name: Into<String>> FromIterator<(Name, Tensor)> for Weights {
    fn from_iter<I: IntoIterator<Item = (Name, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
    }
}
