//! A checkpoint's files. A part is a safetensors file of flat slices, named `KIND/START/PARAMETER`.

use super::manifest::{Seal, hex};
use super::{Fault, FaultKind, Snapshot, read_fault, write_fault};
use crate::watch::Watch;
use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use sternwheel_kernels::{DType, Tensor};
use xxhash_rust::xxh3::Xxh3Default;

/// Each type with the bits of its exponent, all of which are set if a number is not finite.
const DTYPES: [(DType, Dtype, u32); 3] = [
    (DType::F32, Dtype::F32, 0x7f80_0000),
    (DType::F16, Dtype::F16, 0x7c00),
    (DType::BF16, Dtype::BF16, 0x7f80),
];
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

pub fn write(path: &Path, snapshot: &Snapshot, watch: &Watch) -> Result<Seal, Fault> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for ((kind, start, name), tensor) in &snapshot.pieces {
        let &(_, dtype, exponent) =
            DTYPES.iter().find(|own| own.0 == tensor.dtype()).expect("it is a float");
        let is_non_finite = match dtype {
            Dtype::F32 => bytemuck::cast_slice(tensor.as_bytes())
                .iter()
                .fold(false, |any, bits: &u32| any | (bits & exponent == exponent)),
            _ => bytemuck::cast_slice(tensor.as_bytes())
                .iter()
                .any(|&bits: &u16| u32::from(bits) & exponent == exponent),
        };
        // It must not push a sound checkpoint out.
        if is_non_finite {
            return Err(
                FaultKind::Unwritable.at(path, format!("the {kind} of `{name}` is not finite"))
            );
        }
        let data_offsets = (end, end + tensor.as_bytes().len());
        end = data_offsets.1;
        infos.push((
            format!("{kind}/{start}/{name}"),
            TensorInfo { dtype, shape: vec![tensor.len()], data_offsets },
        ));
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, infos).expect("they are end to end"))
        .expect("it is plain data");
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = (header.len() as u64).to_le_bytes();
    write_file(
        path,
        [&len[..], &header].into_iter().chain(snapshot.pieces.values().map(Tensor::as_bytes)),
        watch,
    )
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
        let mut len = [0; 8];
        self.read(0, &mut len)?;
        let (len, file) = (u64::from_le_bytes(len), self.file.lock());
        let header: Metadata = serde_json::from_reader(BufReader::new((&*file).take(len)))
            .map_err(|cause| damaged(&cause))?;
        if u128::from(len) + 8 + header.data_len() as u128 != u128::from(self.seal.bytes) {
            return Err(damaged(&"it claims another length"));
        }
        let slice = |(key, info): (&str, &TensorInfo)| {
            let (kind, rest) = key.split_once('/')?;
            let ((start, name), &[count]) = (rest.split_once('/')?, &info.shape[..]) else {
                return None;
            };
            let (dtype, offset) = (
                DTYPES.iter().find(|own| own.1 == info.dtype)?.0,
                8 + len + info.data_offsets.0 as u64,
            );
            Some(Slice {
                kind: kind.into(),
                name: name.into(),
                start: start.parse().ok()?,
                len: count,
                dtype,
                offset,
            })
        };
        header
            .tensors()
            .into_iter()
            .map(|(key, info)| {
                slice((&key, info)).ok_or_else(|| damaged(&format!("{key:?} is no slice")))
            })
            .collect()
    }
}
