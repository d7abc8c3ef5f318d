//! Requests for a part of a body. Two parts could each have half of a secret, so more is asked
//! for on both sides, and is cut off again once it has been searched.

use crate::Error;
use crate::body::{Body, Polled};
use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Empty};
use hyper::StatusCode;
use hyper::body::Frame;
use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderMap, RANGE};
use hyper::http::response::Parts;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

/// What the client has asked for.
#[derive(Debug, Clone, Copy)]
pub enum Range {
    /// Both ends are included.
    Between(u64, u64),
    Last(u64),
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.trim().strip_prefix("bytes=")?.split_once('-')? {
            ("", count) => Self::Last(count.parse().ok()?),
            (first, "") => Self::Between(first.parse().ok()?, u64::MAX),
            (first, last) => Self::Between(first.parse().ok()?, last.parse().ok()?),
        })
    }

    /// Asks for `margin` more on each side. A request for several ranges becomes one for the whole.
    pub fn widen(headers: &mut HeaderMap, margin: u64) -> Option<Self> {
        let range = Self::parse(headers.remove(RANGE)?.to_str().ok()?)?;
        let wider = match range {
            Self::Between(first, last) => {
                let last = last.checked_add(margin).map(|it| it.to_string()).unwrap_or_default();
                format!("bytes={}-{last}", first.saturating_sub(margin))
            }
            Self::Last(count) => format!("bytes=-{}", count.saturating_add(margin)),
        };
        headers.insert(RANGE, wider.try_into().ok()?);
        Some(range)
    }

    /// Makes a 206 to the wider request the reply to this one.
    pub fn narrow(self, head: &mut Parts, body: Body) -> Result<Body, Error> {
        let parse = || {
            let text = head.headers.get(CONTENT_RANGE)?.to_str().ok()?;
            let (span, total) = text.strip_prefix("bytes ")?.split_once('/')?;
            let (first, last) = span.split_once('-')?;
            Some((first.parse::<u64>().ok()?, last.parse::<u64>().ok()?, total.to_owned()))
        };
        let (start, end, total) =
            parse().ok_or("its reply has no Content-Range that can be read")?;
        let (first, last) = match self {
            Self::Between(first, last) => (first.max(start), last.min(end)),
            Self::Last(count) => (end.saturating_add(1).saturating_sub(count).max(start), end),
        };
        if first > last {
            head.status = StatusCode::RANGE_NOT_SATISFIABLE;
            head.headers.insert(CONTENT_RANGE, format!("bytes */{total}").try_into()?);
            head.headers.insert(CONTENT_LENGTH, 0.into());
            return Ok(Empty::new().map_err(Error::from).boxed_unsync());
        }
        let length = (last - first).saturating_add(1);
        head.headers.insert(CONTENT_RANGE, format!("bytes {first}-{last}/{total}").try_into()?);
        head.headers.insert(CONTENT_LENGTH, length.into());
        Ok(Part { body, skipped: first - start, length }.boxed_unsync())
    }
}

struct Part {
    body: Body,
    /// How much is still to be dropped, and then to be passed on.
    skipped: u64,
    length: u64,
}

impl hyper::body::Body for Part {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        while let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose()? {
            let Ok(mut data) = frame.into_data() else { break };
            let skipped = self.skipped.min(data.len() as u64);
            data.advance(skipped as usize);
            data.truncate(self.length.min(data.len() as u64) as usize);
            self.skipped -= skipped;
            self.length -= data.len() as u64;
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(None)
    }
}
