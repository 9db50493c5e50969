//! Conversion between element types.

use super::{Buffer, Cuda, Result};
use crate::DType::I64;
use crate::nf4;

pub fn convert(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    assert_eq!(x.len, y.len);
    let (len, singly) = (y.len, cuda.thread_each(y.len));
    match (x.dtype, y.dtype) {
        _ if len == 0 => Ok(()),
        (from, to) if from == to => {
            cuda.log.count(2 * y.bytes(), 0);
            cuda.log.note("copy")?;
            cuda.stream.copy(x.address, y.address, y.bytes())
        }
        (I64, _) => cuda.run(c"cast_from_integers", singly, &[&x.address, &y, &len]),
        (_, I64) => cuda.run(c"cast_to_integers", singly, &[&x, &y.address, &len]),
        _ => pad(cuda, x, y),
    }
}

/// Converts floats, and fills the rest of `y` with zeros.
pub fn pad(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    cuda.run(c"cast_floats", cuda.thread_per_quad(y.len), &[&x, &y, &x.len, &y.len])
}

/// Converts a weight, whose words are four-bit codes if they are no floats.
pub fn widen(cuda: &mut Cuda, x: Buffer, y: Buffer) -> Result {
    if x.dtype != I64 {
        return convert(cuda, x, y);
    }
    let codes = x.pointer(I64, nf4::words(y.len));
    let scales = codes + nf4::scales_start(x.bytes()) as u64;
    cuda.run(
        c"decode_nf4",
        cuda.thread_per_quad(y.len),
        &[&codes, &scales, &y, &y.len, &nf4::LEVELS],
    )
}

pub fn zero(cuda: &mut Cuda, y: Buffer) -> Result {
    if y.len == 0 {
        return Ok(());
    }
    cuda.log.count(y.bytes(), 0);
    cuda.log.note("zero")?;
    cuda.stream.zero(y.address, y.bytes())
}
