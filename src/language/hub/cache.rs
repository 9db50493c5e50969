//! One model's folder in the cache that Hugging Face's own tools use.
//!
//! It has `blobs/ETAG` for contents, `snapshots/COMMIT/NAME` for links to them, `refs/BRANCH` for
//! the newest commit, and `.no_exist/COMMIT/NAME` for files that the model lacks.

use crate::BoxError;
use crate::files::hex;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use sternwheel_kernels::{
    cache_folder, checksum_of, expand_home, read_cached, write_cached, write_whole,
};
use sternwheel_runtime::environment;
use xxhash_rust::xxh3::xxh3_128;

pub struct Cache(PathBuf);

#[derive(PartialEq)]
pub enum Condition {
    Sound,
    /// It is damaged, or else from a mirror that does not name small files as git does.
    Doubtful,
    Damaged,
}

fn folder_in(name: &str) -> Option<PathBuf> {
    Some(expand_home(environment(name)?.into()))
}

pub fn home() -> Option<PathBuf> {
    let caches =
        || folder_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    folder_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn digest<D: Digest>(path: &Path, opening: &str) -> io::Result<String> {
    let (mut hash, mut file) =
        (D::new_with_prefix(opening), BufReader::with_capacity(1 << 16, File::open(path)?));
    while let bytes @ [_, ..] = file.fill_buf()? {
        hash.update(bytes);
        let len = bytes.len();
        file.consume(len);
    }
    Ok(hex(&hash.finalize()))
}

/// What a file's ETag would be, if the given one is a large file's SHA-256 or git's name for a small one.
fn etag_of(path: &Path, given: &str) -> io::Result<String> {
    match given.len() {
        64 => digest::<Sha256>(path, ""),
        40 => digest::<Sha1>(path, &format!("blob {}\0", path.metadata()?.len())),
        _ => Ok(given.into()),
    }
}

/// Where our own cache notes a quick checksum of a blob that was found sound, and what that is now.
fn voucher(blob: &Path) -> Option<(PathBuf, [u8; 16])> {
    let checksum = checksum_of(File::open(blob).ok()?).ok()?;
    let name = format!("{:032x}", xxh3_128(blob.as_os_str().as_encoded_bytes()));
    Some((cache_folder()?.join("blobs").join(name), checksum.to_le_bytes()))
}

impl Cache {
    pub fn of(id: &str) -> Option<Self> {
        let root = folder_in("HF_HUB_CACHE").or_else(|| folder_in("HUGGINGFACE_HUB_CACHE"));
        let root = root.or_else(|| Some(home()?.join("hub")))?;
        Some(Self(root.join(format!("models--{}", id.replace('/', "--")))))
    }

    /// The folder of all models.
    pub fn root(&self) -> &Path {
        self.0.parent().expect("it was joined to one")
    }

    /// A cached model that differs from this one only in its owner.
    pub fn namesake(&self, id: &str) -> Option<String> {
        let entries = self.root().read_dir().ok()?.flatten();
        let ids =
            entries.filter(|entry| entry.path().join("refs/main").exists()).filter_map(|entry| {
                Some(entry.file_name().to_str()?.strip_prefix("models--")?.replace("--", "/"))
            });
        ids.filter(|cached| cached != id && cached.rsplit('/').next() == id.rsplit('/').next())
            .min()
    }

    /// The commit that a revision last was, or is, if any of its files are here.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let named = fs::read_to_string(self.0.join("refs").join(revision));
        let commit = named.as_deref().map_or(revision, str::trim);
        self.link(commit, "").is_dir().then(|| commit.into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.0.join("refs").join(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        write_whole(&path, |file| file.write_all(commit.as_bytes()))
    }

    pub fn link(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(name)
    }

    pub fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(name)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.0.join("blobs").join(etag)
    }

    /// Whether a blob, or the one behind a link, still has the contents that its name promises.
    pub fn condition(&self, path: &Path) -> Condition {
        let target = path.read_link().unwrap_or(path.into());
        let is_blob = target.parent().is_some_and(|folder| folder.ends_with("blobs"));
        let Some(etag) = target.file_name().and_then(|name| name.to_str()).filter(|_| is_blob)
        else {
            return Condition::Sound;
        };
        let blob = self.blob(etag);
        let voucher = voucher(&blob);
        let is_vouched = voucher.as_ref().and_then(|(path, sum)| Some(read_cached(path)? == sum));
        let has_its_name = || etag_of(&blob, etag).is_ok_and(|found| found == etag);
        match (is_vouched, etag.len()) {
            (Some(true), _) => Condition::Sound,
            (None, _) | (_, 40 | 64) if has_its_name() => {
                let _ = voucher.map(|(path, sum)| write_cached(&path, &sum));
                Condition::Sound
            }
            (None, 40) => Condition::Doubtful,
            _ => Condition::Damaged,
        }
    }

    /// Has a draft downloaded, and makes it a blob if it is whole.
    pub fn admit(
        &self,
        draft: &Path,
        blob: &Path,
        bytes: Option<u64>,
        download: impl Fn() -> Result<(), BoxError>,
    ) -> Result<(), BoxError> {
        let etag = blob.file_name().unwrap_or_default().to_string_lossy();
        let fetch =
            || -> Result<_, BoxError> { download().and_then(|()| Ok(etag_of(draft, &etag)?)) };
        let (mut found, mut expected) = (fetch()?, etag.to_string());
        // A mirror may not name small files as git does, but then it sends the same bytes twice.
        if etag.len() == 40 && found != etag {
            fs::remove_file(draft)?;
            expected = std::mem::replace(&mut found, fetch()?);
        }
        let fault = match (bytes, draft.metadata()?.len()) {
            (Some(bytes), held) if bytes != held => {
                format!("it came with {held} bytes, not {bytes}")
            }
            _ if found != etag && found != expected => {
                format!("its checksum is {found}, not {etag}")
            }
            _ => {
                if found != etag {
                    tracing::warn!("the hub's ETag for it, {etag}, is not its checksum");
                }
                fs::rename(draft, blob)?;
                let _ = voucher(blob).map(|(path, sum)| write_cached(&path, &sum));
                return Ok(());
            }
        };
        fs::remove_file(draft)?;
        Err(fault.into())
    }

    /// Links a file of a snapshot, which has this name there, to its blob.
    pub fn place(&self, blob: &Path, link: &Path, name: &str) -> io::Result<()> {
        if link.is_file() && same_file::is_same_file(blob, link)? {
            return Ok(());
        }
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A link whose blob was deleted.
        let _ = fs::remove_file(link);
        let blobs = PathBuf::from("../".repeat(2 + name.matches('/').count())).join("blobs");
        #[cfg(unix)]
        return std::os::unix::fs::symlink(blobs.join(blob.file_name().expect("it has one")), link);
        #[cfg(not(unix))]
        return fs::hard_link(blob, link);
    }

    /// Other jobs, and Hugging Face's own tools, may want the same file at the same time.
    pub fn lock(&self, etag: &str, id: &str) -> io::Result<File> {
        let folder = self.root().join(".locks").join(self.0.file_name().expect("it has one"));
        fs::create_dir_all(&folder)?;
        let file =
            File::options().create(true).append(true).open(folder.join(format!("{etag}.lock")))?;
        if file.try_lock().is_err() {
            tracing::info!("Waiting for another download of {id}");
            file.lock()?;
        }
        Ok(file)
    }
}
