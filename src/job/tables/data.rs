//! Where a job's samples come from.

use super::kind::Kind;
use super::mnist;
use crate::files::facts;
use crate::job::settings::Settings;
use crate::language::LanguageModel;
use crate::language::corpus::{Corpus, format};
use crate::{Dataset, Error, Result};
use serde::Deserialize;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

pub const KEYS: &str = "
    data.format data.path data.eval_path data.dataset data.mirror data.batch_size data.shuffle";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Idx,
    Tensors,
    Text,
    Jsonl,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Named {
    MnistSample,
    Mnist,
}

enum Source {
    Sample,
    Download {
        mirror: String,
    },
    Path(PathBuf),
    /// Only training needs it, so this is the message for then.
    Missing(String),
}

/// One of a job's two sets of samples.
#[derive(Clone, Copy)]
enum Split {
    Training,
    HeldOut,
}

/// One of a job's sets, with what it takes to tell it from another and to plan for it.
pub struct Samples {
    pub dataset: Dataset,
    /// The positions that a sample has, on average.
    pub usual_len: usize,
    pub has_chats: bool,
    /// If it came free with the tokens.
    checksum: Option<u128>,
}

impl From<Dataset> for Samples {
    fn from(dataset: Dataset) -> Self {
        Self { dataset, usual_len: 1, has_chats: false, checksum: None }
    }
}

impl Samples {
    pub fn checksum(&self) -> Result<String> {
        self.checksum
            .map_or_else(|| facts::of_samples(&self.dataset), |sum| Ok(facts::checksum(sum)))
    }
}

pub struct DataSpec {
    /// None leaves it to each file.
    format: Option<Format>,
    source: Source,
    eval_path: Option<PathBuf>,
    pub batch_size: usize,
    pub shuffle: bool,
}

impl Split {
    fn prefix(self) -> &'static str {
        match self {
            Self::Training => "train",
            Self::HeldOut => "t10k",
        }
    }
}

impl DataSpec {
    /// A language model has read its own keys of the table by now.
    pub fn read(settings: &mut Settings, kind: Kind) -> Result<Self> {
        let (format, is_language) = (settings.get("data.format")?, kind.is_language());
        let refuse = |cause| Err(settings.blame("data.format", cause));
        match (format, is_language) {
            (None, false) => return refuse("it is missing"),
            (Some(Format::Text | Format::Jsonl), false) => {
                return refuse("this model reads `idx` or `tensors`");
            }
            (Some(Format::Idx | Format::Tensors), true) => {
                return refuse("a language model reads `text` or `jsonl`");
            }
            _ => {}
        }
        if let Some(key) = ["data.seq_len", "data.tokenizer"]
            .into_iter()
            .find(|key| !is_language && settings.has(key))
        {
            return Err(settings.blame(key, "it has no effect with this `format`"));
        }
        let source = match (settings.path("data.path")?, settings.get("data.dataset")?) {
            (Some(path), _) => Source::Path(path),
            (None, None) if is_language => Source::Missing(format!(
                "{}: it is missing; name a text or JSONL file, as in --set data.path=FILE",
                settings.place("data.path")
            )),
            (None, None) => return Err(settings.blame("data.path", "it is missing")),
            (None, Some(_)) if format != Some(Format::Idx) => {
                return Err(settings.blame(
                    "data.dataset",
                    "it is in the `idx` format; for another, set `data.path`",
                ));
            }
            (None, Some(Named::MnistSample)) => Source::Sample,
            (None, Some(Named::Mnist)) => Source::Download {
                mirror: settings.get("data.mirror")?.unwrap_or(mnist::MNIST_MIRROR.into()),
            },
        };
        let spec = Self {
            format,
            source,
            eval_path: settings.path("data.eval_path")?,
            batch_size: settings.require::<NonZeroUsize>("data.batch_size")?.get(),
            shuffle: settings.get("data.shuffle")?.unwrap_or(true),
        };
        settings.check_used("data", "any `dataset` but `mnist`").map(|()| spec)
    }

    /// MNIST and the sets modelled on it have ten.
    pub fn usual_classes(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(10).filter(|_| self.format == Some(Format::Idx))
    }

    /// The files and folders that the job names.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let path = if let Source::Path(path) = &self.source { Some(path) } else { None };
        path.into_iter().chain(&self.eval_path).map(PathBuf::as_path)
    }

    /// Says so if the samples are not the set that their name suggests.
    pub fn announce(&self) {
        if matches!(self.source, Source::Sample) {
            tracing::info!(
                "Using the built-in sample of MNIST (LeCun, Cortes and Burges): 6,000 training and 1,000 test digits."
            );
            tracing::info!(
                "For the full set, add --set data.dataset=mnist to download it, or --set data.path=FOLDER."
            );
        }
    }

    pub fn training(&self, language: Option<&LanguageModel>) -> Result<Samples> {
        match &self.source {
            Source::Sample => Ok(Dataset::mnist_sample().0.into()),
            Source::Missing(message) => Err(Error::invalid(message.clone())),
            Source::Download { mirror } => self.open(
                &mnist::download(mirror, Split::Training.prefix())?,
                Split::Training,
                language,
            ),
            Source::Path(path) => self.open(path, Split::Training, language),
        }
    }

    pub fn held_out(&self, language: Option<&LanguageModel>) -> Result<Option<Samples>> {
        match (&self.eval_path, &self.source) {
            (Some(path), _) => self.open(path, Split::HeldOut, language).map(Some),
            (None, Source::Sample) => Ok(Some(Dataset::mnist_sample().1.into())),
            (None, Source::Download { mirror }) => self
                .open(&mnist::download(mirror, Split::HeldOut.prefix())?, Split::HeldOut, language)
                .map(Some),
            (None, Source::Path(path)) if self.format == Some(Format::Idx) => {
                Ok(Dataset::idx(path, Split::HeldOut.prefix())?.map(Into::into))
            }
            (None, Source::Path(_) | Source::Missing(_)) => Ok(None),
        }
    }

    /// The path of a language model's training data.
    pub fn training_path(&self) -> Result<&Path> {
        match &self.source {
            Source::Path(path) => Ok(path),
            Source::Missing(message) => Err(Error::invalid(message.clone())),
            _ => unreachable!("named sets are of images"),
        }
    }

    pub fn corpus(&self, path: &Path, language: &LanguageModel) -> Result<Corpus> {
        let given = |given| {
            if given == Format::Text { format::Format::Text } else { format::Format::Jsonl }
        };
        Corpus::open(path, self.format.map(given), language)
    }

    fn open(&self, path: &Path, split: Split, language: Option<&LanguageModel>) -> Result<Samples> {
        if let Some(language) = language {
            let corpus = self.corpus(path, language)?;
            let (usual_len, has_chats) = (corpus.usual_len(), corpus.has_chats());
            let checksum = Some(corpus.file.checksum);
            return Ok(Samples {
                dataset: corpus.into_dataset(language)?,
                usual_len,
                has_chats,
                checksum,
            });
        }
        if self.format == Some(Format::Tensors) {
            return Ok(Dataset::tensors(path)?.into());
        }
        Dataset::idx(path, split.prefix())?.map(Into::into).ok_or_else(|| {
            let (folder, prefix) = (path.display(), split.prefix());
            Error::invalid(format!(
                "{folder}: it has no {prefix}-images-idx3-ubyte, gzipped or not"
            ))
        })
    }
}
