//! Requests that treat proxies, redirects and busy servers as Hugging Face's client does.

use crate::BoxError;
use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use std::time::Duration;
use sternwheel_runtime::environment;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

const MAX_REDIRECTS: usize = 20;
/// The seconds before each new attempt, unless the server says how many.
const PAUSES: [u64; 5] = [1, 2, 4, 8, 8];
/// Twice the hub's window for rate limits. A server that asks for longer is taken to refuse.
const MAX_PAUSE: u64 = 600;
const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
const SILENCE: Duration = Duration::from_secs(60);

pub type Answer = Response<Body>;

#[derive(Debug, thiserror::Error)]
#[error("it answers with status {0}")]
pub struct Status(pub u16);

/// What to do about a failure that may pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    None,
    Retries,
}

pub struct Client {
    agent: Agent,
    token: Option<String>,
    /// The limit for a `HEAD` request, if it has one of its own.
    pub lookup_time: Option<Duration>,
}

fn origin(uri: &Uri) -> (Option<&str>, String, u16) {
    let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
    (
        uri.scheme_str(),
        uri.host().unwrap_or_default().to_lowercase(),
        uri.port_u16().unwrap_or(usual),
    )
}

/// The one for an address's scheme, unless `NO_PROXY` lists its host or a domain above it.
fn proxy_for(uri: &Uri, environment: impl Fn(&str) -> Option<String>) -> Option<String> {
    let either = |name: String| environment(&name).or_else(|| environment(&name.to_uppercase()));
    let (scheme, host, port) = origin(uri);
    let names = [host.trim_matches(['[', ']']).into(), format!("{host}:{port}"), host];
    let is_listed = |entry: &str| {
        let entry = entry.trim().to_lowercase();
        let domain =
            entry.strip_prefix(&format!("{}://", scheme.unwrap_or_default())).unwrap_or(&entry);
        let domain = domain.trim_start_matches(['*', '.']);
        entry == "*"
            || names
                .iter()
                .any(|name: &String| name == domain || name.ends_with(&format!(".{domain}")))
    };
    if either("no_proxy".into()).is_some_and(|list| list.split(',').any(is_listed)) {
        return None;
    }
    either(format!("{}_proxy", scheme?)).or_else(|| either("all_proxy".into()))
}

/// Servers send characters that an address may not have, and other clients follow them all the same.
fn escaped(location: &[u8]) -> String {
    let query = location.iter().position(|&byte| byte == b'?').unwrap_or(usize::MAX);
    let escape = |(at, &byte): (usize, &u8)| match byte {
        b'[' | b']' if at < query => char::from(byte).into(),
        _ if !byte.is_ascii_graphic() || br#""<>[\]^`{|}"#.contains(&byte) => {
            format!("%{byte:02X}")
        }
        _ => char::from(byte).into(),
    };
    location.iter().enumerate().map(escape).collect()
}

pub fn header<'a>(answer: &'a Answer, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// The seconds that a busy server asks for.
fn asked_pause(answer: &Answer) -> Option<u64> {
    let header = |name| header(answer, name);
    let limit = header("ratelimit").map(|text| text.replace(' ', ""));
    let reset =
        limit.as_deref().and_then(|text| text.split_once(";r=0;t=")?.1.split([';', ',']).next());
    reset.or(header("retry-after"))?.trim().parse().ok()
}

impl Client {
    /// It trusts the system's certificates, and every wait has a limit. `silence` may lengthen that.
    pub fn new(token: Option<String>, silence: Option<Duration>) -> Self {
        let silence = Some(silence.unwrap_or_default().max(SILENCE));
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_resolve(Some(SILENCE / 2))
            .timeout_connect(Some(SILENCE / 2))
            .timeout_per_read(silence)
            .timeout_per_write(silence)
            .http_status_as_error(false)
            .max_redirects(0);
        Self { agent: config.build().new_agent(), token, lookup_time: None }
    }

