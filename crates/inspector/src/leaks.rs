//! Searching requests for keys and for masked files' values. It finds plain copies, and so stops
//! accidents and crude theft; a run that encodes what it sends gets past it.

use crate::masked;
use aho_corasick::{AhoCorasick, MatchKind};
use std::sync::Arc;
use stockade_policy::Environment;
use stockade_policy::secret_names::is_words;

/// How a key begins, how many characters at least follow, and which besides letters and digits.
const KEYS: [(&str, usize, &str); 23] = [
    ("ghp_", 36, ""),
    ("gho_", 36, ""),
    ("ghu_", 36, ""),
    ("ghs_", 36, ""),
    ("ghr_", 36, ""),
    ("github_pat_", 40, "_"),
    ("glpat-", 20, "_-"),
    ("AKIA", 16, ""),
    ("ASIA", 16, ""),
    ("AIza", 35, "_-"),
    ("sk-ant-", 24, "_-"),
    ("sk-proj-", 24, "_-"),
    ("sk-svcacct-", 24, "_-"),
    ("sk-or-", 24, "_-"),
    ("sk-", 32, ""),
    ("sk_live_", 24, ""),
    ("rk_live_", 24, ""),
    ("xoxb-", 24, "-"),
    ("xoxp-", 24, "-"),
    ("npm_", 36, ""),
    ("pypi-AgE", 40, "_-"),
    ("hf_", 34, ""),
    (PRIVATE_KEY, 40, "+/"),
];
const PRIVATE_KEY: &str = "PRIVATE KEY-----";
/// The bytes before a key that tell whether it begins a word.
const CONTEXT: usize = 3;
/// Enough of one piece to find what begins in it and ends in the next.
const OVERLAP: usize = masked::LONGEST + CONTEXT;

pub struct Leaks {
    /// The masked values, and then the beginnings of keys.
    searcher: AhoCorasick,
    masked: Vec<masked::Value>,
    /// The values of the run's variables. It was given those in order to use them.
    given: Vec<u8>,
}

/// Whether a word begins after `before`, which may end in an escape such as `\n` or `%3D`.
fn ends_a_word(before: &[u8]) -> bool {
    match before {
        [.., b'\\', _] | [.., b'%', _, _] | [] => true,
        [.., last] => !last.is_ascii_alphanumeric() && !b"_-+".contains(last),
    }
}

/// The key at the start of `text`, if what follows its `prefix` is that of a real one.
fn key_at<'a>(text: &'a [u8], (prefix, length, marks): (&str, usize, &str)) -> Option<&'a [u8]> {
    let mut rest = &text[prefix.len()..];
    if prefix == PRIVATE_KEY {
        let line_ends: [&[u8]; 4] = [b"\n", b"\r\n", br"\n", br"\r\n"];
        rest = line_ends.iter().find_map(|it| rest.strip_prefix(*it))?;
    }
    let (key, after) = rest.split_at_checked(length)?;
    let is_part = |byte: &u8| byte.is_ascii_alphanumeric() || marks.as_bytes().contains(byte);
    let spelled = str::from_utf8(key).ok().filter(|_| key.iter().all(is_part))?;
    let is_key = match prefix {
        // A signed URL has the key's id before a slash, and that is no secret.
        "AKIA" | "ASIA" => {
            !key.iter().any(u8::is_ascii_lowercase)
                && after.first().is_none_or(|it| !is_part(it) && !b"/%".contains(it))
        }
        _ => marks.is_empty() || !is_words(spelled),
    };
    let is_example =
        spelled.contains("EXAMPLE") || key[length / 2..].iter().all(|it| *it == key[length - 1]);
    (is_key && !is_example).then_some(key)
}

impl Leaks {
    pub fn new(mut masked: Vec<masked::Value>, env: &Environment) -> Self {
        let given =
            Vec::from_iter(env.variables.values().map(|it| it.value.as_encoded_bytes())).join(&0);
        masked.retain(|value| memchr::memmem::find(&given, &value.text).is_none());
        let patterns =
            masked.iter().map(|it| &*it.text).chain(KEYS.iter().map(|it| it.0.as_bytes()));
        let searcher = AhoCorasick::builder().match_kind(MatchKind::LeftmostFirst).build(patterns);
        Self { searcher: searcher.expect("there are few patterns"), masked, given }
    }

