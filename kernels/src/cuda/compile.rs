//! Compiles our kernels for a GPU, and keeps the result on disk.

use super::Result;
use super::vendor::nvrtc::{Compiled, Nvrtc};
use crate::DType;
use sha2::{Digest, Sha256};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// One program, in which each file sees the ones before it.
macro_rules! source {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!($file)),*)
    };
}

const COMMON: &str = source!(
    "common.cuh",
    "cast.cu",
    "conv.cu",
    "elementwise.cu",
    "layout.cu",
    "pool.cu",
    "reduce.cu",
    "rows.cu",
    "optimizer.cu",
    "scores.cu",
    "wire.cu",
    "normalize.cu",
    "gate.cu",
    "rotary.cu",
    "dropout.cu",
    "attention.cu",
    "head.cu"
);

const FUSED_ATTENTION: &str =
    source!("common.cuh", "dropout.cu", "tensor_cores.cuh", "fused_attention.cu");

/// Kernels that are compiled together, when the first of them is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// Nearly all.
    Common,
    /// For a 16-bit type and a width of heads, which each take seconds to compile.
    FusedAttention(DType, usize),
}

impl Unit {
    fn source(self) -> String {
        match self {
            Self::Common => COMMON.into(),
            Self::FusedAttention(dtype, width) => {
                format!("#define TYPE {dtype:?}\n#define WIDTH {width}\n{FUSED_ATTENTION}")
            }
        }
    }
}

/// These kernels are bound by memory, so fused multiply-adds would only move them off the CPU's bits.
fn options(architecture: u32) -> Vec<String> {
    vec![
        format!("--gpu-architecture=sm_{architecture}"),
        "--std=c++17".into(),
        "--fmad=false".into(),
    ]
}

/// Compiles a unit for a compute capability such as 90, with the assembler's report on each kernel.
/// It needs NVRTC, but no GPU.
pub fn compile_kernels(unit: Unit, architecture: u32) -> Result<Compiled> {
    let options = [options(architecture), vec!["--ptxas-options=--verbose".into()]].concat();
    Nvrtc::load(i32::MAX)?.compile(&unit.source(), &options)
}

pub fn folder() -> Option<PathBuf> {
    Some(crate::cache_folder()?.join("kernels"))
}

/// A file holds the machine code's SHA-256 and then the code. One that is damaged is replaced.
pub fn cached(nvrtc: &Nvrtc, unit: Unit, architecture: u32) -> Result<Vec<u8>> {
    let (source, options) = (unit.source(), options(architecture));
    let key = Sha256::digest(format!("{} {options:?} {source}", nvrtc.found));
    let key: String = key[..12].iter().map(|byte| format!("{byte:02x}")).collect();
    let path = folder().map(|folder| folder.join(format!("sm_{architecture}-{key}")));
    if let Some(stored) = path.as_ref().and_then(|path| std::fs::read(path).ok())
        && let Some((checksum, cubin)) = stored.split_first_chunk::<32>()
        && Sha256::digest(cubin)[..] == *checksum
    {
        return Ok(cubin.to_vec());
    }
    let cubin = nvrtc.compile(&source, &options)?.cubin;
    // Without a cache the next start is a few seconds slower, and no more.
    let _ = path.map(|path| store(&path, &cubin));
    Ok(cubin)
}

fn store(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("it was joined to one");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&Sha256::digest(cubin)[..], cubin].concat())?;
    Ok(file.persist(path).map(drop)?)
}
