//! One request and its reply: each check in turn.

use crate::body::{self, Body, Buffered, SMALL, Searched};
use crate::connection::Session;
use crate::leaks::Scanner;
use crate::log::shortened;
use crate::protocol::Event;
use crate::range::Range;
use crate::redact::{Redactor, reach};
use crate::websocket::Tunnel;
use crate::{Error, head, push, reply};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use percent_encoding::percent_decode_str;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use stockade_jail::sys::lock;
use stockade_policy::profile::Limit;
use stockade_policy::{Denial, Flag, HttpRequest, Operation, Verdict};

/// Why a request has no reply from its server.
enum Stop {
    Refused(Verdict),
    OverLimit(Verdict),
    Busy,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

struct Exchange {
    session: Arc<Session>,
    /// Its method and URL, as a denial names it.
    target: String,
    record: HttpRequest,
    /// It is on the list already, with no status, in case no reply ever comes.
    is_listed: bool,
    /// Set if its body is refused on the way.
    refusal: Arc<OnceLock<Verdict>>,
}

/// Fails if the client's connection is to be closed as the server's was, so that it may try again.
pub async fn answer(
    session: Arc<Session>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Error> {
    let count = session.is_http2().then(|| session.replying.clone());
    let (head, body) = request.into_parts();
    let record = HttpRequest::new(
        &shortened(head.method.as_str()),
        &shortened(&format!("{}{}", session.to, head.uri.path())),
    );
    let target = format!("{} {}", record.method, record.url);
    let mut exchange =
        Exchange { session, target, record, is_listed: false, refusal: Arc::default() };
    let outcome = exchange.pass_on(head, body).await;
    let reply = exchange.conclude(outcome)?;
    Ok(match count {
        Some(count) => reply.map(|body| body::counted(body, count)),
        None => reply,
    })
}

fn own_reply(status: StatusCode, text: impl std::fmt::Display) -> Response<Body> {
    let body = Full::new(Bytes::from(format!("stockade: {text}\n"))).map_err(Error::from);
    let mut reply = Response::new(body.boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

impl Session {
    pub fn scanner(&self) -> Option<Scanner> {
        let exempt = &self.inspector.policy.inspection.allow_keys;
        let is_exempt = exempt.iter().any(|(hosts, _)| hosts.covers(&self.to.host, self.to.port));
        (!is_exempt).then(|| Scanner::new(self.inspector.leaks().clone()))
    }

    pub fn refuse_leak(&self, target: String, found: &str) -> Verdict {
        Verdict::denied(
            target,
            format!("it carries {found}"),
            [Flag::AllowKeys.with(self.to.authority())],
        )
    }

    fn find_leak(&self, head: &Parts) -> Option<String> {
        let url = head.uri.path_and_query().map_or("", |it| it.as_str());
        let mut text = Vec::from_iter(percent_decode_str(url));
        for part in [url, head.method.as_str()] {
            text.push(b'\n');
            text.extend(part.as_bytes());
        }
        for (name, value) in &head.headers {
            let login = head::basic_login(value.as_bytes()).unwrap_or_default();
            for part in [name.as_ref(), value.as_bytes(), &login] {
                text.push(b'\n');
                text.extend(part);
            }
        }
        self.inspector.leaks().find(&text)
    }
}

impl Exchange {
    fn refused(&self, rule: impl std::fmt::Display) -> Stop {
        Stop::Refused(Verdict::denied(self.target.clone(), rule, None))
    }

    fn judge(&mut self, head: &Parts, is_searched: bool) -> Result<(), Stop> {
        let Session { inspector, to, .. } = &*self.session;
        let inspection = &inspector.policy.inspection;
        if let Some(found) = is_searched.then(|| self.session.find_leak(head)).flatten() {
            // It may be in the path.
            self.record = HttpRequest::new("*", &to.to_string());
            return Err(Stop::Refused(self.session.refuse_leak(to.to_string(), &found)));
        }
        let is_restricted = inspection.restricts(&to.host, to.port) || inspection.push.is_some();
        if let Some(cause) = head::objection(head, to, is_restricted) {
            return Err(self.refused(cause));
        }
        let verdict = inspection.judge(head.method.as_str(), to, head.uri.path());
        if verdict.allowed { Ok(()) } else { Err(Stop::Refused(verdict)) }
    }

    /// An HTTP/2 stream that is answered before its end is reset, and some clients then drop the reply.
    async fn hear_out(&self, mut body: Buffered, stop: Stop) -> Stop {
        if self.session.is_http2() && body::is_small(body.size_hint()) {
            while let Some(Ok(_)) = body.frame().await {}
        }
        stop
    }

    async fn pass_on(&mut self, mut head: Parts, body: Incoming) -> Result<Response<Body>, Stop> {
        let session = self.session.clone();
        let Session { inspector, to, .. } = &*session;
        let policy = &inspector.policy;
        let scanner = session.scanner();
        let is_searched = scanner.is_some();
        let (target, refusal) = (self.target.clone(), self.refusal.clone());
        let body =
            Searched { body: Some(body), scanner, session: session.clone(), target, refusal };
        let mut body = Buffered::new(body.boxed_unsync(), session.sending.clone());

        if let Err(stop) = self.judge(&head, is_searched) {
            return Err(self.hear_out(body, stop).await);
        }
        let permit = inspector.requests.clone().try_acquire_owned().map_err(|_| Stop::Busy)?;
        let is_upgrade =
            body.is_whole() && head::has_item(&head.headers, header::UPGRADE, "websocket");
        let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| is_upgrade);
        head::prepare(&mut head, to, upgrade.is_some())?;
        let injected = match session.inject(&mut head).await {
            Ok(injected) => injected,
            Err(rule) => return Err(self.hear_out(body, self.refused(rule)).await),
        };
        let has_secrets = policy.inspection.secrets.iter().any(|it| it.is_for(&to.host, to.port));
        let mut range = None;
        if has_secrets {
            reply::accept_only_what_can_be_read(&mut head.headers);
            range = Range::widen(&mut head.headers, reach(&inspector.values.replacements()) as u64);
        }
        if body::is_small(body.size_hint()) {
            body.read_ahead(SMALL).await?;
        }
        if let Some((most, origin)) = policy.limits.get(&Limit::Requests)
            && !inspector.log.admit(*most)
        {
            return Err(Stop::OverLimit(Verdict::denied(self.target.clone(), origin, None)));
        }
        let mut pushing = None;
        if policy.inspection.push.is_some() && push::may_change_refs(&head) {
            pushing = Some(inspector.pushes.acquire().await?);
            push::judge(&session, &head, &mut body).await?.map_err(|rule| self.refused(rule))?;
        }

        self.record.secrets =
            injected.secrets.iter().map(|&it| policy.inspection.secrets[it].name.clone()).collect();
        self.record.secrets.sort();
        self.record.secrets.dedup();
        inspector.log.record(&self.record, None);
        self.is_listed = true;
        session.may_upgrade.store(upgrade.is_some(), Relaxed);
        let is_head = head.method == hyper::Method::HEAD;
        let mut response =
            session.sender.send(Request::from_parts(head, body.boxed_unsync())).await?;
        drop(pushing);

        if response.status() == StatusCode::UNAUTHORIZED {
            for &secret in &injected.secrets {
                inspector.values.note_refusal(secret);
            }
        }
        let redactor = has_secrets
            .then(|| Redactor::new(inspector.values.replacements(), injected.replacements));
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let inside = upgrade.filter(|_| Tunnel::is_accepted(response.headers()));
            let inside = inside.ok_or("it switched to a protocol that cannot be inspected")?;
            let (outside, target) = (hyper::upgrade::on(&mut response), self.target.clone());
            *lock(&session.tunnel) =
                Some(Tunnel { inside, outside, redactor: redactor.clone(), target });
        } else {
            session.may_upgrade.store(false, Relaxed);
        }
        Ok(reply::pass_on(response, is_head, redactor, range, permit).await?)
    }

    fn conclude(mut self, outcome: Result<Response<Body>, Stop>) -> Result<Response<Body>, Error> {
        let Session { inspector, to, .. } = &*self.session;
        let forbidden = |verdict: &Verdict| {
            own_reply(StatusCode::FORBIDDEN, Denial::new(Operation::Request, verdict.clone()))
        };
        let answer = match (outcome, self.refusal.get()) {
            (Ok(response), _) => Ok(response),
            (Err(_), Some(verdict)) => {
                self.record.refused = !self.is_listed;
                Ok(forbidden(verdict))
            }
            (Err(ref stop @ (Stop::Refused(ref verdict) | Stop::OverLimit(ref verdict))), _) => {
                self.record.refused = true;
                inspector.deny(verdict, matches!(stop, Stop::OverLimit(_)));
                Ok(forbidden(verdict))
            }
            (Err(Stop::Busy), _) => {
                Ok(own_reply(StatusCode::SERVICE_UNAVAILABLE, "too many requests are open at once"))
            }
            (Err(Stop::Failed(error)), _) if self.session.is_http2() && was_not_taken(&error) => {
                self.session.is_spent.notify_one();
                Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into())
            }
            (Err(Stop::Failed(error)), _) if has_closed(&error) => Err(error),
            (Err(Stop::Failed(error)), _) => {
                let note = format!("a request to {to} failed: {error}");
                inspector.tell(Event::Note(note.clone()));
                let mut reply = own_reply(StatusCode::BAD_GATEWAY, note);
                if !self.session.has_server() {
                    reply
                        .headers_mut()
                        .insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok(reply)
            }
        };
        self.record.status = answer.as_ref().ok().map(|reply| reply.status().as_u16());
        inspector.log.record(&self.record, self.is_listed.then_some(None));
        answer
    }
}

/// Whether the server's connection or stream ended, rather than its reply being unfit.
fn has_closed(error: &Error) -> bool {
    error.downcast_ref::<hyper::Error>().is_some_and(|it| !it.is_parse())
}

/// Whether the server is sure not to have acted on the request, so that the client may send it again.
fn was_not_taken(error: &Error) -> bool {
    let cause = error.source().and_then(|it| it.downcast_ref::<h2::Error>());
    error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_canceled)
        || cause.is_some_and(|it| it.is_go_away() && it.is_remote())
}
