//! A checkpoint that is open, from which any range of any parameter can be read.

use super::manifest::{ATTACHED, MANIFEST, Manifest, Progress, is_part};
use super::part::{Opened, Slice};
use super::{Contents, Fault, FaultKind, WEIGHT, folder};
use crate::watch::Watch;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use sternwheel_kernels::{DType, Tensor};

/// One step's checkpoint.
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
    files: BTreeMap<String, Opened>,
    /// By kind and parameter, in order, each with its file.
    slices: BTreeMap<(String, String), Vec<(Slice, String)>>,
    /// What is wrong with the newer ones of its folder.
    pub passed_over: Vec<Fault>,
}

/// Tries a folder's checkpoints in turn, passing over the damaged ones. The outer error is the caller's.
pub(super) fn first_sound<E>(
    folder: &Path,
    steps: &[u64],
    mut attempt: impl FnMut(&Path) -> Result<Result<Checkpoint, Fault>, E>,
) -> Result<Result<Checkpoint, Fault>, E> {
    let mut passed_over = Vec::new();
    for &step in steps {
        match attempt(&folder.join(folder::name(step)))? {
            Ok(found) if found.step() != step => passed_over.push(
                FaultKind::Damaged.at(&found.path, format!("it holds step {}", found.step())),
            ),
            Err(fault) if fault.kind == FaultKind::Damaged => passed_over.push(fault),
            result => return Ok(result.map(|found| Checkpoint { passed_over, ..found })),
        }
    }
    Ok(Err(FaultKind::Damaged.at(
        folder,
        match passed_over.first() {
            Some(newest) => format!("none of its checkpoints is sound; of the newest, {newest}"),
            None => "it holds no checkpoint".into(),
        },
    )))
}

/// The first fact that was saved with another value. One that was not saved is no difference.
pub fn facts_difference<'a>(
    facts: &[(&str, String)],
    saved: impl Fn(&str) -> Option<&'a str>,
) -> Option<String> {
    facts.iter().find_map(|(name, here)| {
        let saved = saved(name).filter(|&saved| saved != here)?;
        Some(format!("it was saved with `{name}` {saved}, but here that is {here}"))
    })
}

impl Checkpoint {
    /// Opens and verifies one checkpoint, or the newest sound one of a folder of them.
    pub fn open(path: &Path) -> Result<Self, Fault> {
        let whole = |path: &Path| Self::open_share(path, [0, 1], &Watch::default());
        if Self::is_at(path) {
            return whole(path);
        }
        first_sound(path, &folder::steps(path)?, |path| Ok::<_, Fault>(whole(path)))?
    }

    /// Whether this is one checkpoint's own folder.
    pub fn is_at(path: &Path) -> bool {
        path.join(MANIFEST).exists() && !folder::holds_checkpoints(path)
            || folder::step_of(path).is_some()
    }

