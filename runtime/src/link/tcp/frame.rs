//! What ranks write to each other: a length, a [`Frame`] in postcard, and then any payload.

use crate::link::Tag;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use sternwheel_kernels::{DType, Tensor};

pub const MAX_FRAME_BYTES: usize = 1024;
const MAX_NOTE_BYTES: usize = 64 << 20;
/// That of the largest parameter, with room for a message's scales.
const MAX_TENSOR_BYTES: usize = 33 << 30;

/// Names one of the conversations that share a connection.
pub type LineId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    Heartbeat,
    /// Nothing follows, and nothing that was owed is missing.
    Goodbye,
    /// This many bytes of postcard follow.
    Note(LineId, usize),
    /// The tensor's bytes follow.
    Tensor(LineId, Form),
    /// A tensor whose contents are zeros or do not matter.
    Blank(LineId, Form),
    /// A tensor has been finished with.
    Credit(LineId),
    /// The tensor comes by NCCL.
    Announcement(LineId, Form),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Form {
    pub tag: Tag,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl Form {
    pub fn of(tag: Tag, tensor: &Tensor) -> Self {
        Self { tag, dtype: tensor.dtype(), shape: tensor.shape().into() }
    }

    fn bytes(&self) -> Option<usize> {
        self.shape.iter().try_fold(self.dtype.size(), |bytes, &len| bytes.checked_mul(len))
    }
}

fn malformed(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent a malformed frame: {cause}"))
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("messages are plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(malformed)
}

impl Frame {
    pub fn write(&self, to: &mut impl Write, payload: &[u8]) -> io::Result<()> {
        let frame = encode(self);
        to.write_all(&[&(frame.len() as u32).to_le_bytes(), &frame[..]].concat())?;
        to.write_all(payload)
    }

    /// Every size in it is within its limit.
    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let (mut len, mut frame) = ([0; 4], [0; MAX_FRAME_BYTES]);
        from.read_exact(&mut len)?;
        let frame = frame
            .get_mut(..u32::from_le_bytes(len) as usize)
            .ok_or_else(|| malformed("its head is too long"))?;
        from.read_exact(frame)?;
        match decode(frame)? {
            Self::Note(_, bytes) if bytes > MAX_NOTE_BYTES => {
                Err(malformed(format!("the limit for a note is {MAX_NOTE_BYTES} bytes")))
            }
            Self::Tensor(_, form) | Self::Blank(_, form) | Self::Announcement(_, form)
                if form.bytes().is_none_or(|bytes| bytes > MAX_TENSOR_BYTES) =>
            {
                Err(malformed(format!("the limit for a tensor is {MAX_TENSOR_BYTES} bytes")))
            }
            frame => Ok(frame),
        }
    }
}

pub fn read_payload(from: &mut impl Read, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub fn write_note(to: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let bytes = encode(value);
    Frame::Note(0, bytes.len()).write(to, &bytes)
}

pub fn read_note<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    match Frame::read(from)? {
        Frame::Note(_, len) => decode(&read_payload(from, len)?),
        _ => Err(malformed("it is not a note")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng};

    #[test]
    fn any_bytes_give_an_error_or_a_head_within_the_limits() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let form = Form {
            tag: Tag { round: 9, microbatch: Some(3) },
            dtype: DType::BF16,
            shape: vec![70_000, 9000, 2],
        };
        let heads = [
            Frame::Heartbeat,
            Frame::Note(5, 1 << 25),
            Frame::Tensor(1, form.clone()),
            Frame::Blank(2, form),
        ];
        let (mut accepted, mut refused) = (0, 0);
        for round in 0..40_000 {
            let (frame, mut bytes) = (&heads[round % 4], Vec::new());
            frame.write(&mut bytes, &[]).unwrap();
            assert_eq!(&Frame::read(&mut &bytes[..]).unwrap(), frame);
            bytes.resize_with(bytes.len() + rng.random_range(0..9), || rng.random());
            for _ in 0..[1, 2, 30][round % 3] {
                let at = rng.random_range(0..bytes.len());
                bytes[at] = rng.random();
            }
            match Frame::read(&mut &bytes[..]) {
                Ok(Frame::Note(_, len)) => assert!(len <= MAX_NOTE_BYTES),
                Ok(
                    Frame::Tensor(_, form) | Frame::Blank(_, form) | Frame::Announcement(_, form),
                ) => {
                    let elements: f64 = form.shape.iter().map(|&len| len as f64).product();
                    assert!(elements * form.dtype.size() as f64 <= MAX_TENSOR_BYTES as f64);
                    accepted += 1;
                }
                Ok(_) => {}
                Err(_) => refused += 1,
            }
        }
        assert!(accepted > 1000 && refused > 1000, "{accepted} and {refused}");
    }
}
