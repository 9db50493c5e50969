//! Fetches a model's files from the Hugging Face Hub, as its own client does.
//!
//! It may import `files` and `observe`, and nothing of models.

mod cache;

use crate::files::http::{Answer, Client, Patience, Status, header};
use crate::files::progress::Progress;
use crate::observe::timeline::amount;
use crate::{BoxError, Error, Result};
use cache::{Cache, Condition, home};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use sternwheel_kernels::expand_home;
use sternwheel_runtime::environment;
use ureq::http::Method;

/// How often a download may break off with nothing gained.
const ATTEMPTS: usize = 5;
/// How long a silent hub keeps a job from its cached model.
const LOOKUP_TIME: Duration = Duration::from_secs(10);
const ACCESS: &str = "for a private or gated model set HF_TOKEN";

/// One commit of a model.
pub struct Repository {
    pub id: String,
    pub commit: String,
    revision: String,
    cache: Cache,
    /// None if only the cache may be used.
    hub: Option<Hub>,
}

struct Hub {
    client: Client,
    endpoint: String,
    id: String,
}

/// What the hub says of a file that it has.
struct Entry {
    commit: String,
    etag: String,
    bytes: Option<u64>,
}

enum Lookup {
    Found(Entry),
    /// Whether the hub itself says so, and not just something on the way to it.
    Absent {
        is_certain: bool,
    },
}