    /// Asks for the bytes from `start` on, following redirects up to any that `is_enough`. The token goes
    /// only to the scheme, host and port of the first address.
    pub fn ask(
        &self,
        method: Method,
        url: &str,
        start: Option<u64>,
        patience: Patience,
        is_enough: impl Fn(&Answer) -> bool,
    ) -> Result<Answer, BoxError> {
        let (first, mut url, mut token) =
            (url.parse::<Uri>()?, url.to_owned(), self.token.as_ref());
        for _ in 0..MAX_REDIRECTS {
            let uri: Uri = url.parse()?;
            token = token.filter(|_| origin(&uri) == origin(&first));
            let mut request =
                Request::builder().method(&method).uri(uri).header("Accept-Encoding", "identity");
            if let Some(token) = token {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if let Some(start) = start {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let answer = self.send(request.body(())?, patience)?;
            let location = answer.headers().get("location");
            let Some(location) =
                location.filter(|_| answer.status().is_redirection() && !is_enough(&answer))
            else {
                return Ok(answer);
            };
            let location = escaped(location.as_bytes());
            let target =
                UriReferenceStr::new(&location)?.resolve_against(UriAbsoluteStr::new(&url)?);
            url = target.to_string().split('#').next().unwrap_or_default().into();
        }
        Err("it redirects without end".into())
    }

    fn send(&self, request: Request<()>, patience: Patience) -> Result<Answer, BoxError> {
        let proxy =
            proxy_for(request.uri(), environment).map(|url| Proxy::new(&url)).transpose()?;
        let mut pauses = PAUSES.into_iter().filter(|_| patience == Patience::Retries);
        loop {
            let ready = self.agent.configure_request(request.clone()).proxy(proxy.clone());
            let ready = ready
                .timeout_global(self.lookup_time.filter(|_| request.method() == Method::HEAD))
                .build();
            let (cause, asked): (BoxError, _) = match self.agent.run(ready) {
                Ok(answer) if PASSING_STATUSES.contains(&answer.status().as_u16()) => {
                    (Status(answer.status().as_u16()).into(), asked_pause(&answer))
                }
                // A certificate that is refused now will be refused again.
                Err(ureq::Error::Io(cause)) if cause.kind() != std::io::ErrorKind::InvalidData => {
                    (cause.into(), None)
                }
                Err(
                    cause @ (ureq::Error::Timeout(_)
                    | ureq::Error::HostNotFound
                    | ureq::Error::ConnectionFailed),
                ) => (cause.into(), None),
                result => return Ok(result?),
            };
            let pause =
                pauses.next().map(|usual| asked.map_or(usual, |seconds| seconds.saturating_add(1)));
            let Some(pause) = pause.filter(|&seconds| seconds <= MAX_PAUSE) else {
                return Err(cause);
            };
            let host = request.uri().host().unwrap_or_default();
            tracing::info!("Asking {host} again in {pause} s: {cause}");
            std::thread::sleep(Duration::from_secs(pause));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_chosen_by_scheme_and_passed_over_by_host() {
        let chosen = |url: &str, set: &[(&str, &str)]| {
            let variable = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.into());
            proxy_for(&url.parse().unwrap(), variable).unwrap_or_default()
        };
        let all = [("HTTPS_PROXY", "upper"), ("https_proxy", "lower"), ("ALL_PROXY", "any")];
        assert_eq!(chosen("https://hub.test/a", &all), "lower");
        assert_eq!(chosen("http://hub.test/a", &all), "any");
        assert_eq!(chosen("http://hub.test/a", &all[..2]), "");
        for (list, expected) in [
            ("*", ""),
            ("localhost, HUB.test", ""),
            (".test", ""),
            ("hub.test:443", ""),
            ("hub.test:80", "any"),
            ("b.test,", "any"),
        ] {
            assert_eq!(
                chosen("https://hub.test", &[all[2], ("NO_PROXY", list)]),
                expected,
                "{list}"
            );
        }
    }
}
