//! Ways into the parsers here, for the fuzzer. Each says whether it took its input, and panics if
//! what comes of it is inconsistent.

use crate::leaks::{Leaks, Scanner};
use crate::push::{commands, commits};
use crate::redact::{Hold, Redactor, Replacement};
use crate::{masked, websocket};
use bytes::Bytes;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};
use stockade_policy::Environment;

const SECRET: &[u8] = b"decoy-4f9a";

fn redactor() -> Redactor {
    Redactor::new(Replacement::spellings(SECRET, "placeholder").into(), Vec::new())
}

fn at_once<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("memory never makes anyone wait"),
    }
}

pub fn push(input: &[u8]) -> bool {
    commits::patched(input, input);
    commands::has_empty_pack(input);
    let Ok((updates, pack)) = commands::parse(input) else { return false };
    for update in updates.iter().take(2) {
        let _ = commits::Graph::of_pack(pack, update.new.kind()).search(update.new, update.old);
    }
    true
}

pub fn websocket(input: &[u8]) -> bool {
    let (mut passed, mut redacted, mut again) = (Vec::new(), Vec::new(), Vec::new());
    let is_whole = at_once(websocket::search(input, &mut passed, None)).is_ok();
    assert_eq!(at_once(websocket::redact(input, &mut redacted, redactor())).is_ok(), is_whole);
    assert!(at_once(websocket::search(&*redacted, &mut again, None)).is_ok() && again == redacted);
    is_whole
}

/// Bodies and masked files.
pub fn text(input: &[u8]) -> bool {
    static LEAKS: LazyLock<Arc<Leaks>> = LazyLock::new(|| {
        let value = masked::Value { text: SECRET.into(), file: "file".into() };
        Leaks::new(vec![value], &Environment::default()).into()
    });
    for line in String::from_utf8_lossy(input).lines() {
        assert!(masked::values_in(line).iter().all(|value| value.len() >= 8));
    }
    let (mut scanner, mut pieces, mut clean) =
        (Scanner::new(LEAKS.clone()), redactor(), Vec::new());
    let mut is_found = false;
    for piece in input.chunks(1 + usize::from(input.first().copied().unwrap_or(0))) {
        is_found |= scanner.push(piece).is_some();
        clean.extend(pieces.push(Bytes::copy_from_slice(piece), Hold::Word));
    }
    clean.extend(pieces.push(Bytes::new(), Hold::Nothing));
    assert!(is_found || LEAKS.find(input).is_none());
    assert!(memchr::memmem::find(&clean, SECRET).is_none());
    is_found
}
