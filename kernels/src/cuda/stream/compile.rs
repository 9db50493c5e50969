//! Compiles our kernels for a GPU, and keeps the result on disk.

use super::Result;
use super::tiling::Tiling;
use super::vendor::nvrtc::{Compiled, Nvrtc};
use crate::{DType, read_cached, write_cached};
use std::path::PathBuf;
use xxhash_rust::xxh3::xxh3_128;

/// One program, in which each file sees the ones before it.
macro_rules! source {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../", $file))),*)
    };
}

const COMMON: &str = source!(
    "common.cuh",
    "octets.cuh",
    "cast.cu",
    "columns.cu",
    "elementwise.cu",
    "conv.cu",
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
    "cached_attention.cu",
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
            Self::Common => super::formula::source() + COMMON,
            Self::FusedAttention(dtype, width) => {
                let tilings = Tiling::of(width).expect("heads of this width are fused");
                let named = tilings.iter().zip(["ATTEND", "QUERIES", "KEYS"]);
                let sizes = String::from_iter(named.map(|(tiling, name)| tiling.source(name)));
                format!("#define TYPE {dtype:?}\n#define WIDTH {width}\n{sizes}{FUSED_ATTENTION}")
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
        // A generic lambda cannot be marked `__device__`.
        "--device-as-default-execution-space".into(),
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

/// Machine code that is damaged is made again.
pub fn cached(nvrtc: &Nvrtc, unit: Unit, architecture: u32) -> Result<Vec<u8>> {
    let (source, options) = (unit.source(), options(architecture));
    let key = xxh3_128(format!("{} {options:?} {source}", nvrtc.found).as_bytes());
    let path = folder().map(|folder| folder.join(format!("sm_{architecture}-{key:032x}")));
    if let Some(cubin) = path.as_deref().and_then(read_cached) {
        return Ok(cubin);
    }
    let cubin = nvrtc.compile(&source, &options)?.cubin;
    // Without a cache the next start is a few seconds slower, and no more.
    let _ = path.map(|path| write_cached(&path, &cubin));
    Ok(cubin)
}
