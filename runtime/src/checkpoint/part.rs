//! A checkpoint's files. A part is a safetensors file of flat slices, named `KIND/START/PARAMETER`.

use super::manifest::{Seal, hex};
use super::{Fault, FaultKind, Snapshot, header, read_fault, write_fault};
use crate::watch::Watch;
use parking_lot::Mutex;
use safetensors::tensor::TensorInfo;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use sternwheel_kernels::{DType, Tensor};
use xxhash_rust::xxh3::Xxh3Default;

/// Small enough to stay in the cache between the checksum and the write.
const STRETCH: usize = 1 << 18;

/// Writes a new file, and returns once it is on the disk.
pub fn write_file<'a>(
    path: &Path,
    runs: impl IntoIterator<Item = &'a [u8]>,
    watch: &Watch,
) -> Result<Seal, Fault> {
    let attempt = || {
        let (mut file, mut checksum, mut bytes) =
            (BufWriter::new(File::create_new(path)?), Xxh3Default::new(), 0);
        for stretch in runs.into_iter().flat_map(|run| run.chunks(STRETCH)) {
            checksum.update(stretch);
            file.write_all(stretch)?;
            bytes += stretch.len() as u64;
            watch.beat().map_err(|_| io::Error::other("the job has ended"))?;
        }
        file.into_inner()?.sync_all()?;
        Ok(Seal { bytes, xxh3_128: hex(checksum.digest128()) })
    };
    attempt().map_err(write_fault(path))
}

/// All the bits of an exponent are set if a number is not finite.
fn is_finite(tensor: &Tensor) -> bool {
    let narrow = |exponent: u16| {
        bytemuck::cast_slice(tensor.as_bytes()).iter().all(|bits: &u16| bits & exponent != exponent)
    };
    match tensor.dtype() {
        DType::F16 => narrow(0x7c00),
        DType::BF16 => narrow(0x7f80),
        // With no early exit, it is vectorised.
        _ => tensor.as_slice::<f32>().iter().fold(true, |all, value| all & value.is_finite()),
    }
}

pub fn write(
    path: &Path,
    Snapshot { pieces, .. }: &Snapshot,
    watch: &Watch,
) -> Result<Seal, Fault> {
    // It must not push a sound checkpoint out.
    if let Some(((kind, _, name), _)) = pieces.iter().find(|(_, tensor)| !is_finite(tensor)) {
        return Err(FaultKind::Unwritable.at(path, format!("the {kind} of `{name}` is not finite")));
    }
    let slices = pieces.iter().map(|((kind, start, name), tensor)| {
        (format!("{kind}/{start}/{name}"), tensor.dtype(), vec![tensor.len()])
    });
    let header = header::encode(slices, None);
    write_file(path, [&header[..]].into_iter().chain(pieces.values().map(Tensor::as_bytes)), watch)
}

/// Where one slice of a parameter is.
pub struct Slice {
    pub kind: String,
    pub name: String,
    pub start: usize,
    pub len: usize,
    pub dtype: DType,
    pub offset: u64,
}

/// It stays readable if a running job prunes its checkpoint.
pub struct Opened {
    pub path: PathBuf,
    file: Mutex<File>,
    pub seal: Seal,
}

impl Opened {
    pub fn new(path: PathBuf, seal: Seal) -> Result<Self, Fault> {
        // Opening a pipe would block, so the length comes first.
        let about = path.metadata().map_err(read_fault(&path))?;
        if !about.is_file() || about.len() != seal.bytes {
            let cause = format!("it has {} bytes, but {} were written", about.len(), seal.bytes);
            return Err(FaultKind::Damaged.at(&path, cause));
        }
        let file = File::open(&path).map_err(read_fault(&path))?.into();
        Ok(Self { path, file, seal })
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(offset))
            .and_then(|_| file.read_exact(bytes))
            .map_err(read_fault(&self.path))
    }

    pub fn verify(&self, watch: &Watch) -> Result<(), Fault> {
        let (mut checksum, mut buffer) = (Xxh3Default::new(), vec![0; STRETCH]);
        for offset in (0..self.seal.bytes).step_by(STRETCH) {
            let stretch = &mut buffer[..(self.seal.bytes - offset).min(STRETCH as u64) as usize];
            self.read(offset, stretch)?;
            checksum.update(stretch);
            watch.beat().map_err(|_| FaultKind::Unreadable.at(&self.path, "the job has ended"))?;
        }
        let is_sound = hex(checksum.digest128()) == self.seal.xxh3_128;
        if is_sound {
            Ok(())
        } else {
            Err(FaultKind::Damaged.at(&self.path, "it does not match its checksum"))
        }
    }

    pub fn slices(&self) -> Result<Vec<Slice>, Fault> {
        let damaged = |cause: &dyn std::fmt::Display| {
            FaultKind::Damaged.at(&self.path, format!("its header is damaged: {cause}"))
        };
        let (header_end, header) =
            header::read(&self.file.lock()).map_err(|cause| damaged(&cause))?;
        let slice = |key: &str, info: &TensorInfo| {
            let (kind, rest) = key.split_once('/')?;
            let ((start, name), &[len]) = (rest.split_once('/')?, &info.shape[..]) else {
                return None;
            };
            let dtype = header::dtype(info.dtype).filter(|dtype| dtype.is_float())?;
            let (start, offset) = (start.parse().ok()?, header_end + info.data_offsets.0 as u64);
            Some(Slice { kind: kind.into(), name: name.into(), start, len, dtype, offset })
        };
        let checked = |(key, info): (String, _)| {
            slice(&key, info).ok_or_else(|| damaged(&format!("{key:?} is no slice")))
        };
        header.tensors().into_iter().map(checked).collect()
    }
}