    /// Verifies only one rank's share of the files.
    pub(super) fn open_share(
        path: &Path,
        [rank, ranks]: [usize; 2],
        watch: &Watch,
    ) -> Result<Self, Fault> {
        let manifest = Manifest::read(path)?;
        let (mut files, mut slices) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        // All are opened first, since a running job may prune it while they are verified.
        let opened =
            manifest.files.iter().map(|(name, seal)| Opened::new(path.join(name), seal.clone()));
        let opened: Vec<_> = opened.collect::<Result<_, _>>()?;
        for (index, (name, file)) in manifest.files.keys().zip(opened).enumerate() {
            if index % ranks == rank {
                file.verify(watch)?;
            }
            for slice in if is_part(name) { file.slices()? } else { Vec::new() } {
                slices
                    .entry((slice.kind.clone(), slice.name.clone()))
                    .or_default()
                    .push((slice, name.clone()));
            }
            files.insert(name.clone(), file);
        }
        for name in manifest.parameters.keys() {
            slices.entry((WEIGHT.into(), name.clone())).or_default();
        }
        for ((kind, name), parts) in &mut slices {
            parts.sort_by_key(|(slice, _)| slice.start);
            let end = parts
                .iter()
                .try_fold(0, |end, (slice, _)| (slice.start == end).then_some(end + slice.len));
            let len = manifest.parameters.get(name).and_then(|shape| {
                shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis))
            });
            if end.is_none() || end != len {
                return Err(FaultKind::Damaged
                    .at(path, format!("its slices do not make up the {kind} of {name:?}")));
            }
        }
        Ok(Self { path: path.into(), manifest, files, slices, passed_over: Vec::new() })
    }

    fn foreign(&self, cause: String) -> Fault {
        FaultKind::Foreign.at(&self.path, cause)
    }

    /// Its own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The training steps before it.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// What its job said of itself.
    pub fn facts(&self) -> &BTreeMap<String, String> {
        &self.manifest.facts
    }

    /// Each parameter's shape.
    pub fn shapes(&self) -> &BTreeMap<String, Vec<usize>> {
        &self.manifest.parameters
    }

    /// Whether its model has frozen parameters that it does not hold.
    pub fn omits_frozen(&self) -> bool {
        self.manifest.omits_frozen
    }

    pub(crate) fn progress(&self) -> Progress {
        self.manifest.progress.clone()
    }

    /// A file that its job attached, if there is one of that name.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>, Fault> {
        let Some(file) = self.files.get(&format!("{ATTACHED}{name}")) else { return Ok(None) };
        let mut bytes = vec![0; file.seal.bytes as usize];
        file.read(0, &mut bytes).map(|()| Some(bytes))
    }

    /// A whole parameter in `f32`.
    pub fn weight(&self, name: &str) -> Result<Tensor, Fault> {
        let missing = || self.foreign(format!("it has no parameter `{name}`"));
        let shape = self.shapes().get(name).ok_or_else(missing)?;
        let mut tensor = self.read(WEIGHT, name, 0..shape.iter().product())?;
        tensor.resize(DType::F32, shape).expect("it does not grow");
        Ok(tensor)
    }

    /// Some elements, in `f32`, of a tensor that it has.
    pub(crate) fn read(
        &self,
        kind: &str,
        name: &str,
        range: Range<usize>,
    ) -> Result<Tensor, Fault> {
        let refused = |cause| FaultKind::Unreadable.at(&self.path, cause);
        let zeros = |dtype, len| Tensor::try_zeros(dtype, &[len]).map_err(refused);
        let mut result = zeros(DType::F32, range.len())?;
        for (slice, file) in &self.slices[&(kind.into(), name.into())] {
            let (start, end) =
                (slice.start.max(range.start), (slice.start + slice.len).min(range.end));
            if start >= end {
                continue;
            }
            let offset = slice.offset + ((start - slice.start) * slice.dtype.size()) as u64;
            let target = &mut result.as_mut_slice::<f32>()[start - range.start..end - range.start];
            if slice.dtype == DType::F32 {
                self.files[file].read(offset, bytemuck::cast_slice_mut(target))?;
            } else {
                let mut narrow = zeros(slice.dtype, target.len())?;
                self.files[file].read(offset, narrow.as_mut_bytes())?;
                target.copy_from_slice(narrow.cast(DType::F32).as_slice());
            }
        }
        Ok(result)
    }

    /// Refuses it unless it has exactly these parameters, and agrees with each fact that it also states. It
    /// may have left out those that are `at_hand`.
    pub fn check_model(
        &self,
        shapes: &BTreeMap<String, Vec<usize>>,
        facts: &BTreeMap<String, String>,
        at_hand: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        let misfit = |name: &String| match (self.shapes().get(name), shapes.get(name)) {
            (Some(saved), Some(own)) if saved == own => None,
            (Some(saved), Some(own)) => {
                Some(format!("its `{name}` has shape {saved:?}, but the model needs {own:?}"))
            }
            (Some(_), None) => Some(format!("it has `{name}`, which the model lacks")),
            (None, _) if self.omits_frozen() && at_hand.contains(name) => None,
            (None, _) if self.omits_frozen() => Some(format!(
                "it lacks the model's `{name}`, and holds no frozen weights, so it needs the model that it started from"
            )),
            (None, _) => Some(format!("it lacks the model's `{name}`")),
        };
        let facts = Vec::from_iter(facts.iter().map(|(name, value)| (&**name, value.clone())));
        let difference = facts_difference(&facts, |name| Some(self.facts().get(name)?))
            .or_else(|| shapes.keys().chain(self.shapes().keys()).find_map(misfit));
        difference.map_or(Ok(()), |cause| Err(self.foreign(cause)))
    }

    /// The same, and it must have the state of this optimizer for the same parameters.
    pub(super) fn check_job(
        &self,
        contents: &Contents,
        facts: &BTreeMap<String, String>,
        at_hand: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        self.check_model(&contents.shapes, facts, at_hand)?;
        let (rule, kinds, saved) =
            (contents.rule.name(), contents.rule.state(), &self.manifest.optimizer);
        if rule != saved {
            return Err(self.foreign(format!(
                "it has the state of the optimizer {saved}, but here that is {rule}"
            )));
        }
        for (name, kind) in
            contents.shapes.keys().flat_map(|name| kinds.iter().map(move |(kind, _)| (name, kind)))
        {
            let is_trained = contents.trained.contains(name);
            if self.slices.contains_key(&(kind.to_string(), name.clone())) != is_trained {
                let [then, now] =
                    if is_trained { ["frozen", "trained"] } else { ["trained", "frozen"] };
                return Err(self.foreign(format!("`{name}` was {then}, but here it is {now}")));
            }
        }
        Ok(())
    }
}
