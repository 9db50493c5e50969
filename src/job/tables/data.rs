//! Where a job's samples come from.

use super::kind::Kind;
use super::mnist;
use crate::files::facts;
use crate::job::settings::Settings;
use crate::language::LanguageModel;
use crate::language::corpus::paths::{self, Split};
use crate::language::corpus::share::Division;
use crate::language::corpus::{self, Corpus, Reading};
use crate::{Dataset, Error, Result};
use serde::Deserialize;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

pub const KEYS: &str = "
    data.format data.path data.eval_path data.dataset data.mirror data.batch_size data.shuffle
    data.eval_share data.columns data.score";

/// Those that only a language model has.
const OF_LANGUAGE: [&str; 6] = [
    "data.seq_len",
    "data.tokenizer",
    "data.chat_template",
    "data.eval_share",
    "data.columns",
    "data.score",
];

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Idx,
    Tensors,
    Text,
    Jsonl,
    Json,
    Csv,
    Tsv,
    Parquet,
}

impl Format {
    fn of_language(self) -> Option<corpus::Format> {
        match self {
            Self::Idx | Self::Tensors => None,
            Self::Text => Some(corpus::Format::Text),
            Self::Jsonl | Self::Json => Some(corpus::Format::Jsonl),
            Self::Csv | Self::Tsv => Some(corpus::Format::Csv),
            Self::Parquet => Some(corpus::Format::Parquet),
        }
    }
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
    /// Only a language model may have several.
    Paths(Vec<PathBuf>),
    /// Only training needs it, so this is the message for then.
    Missing(String),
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
    eval_paths: Option<Vec<PathBuf>>,
    /// Above 0, with the place of its key.
    eval_share: Option<(f64, String)>,
    reading: Reading,
    /// The training files' samples, which a held-out share is of too.
    corpus: OnceLock<Arc<Corpus>>,
    training_files: OnceLock<Vec<PathBuf>>,
    pub batch_size: usize,
    pub shuffle: bool,
}

fn prefix(split: Split) -> &'static str {
    match split {
        Split::Training => "train",
        Split::HeldOut => "t10k",
    }
}