    /// What `text` carries, as a phrase, if it carries anything from `start` on.
    fn find_from(&self, text: &[u8], mut start: usize) -> Option<String> {
        while let Some(found) = self.searcher.find(aho_corasick::Input::new(text).range(start..)) {
            let index = found.pattern().as_usize();
            let Some(index) = index.checked_sub(self.masked.len()) else {
                return Some(format!("a value from the masked file {}", self.masked[index].file));
            };
            let (before, rest) = text.split_at(found.start());
            let prefix = KEYS[index].0;
            if let Some(key) = key_at(rest, KEYS[index])
                && (prefix == PRIVATE_KEY || ends_a_word(before))
                && memchr::memmem::find(&self.given, key).is_none()
            {
                return Some(match prefix {
                    PRIVATE_KEY => "a private key".into(),
                    _ => format!("a key that begins with {prefix}"),
                });
            }
            start = found.start() + 1;
        }
        None
    }

    pub fn find(&self, text: &[u8]) -> Option<String> {
        self.find_from(text, 0)
    }
}

/// Searches text that comes in pieces.
pub struct Scanner {
    leaks: Arc<Leaks>,
    tail: Vec<u8>,
    /// Where in `tail` to search from.
    start: usize,
}

impl Scanner {
    pub fn new(leaks: Arc<Leaks>) -> Self {
        Self { leaks, tail: Vec::new(), start: 0 }
    }

    pub fn push(&mut self, piece: &[u8]) -> Option<String> {
        self.tail.extend(&piece[..piece.len().min(OVERLAP)]);
        let mut found = self.leaks.find_from(&self.tail, self.start);
        if piece.len() > OVERLAP {
            found = found.or_else(|| self.leaks.find_from(piece, CONTEXT));
            self.tail.extend(&piece[OVERLAP.max(piece.len() - OVERLAP)..]);
        }
        if self.tail.len() > OVERLAP {
            self.tail.drain(..self.tail.len() - OVERLAP);
            self.start = CONTEXT;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaks() -> Arc<Leaks> {
        let value = masked::Value { text: "decoy-4f9a".into(), file: ".env".into() };
        Leaks::new(vec![value], &Environment::default()).into()
    }

    fn random_text(length: usize) -> String {
        let mut random = fastrand::Rng::with_seed(length as u64);
        String::from_iter((0..length).map(|_| random.alphanumeric()))
    }

    #[test]
    fn a_key_is_found_however_the_text_is_cut() {
        let mut random = fastrand::Rng::with_seed(19);
        let keys = [
            "xdecoy-4f9ax".into(),
            format!("\\nghp_{}", random_text(36)),
            format!("%3Dsk-ant-api03-{}", random_text(90)),
            format!("\"AKIA{}\"", random_text(16).to_uppercase()),
            format!("-----BEGIN EC PRIVATE KEY-----\\n{}", random_text(64)),
        ];
        for key in keys.iter().cycle().take(500) {
            let text = format!("{}{key} {}", " ".repeat(random.usize(..600)), " ".repeat(300));
            let mut scanner = Scanner::new(leaks());
            let mut pieces = text.as_bytes().chunks(random.usize(1..400));
            assert!(pieces.any(|piece| scanner.push(piece).is_some()), "{key}");
        }
    }

    #[test]
    fn examples_names_and_encoded_data_are_no_keys() {
        let mut random = fastrand::Rng::with_seed(19);
        let data = Vec::from_iter((0..1 << 20).map(|_| random.u8(..)));
        for text in [
            "AKIAIOSFODNN7EXAMPLE".into(),
            format!("ghp_{}", "x".repeat(36)),
            "sk-ant-put-your-own-key-in-this-place".into(),
            format!("task-{}", random_text(40)),
            format!("X-Amz-Credential=AKIA{}%2F2024", random_text(16).to_uppercase()),
            "if line.ends_with(\"PRIVATE KEY-----\") {".into(),
            base64::Engine::encode(&base64::prelude::BASE64_URL_SAFE, data),
        ] {
            assert_eq!(leaks().find(text.as_bytes()), None, "{text:.60}");
        }
    }
}
