//! Downloads, from a stand-in for the hub on loopback.

use crate::support::*;
use sha2::{Digest, Sha256};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

const EVAL: &str = "eval job.toml data.eval_path=language/lines.jsonl";
const CACHE: &str = "hf/hub/models--makers--tiny";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// Each answer breaks off after 4000 bytes.
    Breaks,
    FlipsAByte,
    NamesAPath,
    /// Something on the way answers 404 for the weights.
    Gateway,
    /// The first request for the weights is over the rate limit.
    IsBusy,
    /// The first download of a small file is spoilt.
    Garbles,
    /// There is a newer commit.
    MovesOn,
    /// The weights are at this port.
    Elsewhere(u16),
}

/// Serves `makers/tiny` to the holder of one token, with its weights behind a redirect.
struct Hub {
    address: String,
    /// Each one's first line, and whether it had a token.
    requests: Arc<Mutex<Vec<(String, bool)>>>,
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn answer(request: &[String], model: &Path, fault: Fault) -> (String, Vec<u8>) {
    let header = |name: &str| {
        request.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
    };
    let path = request[0].split([' ', '?']).nth(1).unwrap();
    let name = path.rsplit('/').next().unwrap();
    if let Some(rest) = path.strip_prefix("/makers/older-name/") {
        let host = header("host: ").unwrap();
        return (format!("308 Moved\r\nLocation: http://{host}/makers/old-name/{rest}"), vec![]);
    }
    if let Some(rest) = path.strip_prefix("/makers/old-name/") {
        return (format!("307 Moved\r\nLocation: /makers/tiny/{rest}?a=b|c&d[0]=e f"), vec![]);
    }
    if !path.starts_with("/store/") && header("authorization: ").as_deref() != Some("bearer secret")
    {
        return ("401 Unauthorized".into(), vec![]);
    }
    match fault {
        Fault::Gateway if name.ends_with(".safetensors") => {
            return ("404 Not Found".into(), vec![]);
        }
        Fault::IsBusy if name.ends_with(".safetensors") => {
            return ("429 Busy\r\nRetry-After: 0".into(), vec![]);
        }
        _ => {}
    }
    let Ok(mut bytes) = std::fs::read(model.join(name)) else {
        return (
            "404 Not Found\r\nX-Error-Code: EntryNotFound\r\nX-Repo-Commit: c0ffee".into(),
            vec![],
        );
    };
    let hash = sha256(&bytes);
    let commit = match fault {
        Fault::NamesAPath => "../../out",
        Fault::MovesOn => "decaf",
        _ => "c0ffee",
    };
    if !name.ends_with(".safetensors") {
        bytes[9] ^= u8::from(fault == Fault::Garbles);
        return (
            format!("200 OK\r\nX-Repo-Commit: {commit}\r\nETag: W/\"{}\"", &hash[..40]),
            bytes,
        );
    }
    if !path.starts_with("/store/") {
        let store = if let Fault::Elsewhere(port) = fault {
            format!("//127.0.0.1:{port}")
        } else {
            String::new()
        };
        let linked = format!("X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {}", bytes.len());
        return (
            format!(
                "302 Found\r\nX-Repo-Commit: {commit}\r\n{linked}\r\nLocation: {store}/store/{name}"
            ),
            vec![],
        );
    }
    bytes[5000] ^= u8::from(fault == Fault::FlipsAByte);
    match header("range: bytes=") {
        Some(range) => (
            "206 Partial Content".into(),
            bytes.split_off(range.trim_end_matches('-').parse().unwrap()),
        ),
        None => ("200 OK".into(), bytes),
    }
}

impl Hub {
    fn start(model: PathBuf, mut fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            address: format!("http://{}/", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = hub.requests.clone();
        let serve = move |mut stream: TcpStream| {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let is_signed =
                request.iter().any(|line| line.to_lowercase().starts_with("authorization"));
            requests.lock().unwrap().push((request[0].clone(), is_signed));
            let (head, body) = answer(&request, &model, fault);
            if head.starts_with("429") || fault == Fault::Garbles && request[0].starts_with("GET") {
                fault = Fault::None;
            }
            let head = format!(
                "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            stream.write_all(head.as_bytes()).unwrap();
            let most = if fault == Fault::Breaks { 4000 } else { usize::MAX };
            if request[0].starts_with("GET") {
                // A client hangs up once it has seen a status that it does not want.
                let _ = stream.write_all(&body[..body.len().min(most)]);
            }
        };
        std::thread::spawn(move || listener.incoming().map(Result::unwrap).for_each(serve));
        hub
    }

    fn evaluate(&self, folder: &Folder, token: &str, id: &str) -> Finished {
        self.run(folder, &[("HF_TOKEN", token)], &format!("{EVAL} model.pretrained={id}"))
    }

    fn run(&self, folder: &Folder, more: &[(&str, &str)], line: &str) -> Finished {
        folder.run_with(
            &[&[("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", &self.address)], more].concat(),
            line,
        )
    }
}

#[test]
fn a_model_is_fetched_once_into_the_shared_cache_and_then_works_offline() {
    let folder = Folder::with_language_models();
    let expected = folder.succeed(&format!("{EVAL} model.pretrained=language/llama")).stdout;
    let offline = || folder.run(&format!("{EVAL} model.pretrained=makers/tiny"));
    assert_refused(&offline(), 2, &["model.pretrained", "offline mode is on"]);

    let hub = Hub::start(folder.path("language/llama"), Fault::Breaks);
    let first = hub.evaluate(&folder, "secret", "makers/tiny");
    assert!(first.stdout == expected && !first.stderr.contains("secret"), "{}", first.stderr);
    let shard = "model-00001-of-00002.safetensors";
    let blob = Path::new("../../blobs")
        .join(sha256(&std::fs::read(folder.path("language/llama").join(shard)).unwrap()));
    assert_eq!(
        folder.path(&format!("{CACHE}/snapshots/c0ffee/{shard}")).read_link().unwrap(),
        blob
    );
    assert_eq!(folder.read(&format!("{CACHE}/refs/main")), "c0ffee");

    hub.requests.lock().unwrap().clear();
    folder.write("hf/token", "secret\n");
    assert_eq!(hub.evaluate(&folder, "", "makers/tiny").stdout, expected);
    assert_eq!(
        *hub.requests.lock().unwrap(),
        [
            "HEAD /makers/tiny/resolve/main/config.json",
            "GET /api/models/makers/tiny/tree/c0ffee/additional_chat_templates"
        ]
        .map(|line| (format!("{line} HTTP/1.1"), true))
    );
    assert_eq!(offline().stdout, expected);
    let into_cache = format!(
        "train job.toml model.pretrained=makers/tiny output.model_dir={CACHE}/snapshots/c0ffee"
    );
    assert_refused(&folder.run(&into_cache), 2, &["the job uses that file"]);
    assert_eq!(hub.evaluate(&folder, "", "makers/older-name").stdout, expected);
    let refused = hub.evaluate(&folder, "stale", "makers/tiny");
    assert!(
        refused.stdout == expected && refused.stderr.contains("Using the cached"),
        "{}",
        refused.stderr
    );
}

#[test]
fn a_refusal_or_a_bad_download_is_explained_and_nothing_bad_is_kept() {
    let folder = Folder::with_language_models();
    let hub = |model: &str, fault| Hub::start(folder.path(model), fault);
    let evaluate = |hub: Hub, token| hub.evaluate(&folder, token, "makers/tiny");
    assert_refused(&evaluate(hub("language/gpt2", Fault::None), ""), 2, &["401", "HF_TOKEN"]);
    assert_refused(
        &evaluate(hub("nothing", Fault::None), "secret"),
        2,
        &["the hub has no such model"],
    );
    assert_refused(
        &evaluate(hub("language/gpt2", Fault::NamesAPath), "secret"),
        1,
        &["may not be a hub"],
    );
    assert_refused(
        &evaluate(hub("language/gpt2", Fault::Garbles), "secret"),
        1,
        &["config.json", "its checksum is"],
    );
    assert_refused(
        &evaluate(hub("language/gpt2", Fault::FlipsAByte), "secret"),
        1,
        &["model.safetensors", "its checksum is"],
    );
    assert_eq!(
        evaluate(hub("language/gpt2", Fault::None), "secret").stdout,
        folder.succeed(EVAL).stdout
    );
}

#[test]
fn a_passing_fault_is_waited_out_and_leaves_nothing_in_the_shared_cache() {
    let folder = Folder::with_language_models();
    let evaluate = |fault| {
        Hub::start(folder.path("language/gpt2"), fault).evaluate(&folder, "secret", "makers/tiny")
    };
    assert_refused(&evaluate(Fault::Gateway), 2, &["has no weights"]);
    assert!(!folder.path(&format!("{CACHE}/.no_exist/c0ffee/model.safetensors")).exists());
    // Nor is such a note believed, whoever left it.
    folder.write(&format!("{CACHE}/.no_exist/c0ffee/model.safetensors"), "");
    let waited = evaluate(Fault::IsBusy);
    assert!(
        waited.stdout == folder.succeed(EVAL).stdout && waited.stderr.contains("again in 1 s"),
        "{}",
        waited.stderr
    );
}

#[test]
fn a_damaged_file_in_the_cache_is_fetched_again_or_refused() {
    let folder = Folder::with_language_models();
    let hub = Hub::start(folder.path("language/gpt2"), Fault::None);
    let expected = hub.evaluate(&folder, "secret", "makers/tiny").stdout;
    for name in ["model.safetensors", "tokenizer.json"] {
        let path = format!("{CACHE}/snapshots/c0ffee/{name}");
        let mut bytes = folder.bytes(&path);
        *bytes.iter_mut().nth_back(9).unwrap() ^= 1;
        folder.write(&path, bytes);
        assert_refused(
            &folder.run(&format!("{EVAL} model.pretrained=makers/tiny")),
            2,
            &[name, "it is damaged"],
        );
        assert_eq!(hub.evaluate(&folder, "secret", "makers/tiny").stdout, expected);
    }
}

#[test]
fn a_token_goes_only_to_the_hub_and_only_if_it_may() {
    let folder = Folder::with_language_models();
    let store = Hub::start(folder.path("language/gpt2"), Fault::None);
    let port = store.address.trim_end_matches('/').rsplit(':').next().unwrap().parse().unwrap();
    let (hub, line) = (
        Hub::start(folder.path("language/gpt2"), Fault::Elsewhere(port)),
        format!("{EVAL} model.pretrained=makers/tiny"),
    );
    let withheld =
        hub.run(&folder, &[("HF_TOKEN", "secret"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], &line);
    assert_refused(&withheld, 2, &["401"]);
    // A proxy for another scheme is not used, so the store hears of nothing but the weights.
    let variables =
        [("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "secret"), ("HTTPS_PROXY", &store.address)];
    assert_eq!(hub.run(&folder, &variables, &line).status, 0);
    assert_eq!(
        *store.requests.lock().unwrap(),
        [("GET /store/model.safetensors HTTP/1.1".into(), false)]
    );
}

#[test]
fn an_adapter_names_the_commit_of_its_base_and_is_read_with_that() {
    let folder = Folder::with_language_models();
    let hub = Hub::start(folder.path("language/gpt2"), Fault::None);
    let job =
        "train job.toml model.pretrained=makers/tiny model.lora_rank=2 output.adapter_dir=adapter";
    assert_eq!(hub.run(&folder, &[("HF_TOKEN", "secret")], job).status, 0);
    assert_eq!(folder.json("adapter/adapter_config.json")["revision"], "c0ffee");
    folder.write(&format!("{CACHE}/refs/main"), "decaf");
    folder.succeed(&format!("{EVAL} model.pretrained=adapter"));
}

#[test]
fn a_cached_model_outlasts_a_new_commit_a_silent_hub_and_a_dead_proxy() {
    let folder = Folder::with_language_models();
    let (hub, line) = (
        |fault| Hub::start(folder.path("language/gpt2"), fault),
        format!("{EVAL} model.pretrained=makers/tiny"),
    );
    let expected = hub(Fault::None).evaluate(&folder, "secret", "makers/tiny").stdout;
    let newer = hub(Fault::MovesOn);
    assert_eq!(
        newer
            .run(
                &folder,
                &[("HF_TOKEN", "secret")],
                "preview job.toml model.pretrained=makers/tiny"
            )
            .status,
        0
    );
    assert_eq!(folder.succeed(&line).stdout, expected);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let [endpoint, proxy] =
        ["http", "socks5"].map(|scheme| format!("{scheme}://{}", silent.local_addr().unwrap()));
    for way in [("HF_ENDPOINT", &*endpoint), ("http_proxy", &proxy)] {
        let ended = newer.run(
            &folder,
            &[way, ("no_proxy", "none.test"), ("HF_HUB_ETAG_TIMEOUT", "0.2")],
            &line,
        );
        assert!(
            ended.stdout == expected && ended.stderr.contains("Using the cached"),
            "{}",
            ended.stderr
        );
    }
    newer.evaluate(&folder, "secret", "makers/tiny");
    assert_eq!(folder.read(&format!("{CACHE}/refs/main")), "decaf");
}
