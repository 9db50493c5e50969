//! The first byte is the length of the labels' file. That file and the images' follow.
#![no_main]

use sternwheel::Dataset;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&len, rest)) = bytes.split_first() else { return };
    let Some((labels, images)) = rest.split_at_checked(len.into()) else { return };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("train-labels-idx1-ubyte"), labels).unwrap();
    std::fs::write(folder.path().join("train-images-idx3-ubyte"), images).unwrap();
    if let Ok(Some(data)) = Dataset::idx(folder.path(), "train") {
        data.batches(3).into_iter().take(4).for_each(|batch| _ = batch.unwrap());
    }
});
