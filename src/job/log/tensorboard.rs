//! TensorBoard's event files, for scalars: protocol buffers in checksummed records.

use super::Event;
use crate::{Error, Result};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

// The numbers of the fields, from TensorFlow's event.proto and summary.proto.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
const SUMMARY_VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;
const STATUS: u8 = 1;
const STARTED: u64 = 1;

pub struct Board {
    file: File,
    path: PathBuf,
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn whole(field: u8, number: u64) -> Vec<u8> {
    [vec![field << 3], varint(number)].concat()
}

fn nested(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2], &varint(bytes.len() as u64)[..], bytes].concat()
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn record(step: u64, content: &[u8]) -> Vec<u8> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64().to_le_bytes();
    let event = [&[WALL_TIME << 3 | 1], &now[..], &whole(STEP, step), content].concat();
    let len = (event.len() as u64).to_le_bytes();
    [&len[..], &checksum(&len), &event, &checksum(&event)].concat()
}

impl Board {
    /// A new file, which tells readers to forget what earlier ones have from step `first` on.
    pub fn create(folder: &Path, first: u64) -> io::Result<Self> {
        // Readers take the files in the order of their names.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let name = format!("events.out.tfevents.{:010}.{:09}", now.as_secs(), now.subsec_nanos());
        let path = folder.join(name);
        let mut file = File::create_new(&path)?;
        file.write_all(&record(0, &nested(FILE_VERSION, b"brain.Event:2")))?;
        file.write_all(&record(first, &nested(SESSION_LOG, &whole(STATUS, STARTED))))?;
        Ok(Self { file, path })
    }

    pub fn write(&mut self, event: &Event) -> Result<()> {
        let (step, scalars) = match *event {
            Event::Step {
                step, loss, lr, step_ms, samples, tokens, grad_norm, loss_scale, ..
            } => (
                step,
                vec![
                    ("train/loss", Some(loss.into())),
                    ("train/lr", Some(lr)),
                    ("train/grad_norm", grad_norm),
                    ("train/loss_scale", loss_scale.map(f64::from)),
                    ("speed/step_ms", Some(step_ms)),
                    ("speed/samples_per_s", Some(1e3 * samples as f64 / step_ms)),
                    ("speed/tokens_per_s", tokens.map(|tokens| 1e3 * tokens as f64 / step_ms)),
                ],
            ),
            Event::Eval { step: Some(step), loss, accuracy, perplexity, .. } => (
                step,
                vec![
                    ("eval/loss", Some(loss.into())),
                    ("eval/accuracy", accuracy),
                    ("eval/perplexity", perplexity),
                ],
            ),
            _ => return Ok(()),
        };
        let value = |(tag, value): (&str, Option<f64>)| {
            let (tag, value) = (nested(TAG, tag.as_bytes()), (value? as f32).to_le_bytes());
            Some(nested(SUMMARY_VALUE, &[&tag[..], &[SIMPLE_VALUE << 3 | 5], &value].concat()))
        };
        let summary = Vec::from_iter(scalars.into_iter().filter_map(value).flatten());
        let written = self.file.write_all(&record(step, &nested(SUMMARY, &summary)));
        written.map_err(|cause| Error::write(&self.path, cause))
    }
}
