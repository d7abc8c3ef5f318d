//! Bodies that are read ahead, and requests' bodies as they are searched for keys.

use crate::Error;
use crate::connection::Session;
use crate::leaks::Scanner;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use std::any::Any;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use stockade_policy::Verdict;

/// A body that says that it is no longer than this is read whole before any of it is passed on.
pub const SMALL: usize = 256 << 10;

pub type Body = UnsyncBoxBody<Bytes, Error>;
pub type Polled = Poll<Option<Result<Frame<Bytes>, Error>>>;

pub fn is_small(hint: SizeHint) -> bool {
    hint.exact().is_some_and(|length| length <= SMALL as u64)
}

/// `body`, where it and each of its pieces hold a copy of `count` for as long as they live.
pub fn counted(body: Body, count: Arc<()>) -> Body {
    struct Piece {
        data: Bytes,
        _count: Arc<()>,
    }
    impl AsRef<[u8]> for Piece {
        fn as_ref(&self) -> &[u8] {
            &self.data
        }
    }
    let own = move |data| Bytes::from_owner(Piece { data, _count: count.clone() });
    body.map_frame(move |frame| frame.map_data(&own)).boxed_unsync()
}

/// A body whose start is in memory.
pub struct Buffered {
    pub start: BytesMut,
    trailers: Option<Frame<Bytes>>,
    rest: Option<Body>,
    /// Dropped once the body has been passed on.
    _held: Box<dyn Any + Send>,
}

impl Buffered {
    pub fn new(body: Body, held: impl Any + Send) -> Self {
        let rest = Some(body).filter(|it| !it.is_end_stream());
        Self { start: BytesMut::new(), trailers: None, rest, _held: Box::new(held) }
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Reads until more than `most` bytes are in memory, or all are.
    pub async fn read_ahead(&mut self, most: usize) -> Result<(), Error> {
        while let Some(rest) = self.rest.as_mut().filter(|_| self.start.len() <= most) {
            match rest.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(data)) => self.start.extend_from_slice(&data),
                last => (self.trailers, self.rest) = (last.and_then(Result::err), None),
            }
        }
        Ok(())
    }
}

impl hyper::body::Body for Buffered {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start).freeze()))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => Poll::Ready(self.trailers.take().map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact()) {
            Some(rest) => SizeHint::with_exact(rest + self.start.len() as u64),
            None => SizeHint::new(),
        }
    }
}

/// A request's body. It fails in place of the piece that would complete a key.
pub struct Searched {
    pub body: Option<Incoming>,
    pub scanner: Option<Scanner>,
    pub session: Arc<Session>,
    pub target: String,
    pub refusal: Arc<OnceLock<Verdict>>,
}

impl hyper::body::Body for Searched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        // A request's trailers are headers that nothing has judged.
        let data =
            ready!(Pin::new(body).poll_frame(cx)).transpose()?.and_then(|it| it.into_data().ok());
        let Some(data) = data else {
            self.body = None;
            return Poll::Ready(None);
        };
        if let Some(found) = self.scanner.as_mut().and_then(|scanner| scanner.push(&data)) {
            let verdict = self.session.refuse_leak(self.target.clone(), &found);
            self.session.inspector.deny(&verdict, false);
            let _ = self.refusal.set(verdict);
            return Poll::Ready(Some(Err(found.into())));
        }
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Incoming::size_hint)
    }
}

/// Most clients read the reply only once they have sent everything.
impl Drop for Searched {
    fn drop(&mut self) {
        if let Some(mut body) =
            self.body.take().filter(|it| !it.is_end_stream() && !self.session.is_http2())
        {
            tokio::spawn(async move { while let Some(Ok(_)) = body.frame().await {} });
        }
    }
}
