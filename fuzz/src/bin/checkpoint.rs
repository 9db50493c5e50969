//! A manifest's body, a part's header and its data, on a line each. The checksums are added here, since
//! nothing would get past them otherwise: `SEAL` in the body stands for the part's.
#![no_main]

use sternwheel_runtime::checkpoint::Checkpoint;
use xxhash_rust::xxh3::xxh3_128;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut lines = text.splitn(3, '\n');
    let [body, header, data] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let part = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data.as_bytes()].concat();
    let seal = format!(r#"{{"bytes": {}, "xxh3_128": "{:032x}"}}"#, part.len(), xxh3_128(&part));
    let body = body.replace("SEAL", &seal);
    let checksum = xxh3_128(body.as_bytes());
    let manifest =
        format!(r#"{{"format": 1, "xxh3_128": "{checksum:032x}", "checkpoint": {body}}}"#);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("manifest.json"), manifest).unwrap();
    std::fs::write(folder.path().join("part-0000.safetensors"), &part).unwrap();
    std::fs::write(folder.path().join("attached-a"), &part).unwrap();
    if let Ok(checkpoint) = Checkpoint::open(folder.path()) {
        checkpoint.attachment("a").unwrap();
        for (name, shape) in checkpoint.shapes() {
            if let Ok(weight) = checkpoint.weight(name) {
                assert_eq!(weight.shape()[..], shape[..]);
            }
        }
    }
});