fn is_on(names: &[&str]) -> bool {
    let value = names.iter().find_map(|name| environment(name));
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

impl Repository {
    /// A branch's or a tag's newest commit, or the cached one if the hub is off limits or out of reach.
    pub fn open(id: &str, revision: &str) -> Result<Self> {
        if !revision.split('/').all(is_plain) {
            return Err(Error::invalid(format!("{revision:?} is no revision's name")));
        }
        let cache =
            Cache::of(id).ok_or(Error::download("there is no cache folder; set HF_HOME"))?;
        let cached = cache.commit(revision).filter(|commit| is_plain(commit));
        let missing = |cause: &str| {
            let hint = cache.namesake(id).map(|other| format!("; the cache has `{other}`"));
            format!("there is no folder `{id}`, and {cause}{}", hint.unwrap_or_default())
        };
        let absent = |cause: &str| Error::invalid(missing(cause));
        let model = if revision == "main" {
            "model".into()
        } else {
            format!("model at the revision `{revision}`")
        };
        if is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]) {
            let cause = format!("offline mode is on and {:?} has no such {model}", cache.root());
            return Ok(Self {
                id: id.into(),
                commit: cached.ok_or_else(|| absent(&cause))?,
                revision: revision.into(),
                cache,
                hub: None,
            });
        }
        let hub = Hub::new(id);
        let patience = if cached.is_some() { Patience::None } else { Patience::Retries };
        let (commit, hub) = match (hub.newest_commit(revision, patience), cached) {
            (Ok(Some(commit)), cached) => {
                // A cache that is only ours to read may still have all the files.
                let _ = cached.is_none().then(|| cache.set_commit(revision, &commit));
                (commit, Some(hub))
            }
            (answer, Some(commit)) => {
                let cause = answer
                    .err()
                    .map_or("it does not know the name".into(), |error| error.to_string());
                tracing::info!("Using the cached {id}, because the hub cannot be asked: {cause}");
                (commit, None)
            }
            (Ok(None), None) => return Err(absent(&format!("the hub has no such {model}"))),
            (Err(cause), None) => {
                return Err(match cause.downcast_ref() {
                    Some(Status(status @ (401 | 403))) => absent(&format!(
                        "the hub refuses it ({status}): check the name, and {ACCESS}"
                    )),
                    _ => Error::download(missing(&format!("the hub cannot be reached: {cause}"))),
                });
            }
        };
        Ok(Self { id: id.into(), cache, commit, revision: revision.into(), hub })
    }

    pub fn snapshot(&self) -> PathBuf {
        self.cache.link(&self.commit, "")
    }

    /// Says why a file may be missing, after its name.
    pub fn hint(&self) -> &'static str {
        if self.hub.is_none() { " in the cache, and the hub is not being asked" } else { "" }
    }

    /// Has the hub asked again about files that the cache says it lacks. Returns whether there were any.
    pub fn forget_absences(&self, names: &[&str]) -> bool {
        let forget = |name: &&&str| fs::remove_file(self.cache.absence(&self.commit, name)).is_ok();
        self.hub.is_some() && names.iter().filter(forget).count() > 0
    }

    /// The paths of the files in one of its folders, if the hub says.
    pub fn list(&self, folder: &str) -> Vec<String> {
        #[derive(serde::Deserialize)]
        struct Listed {
            path: String,
        }
        let ask = |Hub { client, endpoint, id }: &Hub| {
            let url = format!("{endpoint}/api/models/{id}/tree/{}/{folder}", self.commit);
            let mut answer = client.ask(Method::GET, &url, None, Patience::None, |_| false).ok()?;
            serde_json::from_slice::<Vec<Listed>>(&answer.body_mut().read_to_vec().ok()?).ok()
        };
        self.hub.iter().flat_map(ask).flatten().map(|entry| entry.path).collect()
    }

    /// Where a file with a plain name is, after any download. None if the model has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let found = self.fetch(name)?;
        // Until a new commit's weights are here, the one before is what works offline.
        if found.is_some() && name.ends_with(".safetensors") {
            let _ = self.cache.set_commit(&self.revision, &self.commit);
        }
        Ok(found)
    }

    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let (cache, link) = (&self.cache, self.cache.link(&self.commit, name));
        let absence = cache.absence(&self.commit, name);
        let hub = match (link.is_file().then(|| cache.condition(&link)), &self.hub) {
            (Some(Condition::Sound), _) => return Ok(Some(link)),
            (Some(Condition::Doubtful), None) => {
                tracing::warn!("{link:?} may be damaged, and the hub is not being asked");
                return Ok(Some(link));
            }
            (Some(_), None) => {
                return Err(Error::read(&link, "it is damaged, and the hub is not being asked"));
            }
            (cached, Some(hub)) if cached.is_some() || !absence.exists() => hub,
            _ => return Ok(None),
        };
        let fetch = || -> Result<bool, BoxError> {
            let entry = match hub.look_up(&self.commit, name, Patience::Retries)? {
                Lookup::Found(entry) => Entry { commit: self.commit.clone(), ..entry },
                Lookup::Absent { is_certain } => {
                    let _ = is_certain
                        .then(|| sternwheel_kernels::write_whole(&absence, |_| io::Result::Ok(())));
                    return Ok(false);
                }
            };
            let (_lock, blob) = (cache.lock(&entry.etag, &self.id)?, cache.blob(&entry.etag));
            if !blob.is_file() || cache.condition(&blob) != Condition::Sound {
                let draft = cache.blob(&format!("{}.incomplete", entry.etag));
                cache.admit(&draft, &blob, entry.bytes, || hub.download(name, &entry, &draft))?;
            }
            Ok(cache.place(&blob, &link, name).map(|()| true)?)
        };
        let failure = |cause: BoxError| {
            let is_denied = matches!(cause.downcast_ref(), Some(Status(401 | 403)));
            let hint = if is_denied { format!("; {ACCESS}") } else { String::new() };
            Error::download(format!(
                "cannot download {name} of {} into {:?}: {cause}{hint}",
                self.id,
                cache.root()
            ))
        };
        Ok(fetch().map_err(failure)?.then_some(link))
    }
}

