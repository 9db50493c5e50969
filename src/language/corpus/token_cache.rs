//! Tokenizes some data files, unless the cache has sound tokens of the same bytes.

use super::data_file::{self, Contents};
use super::fault::Fault;
use super::format::Format;
use super::samples::Encoder;
use super::token_file::{TokenFile, Writer};
use super::{rows, text};
use crate::language::tokenizer::Tokenizer;
use crate::{Error, Result};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use sternwheel_kernels::{checksum_of, map_cached, write_whole};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// Changes with the layout, or with how any file is tokenized.
const VERSION: u32 = 3;

pub struct Source<'a> {
    pub files: &'a [PathBuf],
    /// With none, each file decides.
    pub format: Option<Format>,
    pub encoder: Encoder<'a>,
}

fn map(file: &File) -> io::Result<TokenFile> {
    TokenFile::open(map_cached(file)?)
        .ok_or(io::Error::other("what was written reads back damaged"))
}

impl Source<'_> {
    pub fn tokens(&self) -> Result<TokenFile> {
        let cache = crate::files::cache_folder()?;
        self.through(&cache).map_err(|fault| match fault {
            Fault::Data(failure) => failure,
            Fault::Cache(cause) => Error::start(format!(
                "cannot keep tokens in {cache:?}: {cause}; set STERNWHEEL_CACHE to a folder with room"
            )),
        })
    }

    fn through(&self, cache: &Path) -> Result<TokenFile, Fault> {
        let (folder, locks) = (cache.join("tokens"), cache.join("locks"));
        let mut has_pipe = false;
        for path in self.files {
            has_pipe |= !path.metadata().map_err(|cause| Error::read(path, cause))?.is_file();
        }
        std::fs::create_dir_all(&folder)?;
        // A pipe can be read only once, so its tokens are not kept.
        if has_pipe {
            let file = tempfile::tempfile_in(&folder)?;
            self.tokenize(&file, &folder)?.finish(0)?;
            return Ok(map(&file)?);
        }
        let (name, source) = (self.name(&folder)?, self.checksum()?);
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
        self.files.iter().try_for_each(|path| data_file::check_gzip(path))?;
        write_whole(&folder.join(&name), |file| {
            // The data may be private.
            #[cfg(unix)]
            let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
            let writer = self.tokenize(file, &folder)?;
            // The tokens of files that changed meanwhile must not be taken for either version's.
            Ok::<_, Fault>(writer.finish(if self.checksum()? == source { source } else { 0 })?)
        })?;
        Ok(open()?)
    }

    /// One for each set of files and way to tokenize it, so that new contents replace the old.
    fn name(&self, scratch: &Path) -> Result<String, Fault> {
        let Encoder { tokenizer: Tokenizer { end, files, .. }, columns, score, longest } =
            self.encoder;
        let is_text = |path: &Path| -> Result<bool, Fault> {
            Ok(matches!(
                data_file::open(path, self.format, scratch)?,
                Contents::Text(Format::Text, ..)
            ))
        };
        let may_be_text = Format::named(&self.files[0]).is_none_or(|format| format == Format::Text)
            || self.format.is_some();
        let of_rows =
            (!(may_be_text && is_text(&self.files[0])?)).then_some((columns, score, longest));
        let paths = Vec::from_iter(
            self.files.iter().map(|path| (path.canonicalize().ok(), Format::named(path))),
        );
        let (release, format) = (env!("CARGO_PKG_VERSION"), self.format);
        let key = format!("{VERSION} {release} {paths:?} {format:?} {of_rows:?} {end:?} {files:?}");
        Ok(format!("{:032x}", xxh3_128(key.as_bytes())))
    }

    fn checksum(&self) -> Result<u128> {
        let mut hash = Xxh3Default::new();
        for path in self.files {
            let sum =
                File::open(path).and_then(checksum_of).map_err(|cause| Error::read(path, cause))?;
            hash.update(&sum.to_le_bytes());
        }
        Ok(hash.digest128())
    }

    fn tokenize<'a>(&self, target: &'a File, scratch: &Path) -> Result<Writer<'a>, Fault> {
        // An error with no source says only that the pool has been started already.
        if let Err(cause) = rayon::ThreadPoolBuilder::new().build_global()
            && std::error::Error::source(&cause).is_some()
        {
            return Err(
                Error::start(format!("cannot start the threads that tokenize: {cause}")).into()
            );
        }
        tracing::info!("Tokenizing {}", super::title(self.files));
        let (mut writer, encoder) =
            (Writer::new(target, tempfile::tempfile_in(scratch)?), &self.encoder);
        for (index, path) in self.files.iter().enumerate() {
            let contents = data_file::open(path, self.format, scratch)?;
            let is_text = matches!(contents, Contents::Text(Format::Text, ..));
            if std::mem::replace(&mut writer.summary.is_text, is_text) != is_text && index > 0 {
                let cause = "running text and rows of samples cannot be in one set; name only one kind of file";
                return Err(Error::read(path, cause).into());
            }
            let is_guess = self.format.is_none()
                && Format::named(path).is_none_or(|named| named == Format::Text);
            let is_guessed_table =
                is_guess && matches!(contents, Contents::Text(Format::Csv | Format::Json, ..));
            let written = match contents {
                Contents::Text(Format::Text, _, text) => {
                    text::tokenize(path, text, encoder.tokenizer, |tokens| {
                        writer
                            .add_tokens(tokens.iter().map(|token| (token.id, true)))
                            .map_err(Fault::Cache)
                    })
                }
                Contents::Text(format, opening, text) => {
                    encoder.write(path, &mut writer, |take| match format {
                        Format::Csv => rows::read_csv(path, &opening, text, encoder.columns, take),
                        Format::Json => rows::read_values(
                            path,
                            text,
                            opening.trim_start().starts_with('['),
                            take,
                        ),
                        _ => rows::read_lines(path, text, take),
                    })
                }
                Contents::Parquet(file) => encoder.write(path, &mut writer, |take| {
                    rows::read_parquet(path, file, encoder.columns, take)
                }),
            };
            written.map_err(|fault| match fault {
                Fault::Data(cause) if is_guessed_table => Error::invalid(format!(
                    "{cause}. If it is running text, set `data.format = \"text\"`"
                ))
                .into(),
                fault => fault,
            })?;
        }
        Ok(writer)
    }
}
