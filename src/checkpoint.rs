//! Checkpoints: where a trainer keeps them, and reading one without a trainer.

use crate::{Error, Program, Result, Tensor, Weights};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use sternwheel_runtime::checkpoint::{self as runtime, Store};

/// A folder in which a [`Trainer`](crate::Trainer) keeps its checkpoints. All ranks must share it.
///
/// ```
/// use sternwheel::{Builder, Checkpoints, Dataset, Optimizer, Strategy, Trainer};
/// # let folder = tempfile::tempdir()?;
/// # let net = Builder::new();
/// # let logits = net.input("x", &[1, 28, 28]).flatten().linear("output", 10);
/// # let program = net.finish(logits.softmax_cross_entropy(net.labels("label")).mean())?;
/// # let (digits, _) = Dataset::mnist_sample();
///
/// let checkpoints = Checkpoints::new(folder.path()).keep(2).fact("batch size", 64);
/// let mut trainer = Trainer::new(&program, &Optimizer::adam(1e-3), &Strategy::new())?;
/// trainer.resume(&checkpoints)?;
/// while trainer.steps() < 30 {
///     let next = digits.batches(64).shuffled(0).steps(trainer.steps()..trainer.steps() + 10);
///     trainer.train(next, |_| std::ops::ControlFlow::Continue(()))?;
///     trainer.save(&checkpoints)?;
/// }
/// trainer.finish_saving()?;
/// assert_eq!(sternwheel::Checkpoint::open(folder.path())?.step(), 30);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Checkpoints(Store);

impl Checkpoints {
    /// It is made when it is first used, and keeps the newest three.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self(Store {
            folder: folder.into(),
            keep: 3,
            spared: None,
            omitted: BTreeSet::new(),
            facts: BTreeMap::new(),
            attachments: BTreeMap::new(),
        })
    }

    /// How many of the newest to keep, at least 1.
    pub fn keep(self, keep: usize) -> Self {
        Self(Store { keep, ..self.0 })
    }

    /// Something to store that must not change, such as the batch size on which the place in the data
    /// depends. A checkpoint that has another value under this name is not resumed.
    pub fn fact(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        self.0.facts.insert(name.into(), value.to_string());
        self
    }

    /// A file of the caller's to store in each checkpoint, such as its own reader's position. Its name
    /// may have ASCII letters, digits, `.`, `_` and `-`. Rank 0's is the one that is stored.
    pub fn attach(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.0.attachments.insert(name.into(), bytes.as_ref().into());
        self
    }

    /// Also keeps this step's, and leaves out these frozen parameters.
    #[cfg(feature = "job")]
    pub(crate) fn sparing(self, spared: Option<u64>, omitted: BTreeSet<String>) -> Self {
        Self(Store { spared, omitted, ..self.0 })
    }

    /// Whether the folder has no checkpoint, sound or not, so that a job would start afresh.
    pub fn is_empty(&self) -> bool {
        !runtime::holds_checkpoints(&self.0.folder)
    }

    pub(crate) fn store(&self) -> Result<&Store> {
        crate::error::require("keep", self.0.keep, self.0.keep > 0, "at least 1").map(|()| &self.0)
    }
}

/// One step's checkpoint, whose files have been verified.
pub struct Checkpoint(Arc<runtime::Checkpoint>);

impl Checkpoint {
    /// Opens one checkpoint's own folder, or the newest sound checkpoint of a folder of them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(
            runtime::Checkpoint::open(path.as_ref()).map_err(Error::from_checkpoint)?.into(),
        ))
    }

    /// Whether a path is a checkpoint or a folder of them, and not some other kind of weights.
    #[cfg(feature = "language")]
    pub(crate) fn is_at(path: &Path) -> bool {
        path.join("manifest.json").exists() || !Checkpoints::new(path).is_empty()
    }

    /// One step's of a folder of them.
    #[cfg(feature = "job")]
    pub(crate) fn of_step(folder: &Path, step: u64) -> Result<Self> {
        Self::open(folder.join(runtime::folder_name(step)))
    }

    pub(crate) fn new(opened: Arc<runtime::Checkpoint>) -> Self {
        opened
            .passed_over
            .iter()
            .for_each(|fault| tracing::warn!("a damaged checkpoint is passed over: {fault}"));
        Self(opened)
    }

    /// Its own folder.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The training steps before it.
    pub fn step(&self) -> u64 {
        self.0.step()
    }

    /// What is wrong with each newer checkpoint of its folder.
    pub fn passed_over(&self) -> impl Iterator<Item = Error> {
        self.0.passed_over.iter().cloned().map(Error::from_checkpoint)
    }

    /// A value given to [`Checkpoints::fact`].
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.0.facts().get(name).map(String::as_str)
    }

    /// A file given to [`Checkpoints::attach`].
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.0.attachment(name).map_err(Error::from_checkpoint)
    }

    /// Names the first difference, unless it has exactly this program's parameters.
    pub fn check(&self, program: &Program) -> Result<()> {
        self.check_beside(program, &BTreeSet::new())
    }

    /// Whether its job left the frozen weights of a pretrained model out of it.
    pub fn omits_frozen(&self) -> bool {
        self.0.omits_frozen()
    }

    /// The same check, where it may have left these out.
    pub(crate) fn check_beside(&self, program: &Program, at_hand: &BTreeSet<String>) -> Result<()> {
        let shapes = program.parameters().map(|(name, shape)| (name.into(), shape)).collect();
        self.0.check_model(&shapes, &BTreeMap::new(), at_hand).map_err(Error::from_checkpoint)
    }

    /// Each parameter's name and shape, in order of name.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.0.shapes().iter().map(|(name, shape)| (name.as_str(), &shape[..]))
    }

    /// One parameter in `f32`, from its master if it had one.
    pub fn weight(&self, name: &str) -> Result<Tensor> {
        self.0.weight(name).map_err(Error::from_checkpoint)
    }

    /// All of them.
    pub fn weights(&self) -> Result<Weights> {
        self.0.shapes().keys().map(|name| Ok((name, self.weight(name)?))).collect()
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?})", self.path())
    }
}
