//! Fetches MNIST into the user's cache. A file enters the cache only whole and checked, and is
//! checked again before each use.

use crate::files::http::{Client, Patience, Status};
use crate::files::{cache_folder, hex, write_whole};
use crate::{BoxError, Error, Result};
use flate2::read::MultiGzDecoder;
use sha2::{Digest, Sha256};
use std::io::Read;
use std::path::{Path, PathBuf};
use ureq::http::Method;

pub const MNIST_MIRROR: &str = "https://ossci-datasets.s3.amazonaws.com/mnist";

/// Each file with the SHA-256 of its unpacked bytes, which no mirror's compression changes.
const MNIST_FILES: [(&str, &str); 4] = [
    (
        "train-images-idx3-ubyte.gz",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    ),
    (
        "train-labels-idx1-ubyte.gz",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    ),
    (
        "t10k-images-idx3-ubyte.gz",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    ),
    (
        "t10k-labels-idx1-ubyte.gz",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
];

/// Above the largest file, packed or not.
const MAX_BYTES: u64 = 64 << 20;

/// The folder that holds the full set's files whose names start so.
pub fn download(mirror: &str, prefix: &str) -> Result<PathBuf> {
    let folder = cache_folder()?.join("mnist");
    let files = Vec::from_iter(MNIST_FILES.into_iter().filter(|file| file.0.starts_with(prefix)));
    fetch_missing(mirror, &files, &folder).map(|()| folder)
}

fn fetch_missing(mirror: &str, files: &[(&str, &str)], folder: &Path) -> Result<()> {
    for (name, checksum) in files {
        let (path, url) = (folder.join(name), format!("{}/{name}", mirror.trim_end_matches('/')));
        if std::fs::read(&path).is_ok_and(|packed| check(&packed, checksum).is_ok()) {
            continue;
        }
        tracing::info!("Downloading {} into {}", url.escape_debug(), folder.display());
        let bytes = fetch(&url, checksum).map_err(|cause| {
            Error::download(format!(
                "cannot download {url}: {cause}; set `data.mirror`, or `data.path` to a copy"
            ))
        })?;
        write_whole(&path, &bytes)?;
    }
    Ok(())
}

fn fetch(url: &str, checksum: &str) -> Result<Vec<u8>, BoxError> {
    let mut answer =
        Client::new(None, None).ask(Method::GET, url, None, Patience::None, |_| false)?;
    if !answer.status().is_success() {
        return Err(Status(answer.status().as_u16()).into());
    }
    let packed = answer.body_mut().with_config().limit(MAX_BYTES).read_to_vec()?;
    check(&packed, checksum).map(|()| packed)
}

fn check(packed: &[u8], checksum: &str) -> Result<(), BoxError> {
    let mut unpacked = Vec::new();
    MultiGzDecoder::new(packed).take(MAX_BYTES).read_to_end(&mut unpacked)?;
    match hex(&Sha256::digest(&unpacked)) {
        found if found == checksum => Ok(()),
        found => Err(format!("its checksum is {found}, not {checksum}").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use flate2::{Compression, write::GzEncoder};
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    /// The SHA-256 of "abc", from the standard that defines it.
    const FILES: [(&str, &str); 1] =
        [("abc.gz", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad")];

    fn gzip(content: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap()
    }

    /// Answers one request on loopback, sending all but the last `withheld` bytes of the body.
    fn serve_once(status: &'static str, body: Vec<u8>, withheld: usize) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mirror = format!("http://{}/sets/", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            assert_eq!(request[0], "GET /sets/abc.gz HTTP/1.1");
            write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body[..body.len() - withheld]).unwrap();
        });
        mirror
    }

    #[test]
    fn a_sound_file_is_fetched_once() {
        let (cache, mirror) = (tempfile::tempdir().unwrap(), serve_once("200 OK", gzip(b"abc"), 0));
        for _ in 0..2 {
            fetch_missing(&mirror, &FILES, &cache.path().join("new")).unwrap();
        }
        assert_eq!(std::fs::read(cache.path().join("new/abc.gz")).unwrap(), gzip(b"abc"));
    }

    #[test]
    fn a_file_that_is_damaged_in_the_cache_is_fetched_again() {
        let cache = tempfile::tempdir().unwrap();
        std::fs::write(cache.path().join("abc.gz"), gzip(b"abd")).unwrap();
        fetch_missing(&serve_once("200 OK", gzip(b"abc"), 0), &FILES, cache.path()).unwrap();
        assert_eq!(std::fs::read(cache.path().join("abc.gz")).unwrap(), gzip(b"abc"));
    }

    #[test]
    fn a_wrong_missing_or_cut_off_file_leaves_the_cache_empty() {
        let cases = [
            (serve_once("200 OK", gzip(b"abd"), 0), "its checksum is"),
            (serve_once("404 Not Found", Vec::new(), 0), "404"),
            (serve_once("200 OK", gzip(b"abc"), 5), "cannot download"),
        ];
        for (mirror, expected) in cases {
            let cache = tempfile::tempdir().unwrap();
            let message = fetch_missing(&mirror, &FILES, cache.path()).unwrap_err().to_string();
            assert!(message.contains(expected) && message.contains("/sets/abc.gz"), "{message}");
            assert_eq!(cache.path().read_dir().unwrap().count(), 0);
        }
    }
}
