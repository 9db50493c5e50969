//! Any number of buffers and a note, which travel as one value.
//!
//! On the wire they are words: the length of the header, the note's bytes and each part's, and then the
//! note. Each part follows on a cache line of its own.

use crate::{DType, Error, Lent, Result, Tensor};
use sternwheel_kernels::Device;

const WORD: usize = DType::I64.size();

/// What was sent as a [bundle](crate::Signature::sends_bundle).
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Bundle {
    /// Bytes on the host, such as the parts' types and shapes.
    pub note: Vec<u8>,
    /// Bytes on the section's device. They stay as they are until its last action on the microbatch.
    pub parts: Vec<Lent>,
}

/// Where each part starts, and then where the last ends.
fn offsets(header_words: usize, sizes: &[usize]) -> Option<Vec<usize>> {
    let mut offsets = vec![header_words.checked_mul(WORD)?.next_multiple_of(Tensor::ALIGNMENT)];
    for size in sizes {
        let end = offsets[offsets.len() - 1].checked_add(*size)?;
        offsets.push(end.checked_next_multiple_of(Tensor::ALIGNMENT)?);
    }
    Some(offsets)
}

fn parts(wire: &Tensor, offsets: &[usize], sizes: &[usize]) -> Option<Vec<Lent>> {
    let whole = wire.lend();
    offsets.iter().zip(sizes).map(|(&start, size)| whole.part(start..start + size)).collect()
}

/// Makes a bundle of `wire`, and returns its parts for the caller to fill.
pub fn pack(
    device: &mut Device,
    wire: &mut Tensor,
    note: &[u8],
    sizes: &[usize],
) -> Result<Vec<Lent>> {
    let counts = [0, sizes.len(), note.len()].into_iter().chain(sizes.iter().copied());
    let mut header = Vec::from_iter(counts.flat_map(|count| (count as u64).to_le_bytes()));
    header.extend(note);
    let words = header.len().div_ceil(WORD);
    header.resize(words * WORD, 0);
    header[..WORD].copy_from_slice(&(words as u64).to_le_bytes());

    let too_large = || Error::mismatch(format!("no bundle can hold parts of {sizes:?} bytes"));
    let offsets = offsets(words, sizes).ok_or_else(too_large)?;
    let whole = offsets[sizes.len()] / WORD;
    // It grows first, so that the header stays where it is written.
    device.resize(wire, DType::I64, &[whole]).map_err(Error::mismatch)?;
    device.resize(wire, DType::I64, &[words]).map_err(Error::mismatch)?;
    device.write(&header, wire).map_err(Error::mismatch)?;
    device.resize(wire, DType::I64, &[whole]).map_err(Error::mismatch)?;
    parts(wire, &offsets, sizes).ok_or_else(too_large)
}

pub fn unpack(device: &mut Device, wire: &Tensor) -> Result<Bundle> {
    let damaged = || Error::mismatch("a bundle's header does not fit it");
    let mut read = |words: usize| {
        let fits = wire.dtype() == DType::I64 && words <= wire.len();
        let mut copy =
            Tensor::try_zeros(DType::I64, &[fits.then_some(words).ok_or_else(damaged)?])?;
        device.read(wire, 0, &mut copy).map(|()| copy).map_err(Error::mismatch)
    };
    let length = read(1)?.as_slice::<i64>()[0] as usize;
    let header = read(length)?;
    let bundle = || {
        let (&[_, count, note], rest) = header.as_slice::<i64>().split_first_chunk()?;
        let (sizes, rest) = rest.split_at_checked(count as usize)?;
        let sizes = Vec::from_iter(sizes.iter().map(|&size| size as usize));
        let note = bytemuck::cast_slice(rest).get(..note as usize)?.to_vec();
        Some(Bundle { note, parts: parts(wire, &offsets(header.len(), &sizes)?, &sizes)? })
    };
    bundle().ok_or_else(damaged)
}
