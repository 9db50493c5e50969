//! Where a job's samples come from.

use crate::failure::Failure;
use crate::language::{self, Language};
use crate::model::Kind;
use crate::settings::Settings;
use crate::{download, note};
use serde::Deserialize;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use sternwheel::Dataset;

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

pub struct DataSpec {
    /// None leaves it to each file's name.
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
    pub fn read(settings: &mut Settings, kind: Kind) -> Result<Self, Failure> {
        let (format, is_language) =
            (settings.get("data.format")?, matches!(kind, Kind::Language(_)));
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
                mirror: settings.get("data.mirror")?.unwrap_or(download::MNIST_MIRROR.into()),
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
            note(
                "Using the built-in sample of MNIST (LeCun, Cortes and Burges): 6,000 training and 1,000 test digits.",
            );
            note(
                "For the full set, add --set data.dataset=mnist to download it, or --set data.path=FOLDER.",
            );
        }
    }

    pub fn training(&self, language: Option<&Language>) -> Result<Dataset, Failure> {
        match &self.source {
            Source::Sample => Ok(Dataset::mnist_sample().0),
            Source::Missing(message) => Err(Failure::Job(message.clone())),
            Source::Download { mirror } => {
                self.open(&download::mnist(mirror)?, Split::Training, language)
            }
            Source::Path(path) => self.open(path, Split::Training, language),
        }
    }

    pub fn held_out(&self, language: Option<&Language>) -> Result<Option<Dataset>, Failure> {
        match (&self.eval_path, &self.source) {
            (Some(path), _) => self.open(path, Split::HeldOut, language).map(Some),
            (None, Source::Sample) => Ok(Some(Dataset::mnist_sample().1)),
            (None, Source::Download { mirror }) => {
                self.open(&download::mnist(mirror)?, Split::HeldOut, language).map(Some)
            }
            (None, Source::Path(path)) if self.format == Some(Format::Idx) => {
                Ok(Dataset::idx(path, Split::HeldOut.prefix())?)
            }
            (None, Source::Path(_) | Source::Missing(_)) => Ok(None),
        }
    }

    fn open(
        &self,
        path: &Path,
        split: Split,
        language: Option<&Language>,
    ) -> Result<Dataset, Failure> {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let named = if ["jsonl", "ndjson", "json"].iter().any(|own| ending == *own) {
            Format::Jsonl
        } else {
            Format::Text
        };
        let tokenized = |format| language.expect("the formats fit the model").dataset(path, format);
        match self.format.unwrap_or(named) {
            Format::Text => tokenized(language::Format::Text),
            Format::Jsonl => tokenized(language::Format::Jsonl),
            Format::Tensors => Ok(Dataset::tensors(path)?),
            Format::Idx => Dataset::idx(path, split.prefix())?.ok_or_else(|| {
                let (folder, prefix) = (path.display(), split.prefix());
                Failure::Job(format!(
                    "{folder}: it has no {prefix}-images-idx3-ubyte, gzipped or not"
                ))
            }),
        }
    }
}
