//! Data sets.
//!
//! It may import only the plain types.

mod batches;
mod idx;
mod stream;

pub use batches::Batches;
pub(crate) use stream::read_stream;

use crate::{Batch, BoxError, DType, Error, Result, Tensor, tensor_file};
use std::fmt;
use std::path::{Path, PathBuf};

/// The values of one input, for every sample.
enum Values {
    Tensor(Tensor),
    /// Kept as bytes, a quarter the size, and scaled to [-1, 1] as batches are made.
    Pixels(Vec<u8>),
}

struct Column {
    name: String,
    /// The sample is the first axis.
    shape: Vec<usize>,
    values: Values,
    /// The file that it came from, for messages.
    origin: Option<PathBuf>,
}

impl Column {
    fn new(name: &str, tensor: Tensor, origin: Option<&Path>) -> Self {
        let (shape, origin) = (tensor.shape().to_vec(), origin.map(Path::to_owned));
        Self { name: name.into(), shape, values: Values::Tensor(tensor), origin }
    }

    fn dtype(&self) -> DType {
        if let Values::Tensor(tensor) = &self.values { tensor.dtype() } else { DType::F32 }
    }

    fn fault(&self, cause: String) -> Error {
        match &self.origin {
            Some(path) => Error::read(path, cause),
            None => Error::mismatch(cause),
        }
    }
}

/// Samples, at least one, from which [`batches`](Self::batches) are drawn.
///
/// The readers give the inputs `x` (`f32`) or `ids` (`i64`), and `label` (one `i64` per sample).
///
/// ```
/// use sternwheel::{Batch, Dataset, Tensor};
///
/// let squares = Dataset::from_fn(1000, |numbers| {
///     let x = Vec::from_iter(numbers.iter().map(|&n| (n * n) as f32));
///     Ok(Batch::new().with("x", Tensor::new(&[x.len()], &x)?))
/// })?;
/// let first = squares.batches(3).into_iter().next().unwrap()?;
/// assert_eq!(first.get("x").unwrap().to_f32(), [0.0, 1.0, 4.0]);
/// # Ok::<(), sternwheel::Error>(())
/// ```
pub struct Dataset {
    samples: usize,
    /// None if the caller gathers the samples.
    columns: Vec<Column>,
    /// As in [`Batch::with_lengths`].
    lengths: Option<Vec<usize>>,
    gather: Option<Box<Gather>>,
}

type Gather = dyn Fn(&[usize]) -> Result<Batch, BoxError> + Send + Sync;

impl Dataset {
    /// Takes the samples of one large batch, with any lengths.
    pub fn new(mut samples: Batch) -> Result<Self> {
        let names: Vec<String> = samples.iter().map(|(name, _)| name.into()).collect();
        let column =
            |name: &String| Some(Column::new(name, std::mem::take(samples.get_mut(name)?), None));
        let this = Self::from_columns(names.iter().filter_map(column).collect())?;
        match samples.lengths() {
            Some(lengths) if lengths.len() != this.samples => {
                let (samples, lengths) = (this.samples, lengths.len());
                let cause = format!("the batch has {samples} samples, but {lengths} lengths");
                Err(Error::mismatch(cause))
            }
            lengths => Ok(Self { lengths: lengths.map(Vec::from), ..this }),
        }
    }

    /// Samples that need not be in memory. `gather` makes the batch of the samples of some numbers,
    /// on the feeder's thread. Its error ends the run as an [`Error::Mismatch`].
    pub fn from_fn(
        samples: usize,
        gather: impl Fn(&[usize]) -> Result<Batch, BoxError> + Send + Sync + 'static,
    ) -> Result<Self> {
        if samples == 0 {
            return Err(Error::mismatch("there are no samples"));
        }
        Ok(Self { samples, columns: Vec::new(), lengths: None, gather: Some(Box::new(gather)) })
    }

    /// Reads a folder's MNIST-style IDX files, gzipped or not: `PREFIX-images-idx3-ubyte` and
    /// `PREFIX-labels-idx1-ubyte`, where MNIST's prefixes are `train` and `t10k`.
    ///
    /// Images are `[1, height, width]`, with pixels scaled to [-1, 1]. It is `None` if the folder
    /// has neither file.
    pub fn idx(folder: impl AsRef<Path>, prefix: &str) -> Result<Option<Self>> {
        idx::read_folder(folder.as_ref(), prefix)
    }

    /// Reads `label`, and either `x` or `ids`, from a safetensors file.
    pub fn tensors(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut tensors = tensor_file::read(path)?;
        let held = format!("{:?}", tensors.keys().collect::<Vec<_>>());
        let refuse = |cause: String| Error::read(path, cause);
        let wrong_names =
            || refuse(format!("it must hold `label`, and `x` or `ids`, but holds {held}"));
        let (Some(mut label), Some((name, input)), true) =
            (tensors.remove("label"), tensors.pop_first(), tensors.is_empty())
        else {
            return Err(wrong_names());
        };
        match (label.dtype(), label.shape()) {
            (DType::I64, &[len] | &[len, 1]) => {
                label.resize(DType::I64, &[len]).expect("it does not grow")
            }
            (dtype, shape) => {
                return Err(refuse(format!(
                    "`label` is {dtype}{shape:?}, not one integer per sample"
                )));
            }
        }
        let input = match name.as_str() {
            "x" => tensor_file::finite_f32("x", input).map_err(refuse)?,
            "ids" if input.dtype() == DType::I64 => input,
            "ids" => return Err(refuse("`ids` holds floats, not integers".into())),
            _ => return Err(wrong_names()),
        };
        Self::from_columns(vec![
            Column::new(&name, input, Some(path)),
            Column::new("label", label, Some(path)),
        ])
    }

    /// The first 6,000 training and 1,000 test digits of MNIST, which the library carries.
    ///
    /// MNIST is by Yann LeCun, Corinna Cortes and Christopher J. C. Burges.
    pub fn mnist_sample() -> (Self, Self) {
        macro_rules! embedded {
            ($($name:literal),*) => {
                idx::read_pair([$((&include_bytes!(concat!("../../data/mnist-sample/", $name))[..], Path::new($name))),*])
                    .expect("the embedded files are sound")
                    .without_origins()
            };
        }
        (
            embedded!("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
            embedded!("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
        )
    }

    /// So that no message blames a file that the user does not have.
    fn without_origins(mut self) -> Self {
        self.columns.iter_mut().for_each(|column| column.origin = None);
        self
    }

    fn from_columns(columns: Vec<Column>) -> Result<Self> {
        let first = columns.first().ok_or(Error::mismatch("there are no inputs"))?;
        for column @ Column { name, shape, .. } in &columns {
            if shape.is_empty() || shape.contains(&0) {
                return Err(
                    column.fault(format!("`{name}` has shape {shape:?}, which holds no samples"))
                );
            }
            if shape[0] != first.shape[0] {
                let cause = format!(
                    "`{name}` has {} samples, but `{}` has {}",
                    shape[0], first.name, first.shape[0]
                );
                return Err(column.fault(cause));
            }
        }
        Ok(Self { samples: first.shape[0], columns, lengths: None, gather: None })
    }

    /// How many samples there are.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The shape of one sample of an input that is in memory.
    pub fn shape(&self, input: &str) -> Option<&[usize]> {
        self.columns.iter().find(|column| column.name == input).map(|column| &column.shape[1..])
    }

    /// One pass over the samples, in order, in batches of `size`. The last may be short.
    pub fn batches(&self, size: usize) -> Batches<'_> {
        Batches::new(self, size)
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.columns.iter().map(|column| (&column.name, &column.shape)))
            .finish()
    }
}
