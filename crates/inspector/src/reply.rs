//! Passing on a server's reply, with placeholders in the place of any secrets that it quotes.

use crate::body::{self, Body, Buffered, Polled, SMALL};
use crate::grpc::Messages;
use crate::range::Range;
use crate::redact::{Hold, Redactor};
use crate::{Error, head};
use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Response, StatusCode, Version};
use sirocco::Format;
use sirocco::inflate::Decoder;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Sleep, sleep};

/// After this long with nothing more, the last word of a stream is passed on.
const PAUSE: Duration = Duration::from_millis(100);
/// DEFLATE's history takes a quarter of it.
const INFLATED: usize = 128 << 10;

pub fn accept_only_what_can_be_read(headers: &mut HeaderMap) {
    headers.remove("grpc-accept-encoding");
    if headers.contains_key(header::ACCEPT_ENCODING) {
        let takes_gzip =
            head::items(headers, header::ACCEPT_ENCODING).iter().any(|it| it.starts_with("gzip"));
        // A part of a compressed body cannot be read by itself.
        let coding =
            if takes_gzip && !headers.contains_key(header::RANGE) { "gzip" } else { "identity" };
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static(coding));
    }
}

fn redact_headers(headers: &mut HeaderMap, redactor: &Redactor) -> Result<(), Error> {
    for (name, value) in headers.iter_mut() {
        if redactor.is_in_name(name.as_ref()) {
            return Err("the name of a header in its reply has a secret in it".into());
        }
        if let Some(clean) = redactor.whole(value.as_bytes()) {
            *value = HeaderValue::from_maybe_shared(clean)?;
        }
    }
    Ok(())
}

/// Makes the head fit to send on the client's connection. `has_length` is about its body.
fn reframe(head: &mut Parts, has_length: bool) -> Result<(), Error> {
    let headers = &mut head.headers;
    if head::has_other_coding(headers) {
        return Err("its reply has a transfer coding other than chunked".into());
    }
    let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    let ends_by_closing = head.version != Version::HTTP_2 && !is_chunked && !has_length;
    let closes = head::has_item(headers, header::CONNECTION, "close")
        || head.version == Version::HTTP_10
            && !head::has_item(headers, header::CONNECTION, "keep-alive");
    head::strip_hop_by_hop(headers, is_upgrade);
    if is_chunked {
        headers.remove(header::CONTENT_LENGTH);
    }
    if (closes || ends_by_closing) && !is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // In chunks, a reply that may have been cut short would look whole. Only 1.0 goes without them.
    if head.version != Version::HTTP_2 {
        head.version = if ends_by_closing { Version::HTTP_10 } else { Version::HTTP_11 };
    }
    Ok(())
}

fn has_type(head: &Parts, kind: &str) -> bool {
    head::items(&head.headers, header::CONTENT_TYPE).iter().any(|it| it.starts_with(kind))
}

fn redact_body(
    head: &mut Parts,
    body: Body,
    redactor: Redactor,
    range: Option<Range>,
) -> Result<Body, Error> {
    head.headers.remove(header::CONTENT_LENGTH);
    let inflater = Inflater::for_reply(&mut head.headers)?;
    let range = range.filter(|_| head.status == StatusCode::PARTIAL_CONTENT);
    if range.is_some() && inflater.is_some() {
        return Err("a part of a compressed reply cannot be searched for secrets".into());
    }
    let messages = has_type(head, "application/grpc").then(Messages::default);
    let redactor =
        if range.is_some() || messages.is_some() { redactor.keeping_lengths() } else { redactor };
    let body = Redacted {
        body: Some(body),
        inflater,
        next: None,
        messages,
        redactor,
        pause: None,
        trailers: None,
    };
    match range {
        Some(range) => range.narrow(head, body.boxed_unsync()),
        None => Ok(body.boxed_unsync()),
    }
}

/// There is a `redactor` if the host has a secret, and then a `range` if the client asked for one.
pub async fn pass_on(
    response: Response<Incoming>,
    is_head: bool,
    redactor: Option<Redactor>,
    range: Option<Range>,
    permit: OwnedSemaphorePermit,
) -> Result<Response<Body>, Error> {
    let (mut head, body) = response.into_parts();
    // hyper would reset the client's stream with the server's own code, which can be NO_ERROR.
    let body = body
        .map_err(|error| Error::from(format!("its reply is cut short: {error}")))
        .boxed_unsync();
    reframe(&mut head, body.size_hint().exact().is_some())?;
    if let Some(redactor) = &redactor {
        redact_headers(&mut head.headers, redactor)?;
        let reason = head.extensions.get::<ReasonPhrase>();
        if reason.is_some_and(|it| redactor.whole(it.as_bytes()).is_some()) {
            head.extensions.remove::<ReasonPhrase>();
        }
    }
    let redactor = redactor.filter(|_| !is_head && !body.is_end_stream());
    // So that it can be given its length again.
    let is_read_ahead = redactor.is_some()
        && body::is_small(body.size_hint())
        && !has_type(&head, "text/event-stream");
    let body = match redactor {
        Some(redactor) => redact_body(&mut head, body, redactor, range)?,
        None => body,
    };
    let mut body = Buffered::new(body, permit);
    if is_read_ahead {
        body.read_ahead(2 * SMALL).await?;
    }
    Ok(Response::from_parts(head, body.boxed_unsync()))
}

