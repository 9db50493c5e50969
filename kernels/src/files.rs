//! Files that appear whole, and the cache of what can be made or fetched again.

use atomic_write_file::AtomicWriteFile;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// The file appears whole or not at all: through any link, in any folders that it needs, and with the
/// permissions of the one that it replaces. On Linux its draft has no name, so no kill leaves one behind.
pub fn write_whole<E: From<io::Error>>(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<(), E>,
) -> Result<(), E> {
    let target = path.canonicalize().unwrap_or(path.into());
    target.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut draft = AtomicWriteFile::open(target)?;
    fill(draft.as_file_mut())?;
    Ok(draft.commit()?)
}

/// The XXH3-128 of all that is left to read.
pub fn checksum_of(from: impl Read) -> io::Result<u128> {
    let (mut hash, mut from) = (Xxh3Default::new(), BufReader::with_capacity(1 << 16, from));
    while let len @ 1.. = from.fill_buf().inspect(|bytes| hash.update(bytes))?.len() {
        from.consume(len);
    }
    Ok(hash.digest128())
}

/// The path with a leading `~` as the home folder, if there is one.
pub fn expand_home(path: PathBuf) -> PathBuf {
    let rest = path.strip_prefix("~").ok();
    rest.and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(path)
}

/// `$STERNWHEEL_CACHE`, or else `sternwheel` in the user's cache folder, if there is one.
pub fn cache_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("STERNWHEEL_CACHE").filter(|folder| !folder.is_empty());
    let chosen = chosen.map(|folder| expand_home(folder.into()));
    chosen.or_else(|| Some(dirs::cache_dir()?.join("sternwheel")))
}

/// Keeps some bytes, after their checksum.
pub fn write_cached(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_whole(path, |file| file.write_all(&[&xxh3_128(bytes).to_le_bytes(), bytes].concat()))
}

/// What [`write_cached`] kept, unless it is missing or damaged.
pub fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let stored = std::fs::read(path).ok()?;
    let (checksum, bytes) = stored.split_first_chunk()?;
    (xxh3_128(bytes).to_le_bytes() == *checksum).then(|| bytes.into())
}

/// Maps a file of the cache into memory. Such files are replaced by renaming, and never changed.
pub fn map_cached(file: &File) -> io::Result<impl AsRef<[u8]> + Send + Sync + use<>> {
    // SAFETY: nothing of ours writes to a file once it is in the cache, and deleting it is harmless.
    unsafe { memmap2::Mmap::map(file) }
}
