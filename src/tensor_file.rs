//! Named tensors in safetensors files.

use crate::{DType, Element, Error, Result, Tensor};
use bytemuck::{AnyBitPattern, pod_read_unaligned};
use safetensors::Dtype;
use safetensors::tensor::{TensorInfo, TensorView};
use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::error::Error as StdError;
use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;
use sternwheel_kernels::{checksum_of, write_whole};
use sternwheel_runtime::checkpoint::header;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

type Fallible<T> = Result<T, Box<dyn StdError>>;

/// A safetensors file whose tensors are read one at a time.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: Mutex<File>,
    modified: Option<SystemTime>,
    /// Where the header ends.
    start: u64,
    tensors: BTreeMap<String, TensorInfo>,
    metadata: HashMap<String, String>,
}

impl TensorFile {
    /// Reads the header, and checks that the file is as long as that says.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
        let (start, header) = header::read(&file).map_err(|cause| {
            Error::read(path, format!("it is not a whole safetensors file ({cause})"))
        })?;
        let tensors =
            header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        let modified = file.metadata().and_then(|about| about.modified()).ok();
        let metadata = header.metadata().clone().unwrap_or_default();
        Ok(Self { path: path.into(), modified, file: Mutex::new(file), start, tensors, metadata })
    }

    /// Each tensor's name and shape, in order of name.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, info)| (name.as_str(), &info.shape[..]))
    }

    /// A tensor's type, if it has the tensor and we have the type.
    #[cfg(feature = "language")]
    pub(crate) fn dtype(&self, name: &str) -> Option<DType> {
        header::dtype(self.tensors.get(name)?.dtype)
    }

    /// A text of the header's, such as one given to [`Weights::save_with`](crate::Weights::save_with).
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// One tensor. `f64` is read as `f32`, and integers of every width as `i64`.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.with_bytes(name, |TensorInfo { dtype, shape, data_offsets: (start, end) }, stored| {
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(end - start)?;
            stored.read_to_end(&mut bytes)?;
            decode(&TensorView::new(*dtype, shape.clone(), &bytes)?)
        })
    }

    /// The XXH3-128 of one tensor's bytes as they are stored, which takes no memory to find.
    pub fn checksum(&self, name: &str) -> Result<u128> {
        self.with_bytes(name, |_, stored| Ok(checksum_of(stored)?))
    }

    fn with_bytes<T>(
        &self,
        name: &str,
        work: impl FnOnce(&TensorInfo, &mut dyn Read) -> Fallible<T>,
    ) -> Result<T> {
        let attempt = || {
            let info = self.tensors.get(name).ok_or("there is no such tensor")?;
            let (start, end) = info.data_offsets;
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(self.start + start as u64))?;
            let result = work(info, &mut (&*file).take((end - start) as u64));
            if file.metadata()?.modified().ok() != self.modified {
                return Err("the file has changed since it was opened".into());
            }
            result
        };
        attempt()
            .map_err(|cause| Error::read(&self.path, format!("`{}`: {cause}", name.escape_debug())))
    }
}

pub fn read(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let file = TensorFile::open(path)?;
    file.shapes().map(|(name, _)| Ok((name.to_owned(), file.read(name)?))).collect()
}

fn decode(view: &TensorView) -> Fallible<Tensor> {
    if let Some(dtype) = header::dtype(view.dtype()) {
        let mut tensor = Tensor::try_zeros(dtype, view.shape())?;
        tensor.as_mut_bytes().copy_from_slice(view.data());
        return Ok(tensor);
    }
    match view.dtype() {
        Dtype::F64 => convert(view, |x: f64| x as f32),
        Dtype::BOOL | Dtype::U8 => convert::<u8, _>(view, i64::from),
        Dtype::I8 => convert::<i8, _>(view, i64::from),
        Dtype::I16 => convert::<i16, _>(view, i64::from),
        Dtype::U16 => convert::<u16, _>(view, i64::from),
        Dtype::I32 => convert::<i32, _>(view, i64::from),
        Dtype::U32 => convert::<u32, _>(view, i64::from),
        Dtype::U64 => convert(view, |x: u64| i64::try_from(x).unwrap_or(i64::MAX)),
        other => Err(format!("the element type {other} is not supported").into()),
    }
}

fn convert<From: AnyBitPattern, To: Element>(
    view: &TensorView,
    map: impl Fn(From) -> To,
) -> Fallible<Tensor> {
    let mut tensor = Tensor::try_zeros(To::DTYPE, view.shape())?;
    for (value, bytes) in
        tensor.as_mut_slice().iter_mut().zip(view.data().chunks_exact(size_of::<From>()))
    {
        *value = map(pod_read_unaligned(bytes));
    }
    Ok(tensor)
}

/// The file appears whole or not at all, and equal contents give equal bytes.
pub fn write(
    path: &Path,
    tensors: &BTreeMap<String, Tensor>,
    metadata: BTreeMap<String, String>,
) -> Result<()> {
    // The widest first, so that each is aligned.
    let mut ordered = Vec::from_iter(tensors);
    ordered.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let entries =
        ordered.iter().map(|&(name, tensor)| (name.clone(), tensor.dtype(), tensor.shape().into()));
    write_each(path, entries, metadata, ordered.iter().map(|pair| Ok(pair.1)))
}

/// The same with one tensor in memory at a time. `entries` has each one's name, type and shape.
pub fn write_each(
    path: &Path,
    entries: impl Iterator<Item = (String, DType, Vec<usize>)>,
    mut metadata: BTreeMap<String, String>,
    tensors: impl Iterator<Item = Result<impl Borrow<Tensor>>>,
) -> Result<()> {
    metadata.insert("format".into(), "pt".into());
    let written = write_whole(path, |file| -> Fallible<()> {
        let mut file = BufWriter::new(file);
        file.write_all(&header::encode(entries, Some(metadata)))?;
        for tensor in tensors {
            file.write_all(tensor?.borrow().as_bytes())?;
        }
        Ok(file.flush()?)
    });
    written.map_err(|cause| {
        cause.downcast().map_or_else(|cause| Error::write(path, cause), |own| *own)
    })
}

/// A tensor of any floating-point type as `f32`, if all of it is finite.
pub fn finite_f32(name: &str, tensor: Tensor) -> Result<Tensor, String> {
    if tensor.dtype() == DType::I64 {
        return Err(format!("`{name}` holds integers, not floats"));
    }
    let tensor = tensor.into_dtype(DType::F32);
    let values = tensor.as_slice::<f32>();
    match values.iter().position(|value| !value.is_finite()) {
        Some(at) => {
            let row = at / (values.len() / tensor.shape().first().unwrap_or(&1));
            Err(format!("`{name}` holds {} in row {row}", values[at]))
        }
        None => Ok(tensor),
    }
}

/// The same, if it also has a parameter's shape.
pub fn fitted(name: &str, tensor: Tensor, shape: &[usize]) -> Result<Tensor, String> {
    if tensor.shape() != shape {
        return Err(format!(
            "`{name}` has shape {:?}, but the model needs {shape:?}",
            tensor.shape()
        ));
    }
    finite_f32(name, tensor)
}