impl Hub {
    fn new(id: &str) -> Self {
        let endpoint = environment("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let saved = || {
            let chosen = environment("HF_TOKEN_PATH").map(|path| expand_home(path.into()));
            fs::read_to_string(chosen.or_else(|| Some(home()?.join("token")))?).ok()
        };
        let token = environment("HF_TOKEN")
            .or_else(|| environment("HUGGING_FACE_HUB_TOKEN"))
            .or_else(saved);
        let token = token.map(|token| token.trim().to_owned());
        let token =
            token.filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let time = |name| {
            Duration::try_from_secs_f64(environment(name)?.parse::<f64>().ok()?.min(1e6)).ok()
        };
        let mut client = Client::new(token, time("HF_HUB_DOWNLOAD_TIMEOUT"));
        client.lookup_time = time("HF_HUB_ETAG_TIMEOUT").or(Some(LOOKUP_TIME));
        Self { client, endpoint: endpoint.trim_end_matches('/').into(), id: id.into() }
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, revision.replace('/', "%2F"))
    }

    fn newest_commit(
        &self,
        revision: &str,
        patience: Patience,
    ) -> Result<Option<String>, BoxError> {
        for name in ["config.json", "adapter_config.json"] {
            if let Lookup::Found(entry) = self.look_up(revision, name, patience)? {
                return Ok(Some(entry.commit));
            }
        }
        Ok(None)
    }

    fn look_up(&self, revision: &str, name: &str, patience: Patience) -> Result<Lookup, BoxError> {
        // A redirect to a download already describes the file. One for a renamed model does not.
        let describes = |answer: &Answer| header(answer, "x-linked-etag").is_some();
        let answer =
            self.client.ask(Method::HEAD, &self.url(revision, name), None, patience, describes)?;
        let header = |name| header(&answer, name);
        match answer.status().as_u16() {
            404 => {
                let is_certain = header("x-error-code") == Some("EntryNotFound")
                    && header("x-repo-commit") == Some(revision);
                return Ok(Lookup::Absent { is_certain });
            }
            status @ 400.. => return Err(Status(status).into()),
            _ => {}
        }
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let [Some(commit), Some(etag)] =
            [header("x-repo-commit"), etag].map(|text| text.filter(|text| is_plain(text)))
        else {
            return Err("its answer names no commit and ETag, so it may not be a hub".into());
        };
        let length = header("content-length").filter(|_| answer.status().is_success());
        let bytes = header("x-linked-size").or(length).and_then(|bytes| bytes.parse().ok());
        Ok(Lookup::Found(Entry { commit: commit.into(), etag: etag.into(), bytes }))
    }

    /// Goes on from any earlier attempt.
    fn download(&self, name: &str, entry: &Entry, draft: &Path) -> Result<(), BoxError> {
        draft.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().create(true).append(true).open(draft)?;
        let size =
            entry.bytes.map_or(String::new(), |bytes| format!(" ({})", amount(bytes as f64)));
        tracing::info!("Downloading {name}{size}");
        let (url, mut most, mut failures) = (self.url(&entry.commit, name), 0, 0);
        loop {
            let held = file.metadata()?.len();
            if entry.bytes.is_some_and(|bytes| held >= bytes) {
                return Ok(file.sync_all()?);
            }
            let from = (held > 0).then_some(held);
            let answer = self.client.ask(Method::GET, &url, from, Patience::Retries, |_| false)?;
            let kept = match answer.status().as_u16() {
                200 => 0,
                206 => held,
                status => return Err(Status(status).into()),
            };
            file.set_len(kept)?;
            let room = entry.bytes.map_or(u64::MAX, |bytes| (bytes - kept).saturating_add(1));
            let from = answer.into_body().into_reader().take(room);
            let mut body = Progress { from, done: kept, total: entry.bytes.unwrap_or(0) };
            let mut buffered = io::BufWriter::with_capacity(1 << 20, &file);
            let copied = io::copy(&mut body, &mut buffered);
            buffered.flush()?;
            let Err(cause) = copied else { return Ok(file.sync_all()?) };
            let held = file.metadata()?.len();
            (failures, most) = if held > most { (0, held) } else { (failures + 1, most) };
            if failures == ATTEMPTS {
                return Err(cause.into());
            }
            std::thread::sleep(Duration::from_secs(failures.min(1) as u64));
        }
    }
}
