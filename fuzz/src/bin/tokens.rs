//! Tokens and the ends of samples, the byte 0xfe, and a summary. The checksum is added here, since
//! nothing would get past it otherwise.
#![no_main]

#[path = "../../../src/language/corpus/token_file.rs"]
#[allow(dead_code, reason = "only the reader is run")]
mod token_file;

use token_file::TokenFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    read(bytes.to_vec());
    let Some(at) = bytes.iter().rposition(|&byte| byte == 0xfe) else { return };
    let summary = &bytes[at + 1..];
    let mut file = [&bytes[..at], summary, &(summary.len() as u64).to_le_bytes()].concat();
    file.extend(xxhash_rust::xxh3::xxh3_128(&file).to_le_bytes());
    read(file);
});

fn read(bytes: Vec<u8>) {
    let Some(file) = TokenFile::open(bytes) else { return };
    assert_eq!(file.tokens(0..file.summary.tokens).count(), file.summary.tokens);
    for index in 0..file.summary.samples {
        assert_eq!(file.tokens(file.sample(index)).count(), file.sample(index).len());
    }
}
