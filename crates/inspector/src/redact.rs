//! Putting placeholders back in the place of secrets, in text that comes in pieces.

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use bytes::{Bytes, BytesMut};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use std::sync::Arc;

/// All but RFC 3986's unreserved characters.
pub const IN_QUERY: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_PATH: &AsciiSet = &IN_QUERY.remove(b'/');
/// Shorter base64 would be found by chance.
const MIN_ENCODED: usize = 8;

#[derive(Clone)]
pub struct Replacement {
    from: Finder<'static>,
    to: Vec<u8>,
}

/// The part of the base64 of a text that comes from `value` alone, if that is at `offset` in it.
fn within_base64(value: &[u8], offset: usize) -> Vec<u8> {
    let encoded = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], value].concat());
    encoded.as_bytes()[(offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6].into()
}

impl Replacement {
    pub fn new(from: &[u8], to: &[u8]) -> Self {
        Self { from: Finder::new(from).into_owned(), to: to.into() }
    }

    /// For each way in which a server is likely to quote `value`.
    pub fn spellings(value: &[u8], placeholder: &str) -> Vec<Self> {
        let text = String::from_utf8_lossy(value);
        let in_json = text.replace('\\', r"\\").replace('"', "\\\"");
        let in_html = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let mut plain = vec![
            value.to_vec(),
            percent_encode(value, IN_QUERY).to_string().into(),
            percent_encode(value, IN_PATH).to_string().into(),
            in_json.replace('/', r"\/").into(),
            in_json.into(),
            in_html.replace('"', "&quot;").into(),
        ];
        plain.sort();
        plain.dedup();
        let placeholder = placeholder.as_bytes();
        let mut all = Vec::from_iter(plain.iter().map(|from| Self::new(from, placeholder)));
        for offset in 0..3 {
            let from = within_base64(value, offset);
            if from.len() >= MIN_ENCODED {
                all.push(Self::new(&from, &within_base64(placeholder, offset)));
            }
        }
        all
    }

    pub fn in_base64(from: &[u8], to: &[u8]) -> Self {
        Self::new(BASE64_STANDARD.encode(from).as_bytes(), BASE64_STANDARD.encode(to).as_bytes())
    }
}

/// No text that `replacements` find is longer. It is rounded, so as not to give away a secret's length.
pub fn reach(replacements: &[Replacement]) -> usize {
    replacements.iter().map(|it| it.from.needle().len()).max().unwrap_or(0).next_multiple_of(256)
}

/// How much of the end of a text to keep until more has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    /// The last word. Where a piece ends then says nothing of whether that word begins a secret.
    Word,
    /// Only what does begin one, for a stream that has paused.
    Prefix,
    Nothing,
}

#[derive(Clone)]
pub struct Redactor {
    shared: Arc<[Replacement]>,
    /// Those of one request.
    own: Vec<Replacement>,
    held: Bytes,
}

impl Redactor {
    pub fn new(shared: Arc<[Replacement]>, own: Vec<Replacement>) -> Self {
        Self { shared, own, held: Bytes::new() }
    }

    fn replacements(&self) -> impl Iterator<Item = &Replacement> {
        self.own.iter().chain(&*self.shared)
    }

    fn reach(&self) -> usize {
        reach(&self.shared).max(reach(&self.own))
    }

    fn needles(&self) -> impl Iterator<Item = &[u8]> {
        self.replacements().map(|it| it.from.needle())
    }

    /// For a text whose length must not change. Each placeholder is cut or padded to fit.
    pub fn keeping_lengths(&self) -> Self {
        let mut own = Vec::from_iter(self.replacements().cloned());
        for Replacement { from, to } in &mut own {
            to.resize(from.needle().len(), b'_');
        }
        Self::new(Arc::default(), own)
    }

