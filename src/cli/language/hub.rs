//! Fetches a model's files from the Hugging Face Hub, into the cache that its own tools use.
//!
//! A model's folder there has `blobs/ETAG` for contents, `snapshots/COMMIT/NAME` for links to them,
//! `refs/main` for the newest commit, and `.no_exist/COMMIT/NAME` for files that it lacks.

use crate::download::{agent_settings, hex};
use crate::failure::{Cause, Failure};
use crate::note;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use ureq::config::RedirectAuthHeaders;
use ureq::{Agent, RequestBuilder};

/// How often a download may break off with nothing gained.
const ATTEMPTS: usize = 3;

/// One commit of a model.
pub struct Repository {
    pub id: String,
    cache: PathBuf,
    commit: String,
    /// None if only the cache may be used.
    hub: Option<Hub>,
}

struct Hub {
    agent: Agent,
    /// The model's address, up to `/resolve`.
    address: String,
    token: Option<String>,
}

/// What the hub says of a file.
struct Entry {
    commit: String,
    etag: String,
    bytes: Option<u64>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let at_home =
        path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    Some(at_home.unwrap_or(path))
}

fn home() -> Option<PathBuf> {
    let caches =
        || folder_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    folder_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

fn is_offline() -> bool {
    let value = variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE"));
    value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Whether a name is safe both in an address and as one part of a path.
pub fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

pub fn is_id(name: &str) -> bool {
    name.split('/').count() <= 2 && name.split('/').all(is_plain)
}

/// A cached model that differs from this one only in its owner.
fn namesake(caches: &Path, id: &str) -> Option<String> {
    let entries = caches.read_dir().ok()?.flatten();
    let ids = entries.filter(|entry| entry.path().join("refs/main").exists()).filter_map(|entry| {
        Some(entry.file_name().to_str()?.strip_prefix("models--")?.replace("--", "/"))
    });
    ids.filter(|own| own != id && own.rsplit('/').next() == id.rsplit('/').next()).min()
}

impl Repository {
    /// The newest commit, or the cached one if the hub is off limits or out of reach.
    pub fn open(id: &str) -> Result<Self, Failure> {
        let caches = folder_in("HF_HUB_CACHE").or_else(|| folder_in("HUGGINGFACE_HUB_CACHE"));
        let caches = caches.or_else(|| Some(home()?.join("hub")));
        let caches = caches.ok_or(Failure::Run("there is no cache folder; set HF_HOME".into()))?;
        let cache = caches.join(format!("models--{}", id.replace('/', "--")));
        let cached = fs::read_to_string(cache.join("refs/main")).ok().filter(|own| is_plain(own));
        let missing = |cause: &str| {
            let hint = namesake(&caches, id).map(|own| format!("; the cache has `{own}`"));
            format!("there is no folder `{id}`, and {cause}{}", hint.unwrap_or_default())
        };
        let absent = |cause: &str| Failure::Job(missing(cause));
        let (commit, hub) = if is_offline() {
            let cause = format!("offline mode is on and {caches:?} has no such model");
            (cached.ok_or_else(|| absent(&cause))?, None)
        } else {
            let hub = Hub::new(id);
            match (hub.describe_model(), cached) {
                (Ok(Some(entry)), cached) => {
                    if cached.as_ref() != Some(&entry.commit) {
                        store(&cache.join("refs/main"), &entry.commit)
                            .map_err(|cause| Failure::cannot_write(&cache, cause))?;
                    }
                    (entry.commit, Some(hub))
                }
                (Ok(None), _) => return Err(absent("the hub has no such model")),
                (Err(cause), Some(commit)) => {
                    note(format_args!(
                        "Using the cached {id}, because the hub cannot be asked: {cause}"
                    ));
                    (commit, None)
                }
                (Err(cause), None) if cause.is::<Refused>() => {
                    return Err(absent(&cause.to_string()));
                }
                (Err(cause), None) => {
                    let cause = format!("{} cannot be reached: {cause}", hub.address);
                    return Err(Failure::Run(missing(&cause)));
                }
            }
        };
        Ok(Self { id: id.into(), cache, commit, hub })
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// Says why a file may be missing, after its name.
    pub fn hint(&self) -> &'static str {
        if self.hub.is_none() { " in the cache, and the hub is not being asked" } else { "" }
    }

    /// Where a file with a plain name is, after any download. None if the model has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, Failure> {
        let [link, absence] = ["snapshots", ".no_exist"]
            .map(|kind| self.cache.join(kind).join(&self.commit).join(name));
        let Some(hub) = self.hub.as_ref().filter(|_| !link.is_file() && !absence.exists()) else {
            return Ok(link.is_file().then_some(link));
        };
        let fetch = || -> Result<bool, Cause> {
            let Some(entry) = hub.describe(&self.commit, name)? else {
                return Ok(store(&absence, "").map(|()| false)?);
            };
            let _lock = self.lock(&entry.etag)?;
            let blob = self.cache.join("blobs").join(&entry.etag);
            if !blob.is_file() {
                hub.download(name, &Entry { commit: self.commit.clone(), ..entry }, &blob)?;
            }
            if !link.is_file() {
                place(&blob, &link)?;
            }
            Ok(true)
        };
        let failure = |cause| {
            Failure::Run(format!(
                "cannot download {name} of {} into {:?}: {cause}",
                self.id, self.cache
            ))
        };
        Ok(fetch().map_err(failure)?.then_some(link))
    }

    /// Other jobs, and Hugging Face's own tools, may want the same file at the same time.
    fn lock(&self, etag: &str) -> io::Result<File> {
        let folder =
            self.cache.with_file_name(".locks").join(self.cache.file_name().expect("it has one"));
        fs::create_dir_all(&folder)?;
        let file =
            File::options().create(true).append(true).open(folder.join(format!("{etag}.lock")))?;
        if file.try_lock().is_err() {
            note(format_args!("Waiting for another download of {}", self.id));
            file.lock()?;
        }
        Ok(file)
    }
}

fn folder_for(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().expect("it is inside the cache");
    fs::create_dir_all(folder).map(|()| folder)
}

fn store(path: &Path, text: &str) -> io::Result<()> {
    folder_for(path)?;
    crate::outputs::write_whole(path, text.as_bytes())
}

fn place(blob: &Path, link: &Path) -> io::Result<()> {
    folder_for(link)?;
    // A link whose blob was deleted.
    let _ = fs::remove_file(link);
    #[cfg(unix)]
    return std::os::unix::fs::symlink(
        Path::new("../../blobs").join(blob.file_name().expect("it has one")),
        link,
    );
    #[cfg(not(unix))]
    return fs::hard_link(blob, link);
}

#[derive(Debug, thiserror::Error)]
#[error("the hub refuses it ({0}): check the name, and for a private or gated model set HF_TOKEN")]
struct Refused(u16);

impl Hub {
    fn new(id: &str) -> Self {
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let saved = || {
            fs::read_to_string(folder_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?)
                .ok()
        };
        let token = variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned());
        Self {
            agent: agent_settings()
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .build()
                .new_agent(),
            address: format!("{}/{id}", endpoint.trim_end_matches('/')),
            token: token.filter(|token| !token.is_empty()),
        }
    }

    fn signed<T>(&self, request: RequestBuilder<T>) -> RequestBuilder<T> {
        let request = request.header("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn describe_model(&self) -> Result<Option<Entry>, Cause> {
        match self.describe("main", "config.json")? {
            None => self.describe("main", "adapter_config.json"),
            found => Ok(found),
        }
    }

    fn describe(&self, revision: &str, name: &str) -> Result<Option<Entry>, Cause> {
        let mut url = format!("{}/resolve/{revision}/{name}", self.address);
        // A redirect to a download already describes the file. One for a renamed model does not.
        for _ in 0..5 {
            let response =
                match self.signed(self.agent.head(&url)).config().max_redirects(0).build().call() {
                    Err(ureq::Error::StatusCode(404)) => return Ok(None),
                    Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
                        return Err(Refused(status).into());
                    }
                    response => response?,
                };
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            if let Some(path) = header("location")
                .filter(|own| own.starts_with('/') && header("x-linked-etag").is_none())
            {
                let uri: ureq::http::Uri = url.parse()?;
                let origin =
                    uri.scheme_str().zip(uri.authority()).ok_or("HF_ENDPOINT is not an address")?;
                url = format!("{}://{}{path}", origin.0, origin.1);
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let [Some(commit), Some(etag)] =
                [header("x-repo-commit"), etag].map(|own| own.filter(|own| is_plain(own)))
            else {
                return Err("its answer names no commit and ETag, so it may not be a hub".into());
            };
            let length = header("content-length").filter(|_| response.status().is_success());
            let bytes = header("x-linked-size").or(length).and_then(|bytes| bytes.parse().ok());
            return Ok(Some(Entry { commit: commit.into(), etag: etag.into(), bytes }));
        }
        Err("it redirects without end".into())
    }

    /// Goes on from any earlier attempt. The blob appears only whole and checked.
    fn download(&self, name: &str, entry: &Entry, blob: &Path) -> Result<(), Cause> {
        let draft = folder_for(blob)?.join(format!("{}.incomplete", entry.etag));
        let mut file = File::options().create(true).read(true).append(true).open(&draft)?;
        let style = ProgressStyle::with_template(
            "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left",
        );
        let bar = ProgressBar::new(entry.bytes.unwrap_or(0))
            .with_style(style?)
            .with_finish(ProgressFinish::AndClear);
        let size = entry.bytes.map_or(String::new(), |bytes| format!(" ({})", HumanBytes(bytes)));
        note(format_args!("Downloading {name}{size}"));
        let (url, mut most, mut failures) =
            (format!("{}/resolve/{}/{name}", self.address, entry.commit), 0, 0);
        while let Err(cause) = self.append(&url, entry, &mut file, &bar) {
            let held = file.metadata()?.len();
            (failures, most) = if held > most { (0, held) } else { (failures + 1, most) };
            if failures == ATTEMPTS {
                return Err(cause);
            }
        }
        if let Err(cause) = check(&mut file, entry) {
            fs::remove_file(&draft)?;
            return Err(cause);
        }
        file.sync_all()?;
        Ok(fs::rename(draft, blob)?)
    }

    fn append(
        &self,
        url: &str,
        entry: &Entry,
        file: &mut File,
        bar: &ProgressBar,
    ) -> Result<(), Cause> {
        let (held, mut request) = (file.metadata()?.len(), self.signed(self.agent.get(url)));
        if entry.bytes.is_some_and(|bytes| held >= bytes) {
            return Ok(());
        }
        if held > 0 {
            request = request.header("Range", format!("bytes={held}-"));
        }
        let response = request.call()?;
        let kept = if response.status() == 206 { held } else { 0 };
        file.set_len(kept)?;
        bar.set_position(kept);
        let body = response
            .into_body()
            .into_reader()
            .take(entry.bytes.map_or(u64::MAX, |bytes| bytes + 1 - kept));
        let mut buffered = io::BufWriter::with_capacity(1 << 20, file);
        io::copy(&mut bar.wrap_read(body), &mut buffered)?;
        Ok(buffered.flush()?)
    }
}

/// The ETag of a large file is its SHA-256.
fn check(file: &mut File, entry: &Entry) -> Result<(), Cause> {
    let held = file.metadata()?.len();
    if let Some(bytes) = entry.bytes.filter(|&bytes| bytes != held) {
        return Err(format!("it came with {held} bytes, not {bytes}").into());
    }
    if entry.etag.len() != 64 {
        return Ok(());
    }
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    file.rewind()?;
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    match hex(&hash.finalize()) {
        found if found == entry.etag => Ok(()),
        found => Err(format!("its checksum is {found}, not {}", entry.etag).into()),
    }
}
