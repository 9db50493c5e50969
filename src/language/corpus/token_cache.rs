//! Tokenizes a data file, unless the cache has sound tokens of the same bytes.

use super::format::{Format, Newlines, OPENING_BYTES};
use super::token_file::{Summed, TokenFile, Writer};
use super::{jsonl, text};
use crate::files::progress::Progress;
use crate::language::tokenizer::Tokenizer;
use crate::{Error, Result};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;
use sternwheel_kernels::{checksum_of, map_cached, write_whole};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// Changes with the layout, or with how any file is tokenized.
const VERSION: u32 = 2;

/// What went wrong, with the data or else with the cache.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Data(#[from] Error),
    #[error(transparent)]
    Cache(#[from] io::Error),
}

/// With no format, the file decides.
pub fn tokens(
    path: &Path,
    format: Option<Format>,
    tokenizer: &Tokenizer,
    seq_len: usize,
) -> Result<(Format, TokenFile)> {
    let (unreadable, mut opening) = (|cause| Error::read(path, cause), Vec::new());
    let file = File::open(path).map_err(unreadable)?;
    (&file).take(OPENING_BYTES).read_to_end(&mut opening).map_err(unreadable)?;
    let format = format.map_or_else(|| Format::of(path, &opening), Ok)?;
    let cache = crate::files::cache_folder()?;
    let source = Source { path, file, opening, format, tokenizer, seq_len };
    match source.through(&cache) {
        Ok(tokens) => Ok((format, tokens)),
        Err(Fault::Data(failure)) => Err(failure),
        Err(Fault::Cache(cause)) => Err(Error::start(format!(
            "cannot keep tokens in {cache:?}: {cause}; set STERNWHEEL_CACHE to a folder with room"
        ))),
    }
}

struct Source<'a> {
    path: &'a Path,
    file: File,
    /// What has been read of it.
    opening: Vec<u8>,
    format: Format,
    tokenizer: &'a Tokenizer,
    seq_len: usize,
}

fn map(file: &File) -> io::Result<TokenFile> {
    TokenFile::open(map_cached(file)?)
        .ok_or(io::Error::other("what was written reads back damaged"))
}

impl Source<'_> {
    fn through(mut self, cache: &Path) -> Result<TokenFile, Fault> {
        let (folder, locks) = (cache.join("tokens"), cache.join("locks"));
        std::fs::create_dir_all(&folder)?;
        // A pipe can be read only once, so its tokens are not kept.
        if !self.file.metadata().is_ok_and(|about| about.is_file()) {
            let file = tempfile::tempfile_in(&folder)?;
            self.tokenize(&file, &folder)?;
            return Ok(map(&file)?);
        }
        let (name, source) =
            (self.name(), self.checksum().map_err(|cause| Error::read(self.path, cause))?);
        let open = || map(&File::open(folder.join(&name))?);
        let known = || open().ok().filter(|known| known.summary.source == source);
        if let Some(tokens) = known() {
            return Ok(tokens);
        }
        // One rank does the work while the others wait. Where nothing can be locked, each does.
        std::fs::create_dir_all(&locks)?;
        let _lock = File::create(locks.join(&name)).and_then(|file| file.lock().map(|()| file));
        if let Some(tokens) = known() {
            return Ok(tokens);
        }
        write_whole(&folder.join(&name), |file| {
            // The data may be private.
            #[cfg(unix)]
            let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
            self.tokenize(file, &folder)
        })?;
        Ok(open()?)
    }

    /// One for each file and way to tokenize it, so that new contents replace the old.
    fn name(&self) -> String {
        let Self { path, format, tokenizer, seq_len, .. } = self;
        let (longest, path) = ((*format == Format::Jsonl).then_some(seq_len), path.canonicalize());
        let (release, Tokenizer { end, files, .. }) = (env!("CARGO_PKG_VERSION"), tokenizer);
        let key = format!("{VERSION} {release} {:?} {longest:?} {end:?} {files:?}", path.ok());
        format!("{:032x}", xxh3_128(key.as_bytes()))
    }

    fn checksum(&mut self) -> io::Result<u128> {
        self.opening.clear();
        self.file.rewind()?;
        let checksum = checksum_of(&self.file)?;
        self.file.rewind().map(|()| checksum)
    }

    fn tokenize(&self, target: &File, folder: &Path) -> Result<(), Fault> {
        // An error with no source says only that the pool has been started already.
        if let Err(cause) = rayon::ThreadPoolBuilder::new().build_global()
            && std::error::Error::source(&cause).is_some()
        {
            return Err(
                Error::start(format!("cannot start the threads that tokenize: {cause}")).into()
            );
        }
        let Self { path, tokenizer, .. } = *self;
        tracing::info!("Tokenizing {path:?}");
        let total = self.file.metadata().map_or(0, |about| about.len());
        let from = Progress { from: self.opening.chain(&self.file), done: 0, total };
        let mut source = Summed(from, Xxh3Default::new());
        let lines = Newlines::new(BufReader::with_capacity(1 << 16, &mut source));
        let mut writer = Writer::new(target, tempfile::tempfile_in(folder)?);
        match self.format {
            Format::Text => text::tokenize(path, lines, tokenizer, |tokens| {
                writer.add_tokens(tokens.iter().map(|token| (token.id, true))).map_err(Fault::Cache)
            })?,
            Format::Jsonl => {
                jsonl::tokenize(path, BufReader::new(lines), tokenizer, self.seq_len, |sample| {
                    writer.add_sample(sample).map_err(Fault::Cache)
                })?
            }
        }
        Ok(writer.finish(source.1.digest128())?)
    }
}
