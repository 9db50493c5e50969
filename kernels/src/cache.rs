//! Where sternwheel keeps what it can make or fetch again.

use std::fs::File;
use std::io;
use std::path::PathBuf;

/// `$STERNWHEEL_CACHE`, or else `sternwheel` in the user's cache folder, if there is one.
pub fn cache_folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("STERNWHEEL_CACHE").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("sternwheel")))
}

/// Maps a file of the cache into memory. Such files are replaced by renaming, and never changed.
pub fn map_cached(file: &File) -> io::Result<impl AsRef<[u8]> + Send + Sync + use<>> {
    // SAFETY: nothing of ours writes to a file once it is in the cache, and deleting it is harmless.
    unsafe { memmap2::Mmap::map(file) }
}
