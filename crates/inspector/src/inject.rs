//! Putting secrets into a request's head, in the place of their placeholders.

use crate::connection::Session;
use crate::head::basic_login;
use crate::redact::{IN_QUERY, Replacement};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use memchr::memmem;
use percent_encoding::percent_encode;
use stockade_policy::secrets::PLACEHOLDER;

/// What has been put into one request.
#[derive(Default)]
pub struct Injected {
    /// The indexes of the secrets.
    pub secrets: Vec<usize>,
    /// Besides their values, what must be taken out of its reply.
    pub replacements: Vec<Replacement>,
}

/// A head could otherwise grow a thousandfold.
const MAX_PLACEHOLDERS: usize = 16;

fn has_placeholder(text: &[u8]) -> bool {
    memmem::find(text, PLACEHOLDER.as_bytes()).is_some()
}

impl Session {
    /// Fails with the rule that forbids it.
    pub async fn inject(&self, head: &mut Parts) -> Result<Injected, String> {
        let mut injected = Injected::default();
        for (_, value) in head.headers.iter_mut() {
            let text = match basic_login(value.as_bytes()).filter(|it| has_placeholder(it)) {
                Some(login) => {
                    let real = self.fill_in(&login, &mut injected).await?;
                    injected.replacements.push(Replacement::in_base64(&real, &login));
                    format!("Basic {}", BASE64_STANDARD.encode(real)).into()
                }
                None if has_placeholder(value.as_bytes()) => {
                    self.fill_in(value.as_bytes(), &mut injected).await?
                }
                None => continue,
            };
            *value =
                HeaderValue::from_bytes(&text).map_err(|_| "a secret cannot be in a header")?;
            // It then stays out of HTTP/2's compression, whose size would tell of a right guess.
            value.set_sensitive(true);
        }
        if let Some(query) = head.uri.query().filter(|it| has_placeholder(it.as_bytes())) {
            let target =
                format!("{}?{}", head.uri.path(), self.fill_query(query, &mut injected).await?);
            let mut parts = head.uri.clone().into_parts();
            parts.path_and_query = target.parse().ok();
            head.uri = Uri::from_parts(parts).map_err(|_| "the URL is too long")?;
        }
        Ok(injected)
    }

    /// A placeholder inside a longer value is left, as it is in a body.
    async fn fill_query(&self, query: &str, injected: &mut Injected) -> Result<String, String> {
        let mut pairs = Vec::new();
        for pair in query.split('&') {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let found = self.inspector.values.placeholder_at(value.as_bytes());
            let Some((index, _)) = found.filter(|&(_, length)| length == value.len()) else {
                pairs.push(pair.to_owned());
                continue;
            };
            let secret = &self.inspector.policy.inspection.secrets[index];
            if secret.query.as_deref() != Some(key) {
                return Err(format!(
                    "{} goes in headers, and in the query key that its `query` names",
                    secret.origin
                ));
            }
            let real = self.fill_in(value.as_bytes(), injected).await?;
            pairs.push(format!("{key}={}", percent_encode(&real, IN_QUERY)));
        }
        Ok(pairs.join("&"))
    }

    async fn fill_in(&self, mut text: &[u8], injected: &mut Injected) -> Result<Vec<u8>, String> {
        let (to, mut filled) = (&self.to, Vec::new());
        while let Some(at) = memmem::find(text, PLACEHOLDER.as_bytes()) {
            let found = self.inspector.values.placeholder_at(&text[at..]);
            let (index, length) = found.ok_or("it has a placeholder for no secret of this run")?;
            let secret = &self.inspector.policy.inspection.secrets[index];
            if !secret.is_for(&to.host, to.port) {
                return Err(format!("{} is not for this host", secret.origin));
            }
            if !to.is_tls && !secret.plain_hosts.iter().any(|it| it.covers(&to.host, to.port)) {
                return Err(format!("{} is sent only over TLS", secret.origin));
            }
            if injected.secrets.len() == MAX_PLACEHOLDERS {
                return Err(format!("it has more than {MAX_PLACEHOLDERS} placeholders"));
            }
            injected.secrets.push(index);
            filled.extend(&text[..at]);
            filled.extend(self.inspector.value_of(index).await);
            text = &text[at + length..];
        }
        filled.extend(text);
        Ok(filled)
    }
}