struct Inflater {
    decoder: Box<Decoder>,
    input: Bytes,
    output: Vec<u8>,
    /// The output was full, so more may come of the same input.
    is_full: bool,
    is_in_stream: bool,
}

impl Inflater {
    fn for_reply(headers: &mut HeaderMap) -> Result<Option<Self>, Error> {
        let format = match &*head::items(headers, header::CONTENT_ENCODING).join(",") {
            "" | "identity" => return Ok(None),
            "gzip" | "x-gzip" => Format::Gzip,
            "deflate" => Format::Zlib,
            other => return Err(format!("its reply is in {other:.20}, which was not asked for and cannot be searched for secrets").into()),
        };
        headers.remove(header::CONTENT_ENCODING);
        let decoder = Box::new(Decoder::new(format));
        Ok(Some(Self {
            decoder,
            input: Bytes::new(),
            output: vec![0; INFLATED],
            is_full: false,
            is_in_stream: false,
        }))
    }

    /// Gives nothing if it needs more input.
    fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if self.is_full {
            self.decoder.make_room(&mut self.output);
        } else if self.input.is_empty() {
            return Ok(None);
        }
        let progress = self.decoder.decompress(&self.input, &mut self.output, false)?;
        (self.is_full, self.is_in_stream) = (progress.full, !progress.done);
        self.input.advance(progress.consumed);
        Ok(Some(Bytes::copy_from_slice(progress.output)))
    }
}

struct Redacted {
    /// Absent once it has ended.
    body: Option<Body>,
    inflater: Option<Inflater>,
    /// A piece that has been put back.
    next: Option<Bytes>,
    messages: Option<Messages>,
    redactor: Redactor,
    pause: Option<Pin<Box<Sleep>>>,
    trailers: Option<HeaderMap>,
}

impl Redacted {
    /// The next piece of the plain text.
    fn poll_piece(&mut self, cx: &mut Context) -> Poll<Result<Option<Bytes>, Error>> {
        if let Some(piece) = self.next.take() {
            return Poll::Ready(Ok(Some(piece)));
        }
        loop {
            if let Some(piece) = self.inflater.as_mut().map(Inflater::next).transpose()?.flatten() {
                return Poll::Ready(Ok(Some(piece)));
            }
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            match (
                ready!(Pin::new(body).poll_frame(cx)).transpose()?.map(Frame::into_data),
                &mut self.inflater,
            ) {
                (Some(Ok(data)), Some(inflater)) => inflater.input = data,
                (Some(Ok(data)), None) => return Poll::Ready(Ok(Some(data))),
                (_, Some(Inflater { is_in_stream: true, .. })) => {
                    return Poll::Ready(Err("its compressed reply is cut short".into()));
                }
                (last, _) => {
                    self.trailers = last.and_then(|it| it.err()?.into_trailers().ok());
                    self.body = None;
                }
            }
        }
    }
}

impl hyper::body::Body for Redacted {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        loop {
            let clean = match self.poll_piece(cx)? {
                Poll::Ready(Some(piece)) => {
                    self.pause = None;
                    if let Some(held) = self.redactor.release(&piece) {
                        self.next = Some(piece);
                        return Poll::Ready(Some(Ok(Frame::data(held))));
                    }
                    let is_whole = self.messages.as_mut().is_some_and(|it| it.push(&piece));
                    self.redactor.push(piece, if is_whole { Hold::Nothing } else { Hold::Word })
                }
                Poll::Ready(None) if self.redactor.is_holding() => {
                    self.redactor.push(Bytes::new(), Hold::Nothing)
                }
                Poll::Ready(None) => {
                    let Some(mut trailers) = self.trailers.take() else { return Poll::Ready(None) };
                    redact_headers(&mut trailers, &self.redactor)?;
                    return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
                }
                Poll::Pending if self.redactor.is_holding() => {
                    let pause = self.pause.get_or_insert_with(|| Box::pin(sleep(PAUSE)));
                    ready!(pause.as_mut().poll(cx));
                    match self.redactor.push(Bytes::new(), Hold::Prefix) {
                        clean if clean.is_empty() => return Poll::Pending,
                        clean => clean,
                    }
                }
                Poll::Pending => return Poll::Pending,
            };
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean))));
            }
        }
    }
}
