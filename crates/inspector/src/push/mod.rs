//! Judging a push by git's smart HTTP protocol (gitprotocol-http and gitprotocol-pack).
//!
//! An update says which commit it replaces, and the server holds it to that. It goes forward if
//! that commit is an ancestor of the new one. The pack shows that, or else the server is asked.

pub mod commands;
pub mod commits;

use crate::Error;
use crate::body::Buffered;
use crate::connection::Session;
use commands::{Update, pkt_line};
use gix_hash::ObjectId;
use http_body_util::{BodyExt, Full};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;

const SERVICE: &str = "git-receive-pack";
/// Where in a repository forges take large files.
const LFS: [&str; 2] = ["info/lfs/", "gitlab-lfs/"];
/// git puts the commits first, and this holds some twenty thousand.
const MAX_READ: usize = 8 << 20;
const MAX_ASKED: usize = 256;

/// Why a push is refused.
type Judgement = Result<(), String>;

pub fn may_change_refs(head: &Parts) -> bool {
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy().to_lowercase();
    let types = crate::head::items(&head.headers, header::CONTENT_TYPE);
    let in_repository = path.split_once(".git/").map(|(_, rest)| rest);
    match head.method.as_str() {
        "GET" | "HEAD" => false,
        // git's older protocol writes refs by WebDAV, and cannot do without a lock.
        "LOCK" | "MOVE" | "COPY" => true,
        "PUT" | "DELETE"
            if in_repository.is_some_and(|it| !LFS.iter().any(|lfs| it.starts_with(lfs))) =>
        {
            true
        }
        _ => path.contains(SERVICE) || types.iter().any(|it| it.contains(SERVICE)),
    }
}

pub async fn judge(
    session: &Session,
    head: &Parts,
    body: &mut Buffered,
) -> Result<Judgement, Error> {
    let repository = head.uri.path().strip_suffix(SERVICE);
    let is_plain =
        head.method == Method::POST && !head.headers.contains_key(header::CONTENT_ENCODING);
    let Some(repository) = repository.filter(|_| is_plain) else {
        return Ok(
            Err("git.push takes pushes only as git sends them by its smart protocol".into()),
        );
    };
    body.read_ahead(MAX_READ).await?;
    let (updates, pack) = match commands::parse(&body.start) {
        Ok(parsed) => parsed,
        Err(cause) => return Ok(Err(format!("git.push: {cause}"))),
    };
    let listed = session.inspector.policy.inspection.push.as_deref().unwrap_or_default();
    let mut graph = None;
    for Update { old, new, name } in &updates {
        let shown = format!("{name:.200}");
        let Some((_, origin)) = listed.iter().find(|(refs, _)| refs.matches(name)) else {
            return Ok(Err(format!("git.push does not list {shown}")));
        };
        if new.is_null() {
            return Ok(Err(format!("{origin} does not let {shown} be deleted")));
        }
        if old.is_null() || old == new {
            continue;
        }
        let graph = graph.get_or_insert_with(|| commits::Graph::of_pack(pack, new.kind()));
        let goes_forward = !name.starts_with("refs/tags/")
            && match graph.search(*new, *old) {
                Ok(()) => true,
                Err(beyond) => is_ancestor(session, head, repository, *old, &beyond).await?,
            };
        if !goes_forward {
            return Ok(Err(format!(
                "{origin} lets {shown} only go forward, and this push is forced"
            )));
        }
    }
    Ok(Ok(()))
}

/// Asks the server for `old`, as one who has `commits`. The pack is empty exactly if one of those
/// descends from it.
async fn is_ancestor(
    session: &Session,
    head: &Parts,
    repository: &str,
    old: ObjectId,
    commits: &[ObjectId],
) -> Result<bool, Error> {
    if commits.is_empty() {
        return Ok(false);
    }
    let format = if old.as_slice().len() == 32 { " object-format=sha256" } else { "" };
    let mut question = pkt_line(&format!("want {old}{format}")) + "0000";
    question.extend(commits.iter().take(MAX_ASKED).map(|id| pkt_line(&format!("have {id}"))));
    question += &pkt_line("done");
    let mut request = Request::new(Full::from(question).map_err(Error::from).boxed_unsync());
    *request.method_mut() = Method::POST;
    *request.version_mut() = head.version;
    let mut uri = head.uri.clone().into_parts();
    uri.path_and_query = Some(format!("{repository}git-upload-pack").parse()?);
    *request.uri_mut() = uri.try_into()?;
    for name in [header::HOST, header::AUTHORIZATION, header::COOKIE, header::USER_AGENT] {
        if let Some(value) = head.headers.get(&name) {
            request.headers_mut().insert(name, value.clone());
        }
    }
    let kind = HeaderValue::from_static("application/x-git-upload-pack-request");
    request.headers_mut().insert(header::CONTENT_TYPE, kind);
    // In HTTP/1 the server may close after its answer, and the push is still to be sent.
    let mut tasks = tokio::task::JoinSet::new();
    let sender = match session.is_http2() {
        true => &session.sender,
        false => &session.inspector.connect_again(session.id, &session.to, &mut tasks).await?,
    };
    let response = sender.send(request).await?;
    if response.status() != StatusCode::OK {
        return Err(format!(
            "asked whether a push goes forward, the server answered {}",
            response.status()
        )
        .into());
    }
    let mut answer = Buffered::new(response.into_body().map_err(Error::from).boxed_unsync(), ());
    // If it is longer, it is not empty.
    answer.read_ahead(64 << 10).await?;
    Ok(commands::has_empty_pack(&answer.start))
}
