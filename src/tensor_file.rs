//! Named tensors in safetensors files.

use crate::{DType, Element, Error, Result, Tensor};
use bytemuck::{AnyBitPattern, pod_read_unaligned};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use std::collections::BTreeMap;
use std::error::Error as StdError;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian");

type Fallible<T> = Result<T, Box<dyn StdError>>;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A safetensors file whose tensors are read one at a time.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: Mutex<File>,
    modified: Option<SystemTime>,
    /// Where the header ends.
    start: u64,
    tensors: BTreeMap<String, TensorInfo>,
}

impl TensorFile {
    /// Reads the header, and checks that the file is as long as that says.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|cause| Error::read(path, cause))?;
        let (start, header) = read_header(&file).map_err(|cause| {
            Error::read(path, format!("it is not a whole safetensors file ({cause})"))
        })?;
        let tensors =
            header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        let modified = file.metadata().and_then(|about| about.modified()).ok();
        Ok(Self { path: path.into(), modified, file: Mutex::new(file), start, tensors })
    }

    /// Each tensor's name and shape, in order of name.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, info)| (name.as_str(), &info.shape[..]))
    }

    /// One tensor. `f64` is read as `f32`, and integers of every width as `i64`.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let attempt = || {
            let TensorInfo { dtype, shape, data_offsets: (start, end) } =
                self.tensors.get(name).ok_or("there is no such tensor")?;
            let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(self.start + *start as u64))?;
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(end - start)?;
            file.by_ref().take((end - start) as u64).read_to_end(&mut bytes)?;
            if file.metadata()?.modified().ok() != self.modified {
                return Err("the file has changed since it was opened".into());
            }
            decode(&TensorView::new(*dtype, shape.clone(), &bytes)?)
        };
        attempt()
            .map_err(|cause| Error::read(&self.path, format!("`{}`: {cause}", name.escape_debug())))
    }
}

/// Also returns where it ends.
fn read_header(mut file: &File) -> Fallible<(u64, Metadata)> {
    let mut len = [0; 8];
    file.read_exact(&mut len)?;
    let (len, whole) = (u64::from_le_bytes(len), file.metadata()?.len());
    if len > MAX_HEADER_BYTES.min(whole) {
        return Err(format!("its header claims {len} bytes").into());
    }
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new(file.take(len)))?;
    match u128::from(8 + len) + header.data_len() as u128 {
        claimed if claimed == u128::from(whole) => Ok((8 + len, header)),
        claimed => Err(format!("it has {whole} bytes, and its header claims {claimed}").into()),
    }
}

pub fn read(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let file = TensorFile::open(path)?;
    file.shapes().map(|(name, _)| Ok((name.to_owned(), file.read(name)?))).collect()
}

fn decode(view: &TensorView) -> Fallible<Tensor> {
    let dtype = match view.dtype() {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::I64 => DType::I64,
        Dtype::F64 => return convert(view, |x: f64| x as f32),
        Dtype::BOOL | Dtype::U8 => return convert::<u8, _>(view, i64::from),
        Dtype::I8 => return convert::<i8, _>(view, i64::from),
        Dtype::I16 => return convert::<i16, _>(view, i64::from),
        Dtype::U16 => return convert::<u16, _>(view, i64::from),
        Dtype::I32 => return convert::<i32, _>(view, i64::from),
        Dtype::U32 => return convert::<u32, _>(view, i64::from),
        Dtype::U64 => return convert(view, |x: u64| i64::try_from(x).unwrap_or(i64::MAX)),
        other => return Err(format!("the element type {other} is not supported").into()),
    };
    let mut tensor = Tensor::default();
    tensor.resize(dtype, view.shape())?;
    tensor.as_mut_bytes().copy_from_slice(view.data());
    Ok(tensor)
}

fn convert<From: AnyBitPattern, To: Element>(
    view: &TensorView,
    map: impl Fn(From) -> To,
) -> Fallible<Tensor> {
    let mut tensor = Tensor::default();
    tensor.resize(To::DTYPE, view.shape())?;
    for (value, bytes) in
        tensor.as_mut_slice().iter_mut().zip(view.data().chunks_exact(size_of::<From>()))
    {
        *value = map(pod_read_unaligned(bytes));
    }
    Ok(tensor)
}

/// The file appears whole or not at all.
pub fn write(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let attempt = || -> Fallible<()> {
        let mut views = Vec::new();
        for (name, tensor) in tensors {
            let dtype = match tensor.dtype() {
                DType::F32 => Dtype::F32,
                DType::F16 => Dtype::F16,
                DType::BF16 => Dtype::BF16,
                DType::I64 => Dtype::I64,
                other => return Err(format!("`{name}` is {other}, which the format lacks").into()),
            };
            views.push((name, TensorView::new(dtype, tensor.shape().to_vec(), tensor.as_bytes())?));
        }
        // Through a link, and with the permissions of the file that it replaces or else of any new one.
        let target = path.canonicalize().unwrap_or(path.into());
        let folder = target.parent().unwrap_or(Path::new(""));
        std::fs::create_dir_all(folder)?;
        let draft = tempfile::Builder::new()
            .make_in(folder, |path| File::create_new(path))?
            .into_temp_path();
        let permissions = target.metadata().or(draft.metadata())?.permissions();
        safetensors::serialize_to_file(
            views,
            Some([("format".into(), "pt".into())].into()),
            &draft,
        )?;
        File::options().write(true).open(&draft)?.sync_all()?;
        std::fs::set_permissions(&draft, permissions)?;
        draft.persist(target).map_err(|failure| failure.error)?;
        Ok(())
    };
    attempt().map_err(|cause| Error::Write { path: path.into(), cause: cause.to_string() })
}

/// A tensor of any floating-point type as `f32`, if all of it is finite.
pub fn finite_f32(name: &str, tensor: Tensor) -> Result<Tensor, String> {
    let tensor = match tensor.dtype() {
        DType::F32 => tensor,
        DType::I64 => return Err(format!("`{name}` holds integers, not floats")),
        _ => tensor.cast(DType::F32),
    };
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