impl DataSpec {
    /// A language model has read its own keys of the table by now.
    pub fn read(settings: &mut Settings, kind: Kind) -> Result<Self> {
        let (format, is_language) = (settings.get("data.format")?, kind.is_language());
        let refuse = |cause| Err(settings.blame("data.format", cause));
        match (format.map(Format::of_language), is_language) {
            (None, false) => return refuse("it is missing"),
            (Some(Some(_)), false) => {
                return refuse("this model reads `idx` or `tensors`");
            }
            (Some(None), true) => {
                return refuse(
                    "a language model reads `text`, `jsonl`, `json`, `csv`, `tsv` or `parquet`",
                );
            }
            _ => {}
        }
        if let Some(key) = OF_LANGUAGE.into_iter().find(|key| !is_language && settings.has(key)) {
            return Err(settings.blame(key, "it has no effect with this `format`"));
        }
        let mut paths = |key| match is_language {
            true => settings.paths(key),
            false => Ok(settings.path(key)?.map(|path| vec![path])),
        };
        let (paths, eval_paths) = (paths("data.path")?, paths("data.eval_path")?);
        let source = match (paths, settings.get("data.dataset")?) {
            (Some(paths), _) => Source::Paths(paths),
            (None, None) if is_language => Source::Missing(format!(
                "{}: it is missing; name a file or a folder of samples, as in --set data.path=FILE",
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
            eval_paths,
            eval_share: settings
                .share("data.eval_share")?
                .filter(|&share| share > 0.0)
                .map(|share| (share, settings.place("data.eval_share"))),
            reading: Reading {
                format: format.and_then(Format::of_language),
                columns: settings.get("data.columns")?.unwrap_or_default(),
                score: settings.get("data.score")?.unwrap_or_default(),
            },
            corpus: OnceLock::new(),
            training_files: OnceLock::new(),
            batch_size: settings.require::<NonZeroUsize>("data.batch_size")?.get(),
            shuffle: settings.get("data.shuffle")?.unwrap_or(true),
        };
        settings.check_used("data", "any `dataset` but `mnist`").map(|()| spec)
    }

    /// MNIST and the sets modelled on it have ten.
    pub fn usual_classes(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(10).filter(|_| self.format == Some(Format::Idx))
    }

    /// The files and folders that the job names, and the files that those stand for.
    pub fn paths(&self) -> Vec<PathBuf> {
        let training = if let Source::Paths(paths) = &self.source { &paths[..] } else { &[] };
        let named = [training, self.eval_paths.as_deref().unwrap_or_default()].concat();
        [paths::all_files(&named), named].concat()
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
        self.samples(Split::Training, language)
            .map(|samples| samples.expect("a job has training samples"))
    }

    pub fn held_out(&self, language: Option<&LanguageModel>) -> Result<Option<Samples>> {
        self.samples(Split::HeldOut, language)
    }

    fn samples(&self, split: Split, language: Option<&LanguageModel>) -> Result<Option<Samples>> {
        let own_paths = self.eval_paths.as_ref().filter(|_| split == Split::HeldOut);
        if let Some(language) = language {
            return self.of_language(split, own_paths, language);
        }
        let path = match (own_paths, &self.source) {
            (Some(paths), _) => paths[0].clone(),
            (_, Source::Sample) => {
                let (training, held_out) = Dataset::mnist_sample();
                return Ok(Some(if split == Split::Training { training } else { held_out }.into()));
            }
            (_, Source::Download { mirror }) => mnist::download(mirror, prefix(split))?,
            (_, Source::Paths(paths)) if split == Split::Training => paths[0].clone(),
            (_, Source::Paths(paths)) if self.format == Some(Format::Idx) => {
                return Ok(Dataset::idx(&paths[0], prefix(split))?.map(Into::into));
            }
            _ => return Ok(None),
        };
        if self.format == Some(Format::Tensors) {
            return Ok(Some(Dataset::tensors(path)?.into()));
        }
        let lacks = || {
            Error::invalid(format!(
                "{}: it has no {}-images-idx3-ubyte, gzipped or not",
                path.display(),
                prefix(split)
            ))
        };
        Dataset::idx(&path, prefix(split))?.map(|set| Some(set.into())).ok_or_else(lacks)
    }

    /// All that a language model's training files hold.
    pub fn training_corpus(&self, language: &LanguageModel) -> Result<Corpus> {
        match &self.source {
            Source::Paths(paths) => {
                let files = paths::files(paths, Split::Training)?;
                Corpus::open(self.training_files.get_or_init(|| files), &self.reading, language)
            }
            Source::Missing(message) => Err(Error::invalid(message.clone())),
            _ => unreachable!("named sets are of images"),
        }
    }

    fn of_language(
        &self,
        split: Split,
        own_paths: Option<&Vec<PathBuf>>,
        language: &LanguageModel,
    ) -> Result<Option<Samples>> {
        let corpus = match (own_paths, self.corpus.get()) {
            (Some(paths), _) => {
                let files =
                    paths::held_out(paths, self.training_files.get().map_or(&[], Vec::as_slice))?;
                Corpus::open(&files, &self.reading, language)?.announced()
            }
            _ if split == Split::HeldOut && self.eval_share.is_none() => return Ok(None),
            (_, Some(corpus)) => corpus.clone(),
            _ => {
                let corpus = self.training_corpus(language)?.announced();
                self.corpus.get_or_init(|| corpus).clone()
            }
        };
        let (all, usual_len, has_chats, checksum) =
            (corpus.samples(), corpus.usual_len(), corpus.has_chats(), Some(corpus.file.checksum));
        let too_few = |place| {
            Error::invalid(format!(
                "{place}: there is only one sample, so none can be held out; set it to 0"
            ))
        };
        let division = self
            .eval_share
            .as_ref()
            .map(|(share, place)| Division::new(all, *share).ok_or_else(|| too_few(place)));
        let dataset = match (division.transpose()?, split) {
            (None, _) => corpus.dataset(language, all, |index| index),
            (Some(own), Split::Training) => {
                corpus.dataset(language, all - own.held_out, move |index| own.training(index))
            }
            (Some(own), Split::HeldOut) => {
                corpus.dataset(language, own.held_out, move |index| own.held_out(index))
            }
        };
        Ok(Some(Samples { dataset: dataset?, usual_len, has_chats, checksum }))
    }
}