    /// Whether a header's name, which has been put in lower case, has a secret in it.
    pub fn is_in_name(&self, name: &[u8]) -> bool {
        self.needles()
            .any(|needle| name.windows(needle.len()).any(|it| it.eq_ignore_ascii_case(needle)))
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Where in `text` the part that is to be held starts.
    fn start_of_held(&self, text: &[u8], hold: Hold) -> usize {
        let longest = self.reach();
        let mut starts = text.len().saturating_sub(longest)..text.len();
        let is_in_word = |byte: &u8| {
            byte.is_ascii_alphanumeric()
                || b"_-+/=.%~".contains(byte)
                || !byte.is_ascii_control() && self.needles().any(|it| it.contains(byte))
        };
        match hold {
            Hold::Word => {
                text.len() - text[starts].iter().rev().take_while(|it| is_in_word(it)).count()
            }
            Hold::Prefix => {
                let begins = |rest: &[u8]| {
                    self.needles().any(|it| it.len() > rest.len() && it.starts_with(rest))
                };
                starts.find(|&at| begins(&text[at..])).unwrap_or(text.len())
            }
            Hold::Nothing => text.len(),
        }
    }

    /// Gives what is held, if no secret begins in it. That spares a long `next` piece being copied.
    pub fn release(&mut self, next: &[u8]) -> Option<Bytes> {
        let start = next.get(..self.reach()).filter(|_| self.is_holding())?;
        let joint = [&*self.held, start].concat();
        let is_clean = self.replacements().all(|it| it.from.find(&joint).is_none());
        is_clean.then(|| std::mem::take(&mut self.held))
    }

    /// Takes the next `piece`, and gives what can now be passed on.
    pub fn push(&mut self, piece: Bytes, hold: Hold) -> Bytes {
        let mut text =
            if self.held.is_empty() { piece } else { [&*self.held, &*piece].concat().into() };
        let cut = self.start_of_held(&text, hold);
        let mut found = Vec::new();
        for Replacement { from, to } in self.replacements() {
            found.extend(from.find_iter(&text).map(|at| (at, at + from.needle().len(), to)));
        }
        found.sort_by_key(|&(start, end, _)| (start, std::cmp::Reverse(end)));
        let (mut clean, mut copied) = (BytesMut::new(), 0);
        for (start, end, to) in found {
            if (copied..cut).contains(&start) {
                clean.extend_from_slice(&text[copied..start]);
                clean.extend_from_slice(to);
                copied = end;
            }
        }
        // A copy, so that a large buffer is not kept for its last few bytes.
        self.held = Bytes::copy_from_slice(&text.split_off(cut.max(copied)));
        if copied == 0 {
            return text;
        }
        clean.extend_from_slice(&text[copied..]);
        clean.freeze()
    }

    /// All of `text`, which is no part of the stream. Gives nothing if it has no secret in it.
    pub fn whole(&self, text: &[u8]) -> Option<Bytes> {
        self.replacements().find(|it| it.from.find(text).is_some())?;
        let mut apart = Self::new(self.shared.clone(), self.own.clone());
        Some(apart.push(Bytes::copy_from_slice(text), Hold::Nothing))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALUE: &str = "de/coy+4f9a\"x y";

    fn redactor() -> Redactor {
        Redactor::new(Replacement::spellings(VALUE.as_bytes(), "PLACEHOLDER").into(), Vec::new())
    }

    #[test]
    fn a_stream_comes_out_the_same_however_it_is_cut() {
        let mut random = fastrand::Rng::with_seed(19);
        let words =
            [VALUE, "de/coy", "d", " ", "\n", "de%2Fcoy%2B4f9a%22x%20y", r#"de\/coy+4f9a\"x y"#];
        for _ in 0..300 {
            let text = String::from_iter((0..200).map(|_| {
                words[if random.u8(..) < 8 {
                    random.usize(..words.len())
                } else {
                    random.usize(1..5)
                }]
            }));
            let expected =
                [0, 5, 6].iter().fold(text.clone(), |it, &at| it.replace(words[at], "PLACEHOLDER"));
            let (mut redactor, mut rest, mut out) = (redactor(), Bytes::from(text), Vec::new());
            while !rest.is_empty() {
                let most = [20, 400][random.usize(..2)];
                let piece = rest.split_to(random.usize(..most).min(rest.len()));
                out.extend(redactor.release(&piece).unwrap_or_default());
                out.extend(redactor.push(piece, [Hold::Word, Hold::Prefix][random.usize(..2)]));
            }
            out.extend(redactor.push(Bytes::new(), Hold::Nothing));
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }

    #[test]
    fn base64_is_found_at_any_offset() {
        for user in ["", "a", "ab"] {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{VALUE}"));
            assert!(redactor().whole(encoded.as_bytes()).is_some(), "{user}");
        }
    }

    #[test]
    fn where_a_piece_ends_does_not_confirm_a_guess() {
        let passed = |guess: &'static str| redactor().push(guess.into(), Hold::Word);
        assert_eq!(passed("a\nde/c"), passed("a\nzzzz"));
        assert_eq!(passed("data: de\n\n"), "data: de\n\n");
    }
}
