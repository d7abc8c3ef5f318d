//! Finding secrets by their shape. `lower` is always the text in lower case.

use memchr::memmem::find;
use std::ops::Range;
use stockade_policy::secret_names::is_words;

/// No secret is taken to be longer. It bounds what a stream holds back.
pub const LONGEST: usize = 16 << 10;
/// Shorter values, such as `1` or `yes`, are everywhere.
pub const SHORTEST: usize = 4;

/// How tokens begin, in lower case, and how many characters at least follow.
const TOKENS: [(&str, usize); 20] = [
    ("ghp_", 20),
    ("gho_", 20),
    ("ghu_", 20),
    ("ghs_", 20),
    ("ghr_", 20),
    ("github_pat_", 20),
    ("glpat-", 16),
    ("akia", 16),
    ("asia", 16),
    ("aiza", 30),
    ("ya29.", 20),
    ("sk-", 20),
    ("sk_live_", 16),
    ("rk_live_", 16),
    ("xoxb-", 10),
    ("xoxp-", 10),
    ("npm_", 30),
    ("pypi-", 30),
    ("hf_", 30),
    ("eyj", 30),
];

/// What a secret follows, in lower case.
const LABELS: [&str; 9] = [
    "bearer ",
    "authorization: basic ",
    "password=",
    "passwd=",
    "secret=",
    "token=",
    "api_key=",
    "api-key=",
    "access_key=",
];

pub fn tokens(text: &[u8], lower: &[u8]) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (prefix, least) in TOKENS {
        let marks: &[u8] = match prefix {
            "akia" | "asia" => b"",
            "eyj" => b"_-.",
            _ => b"_-",
        };
        // Such as `sk-learn-experiments-2024` or `npm_config_cache_directory_for_tests`.
        let is_name = |token: &Range<usize>| {
            ["sk-", "npm_", "pypi-", "hf_"].contains(&prefix)
                && is_words(&String::from_utf8_lossy(&text[token.clone()]))
        };
        let mut run = run_ends(lower, |byte| byte.is_ascii_alphanumeric() || marks.contains(&byte));
        for at in find_iter(lower, prefix) {
            if at > 0 && lower[at - 1].is_ascii_alphanumeric() {
                continue;
            }
            let token = at..run(at + prefix.len());
            if token.len() >= prefix.len() + least && !is_name(&token) {
                found.push(token);
            }
        }
    }
    found
}

pub fn labelled(lower: &[u8]) -> Vec<Range<usize>> {
    let is_in_word = |byte: u8| byte.is_ascii_graphic() && !b"\"'&<>".contains(&byte);
    let mut found = Vec::new();
    for label in LABELS {
        let mut run = run_ends(lower, is_in_word);
        let starts = find_iter(lower, label).map(|at| at + label.len());
        found.extend(starts.map(|at| at..run(at)).filter(|it| it.len() >= 2 * SHORTEST));
    }
    found
}

pub fn url_passwords(lower: &[u8]) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut run = run_ends(lower, |byte| byte.is_ascii_graphic() && !b"/\"'".contains(&byte));
    for start in find_iter(lower, "://").map(|at| at + 3) {
        let authority = &lower[start..run(start)];
        let login = &authority[..memchr::memrchr(b'@', authority).unwrap_or(0)];
        if let Some(colon) = memchr::memchr(b':', login) {
            found.push(start + colon + 1..start + login.len());
        }
    }
    found
}

pub fn private_keys(lower: &[u8]) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for start in find_iter(lower, "-----begin ") {
        let block = &lower[start..lower.len().min(start + LONGEST)];
        if find(&block[..block.len().min(60)], b"private key").is_some() {
            let end = find(block, b"-----end ")
                .and_then(|at| Some(at + 9 + find(&block[at + 9..], b"-----")? + 5));
            found.push(start..start + end.unwrap_or(block.len()));
        }
    }
    found
}

/// Where `needle` is in `text`. Unlike memchr's own, this prepares nothing for a short text, and
/// every report has a few of those.
pub fn find_iter(text: &[u8], needle: impl AsRef<[u8]>) -> impl Iterator<Item = usize> {
    let mut from = 0;
    std::iter::from_fn(move || {
        let at = from + find(&text[from..], needle.as_ref())?;
        from = at + needle.as_ref().len();
        Some(at)
    })
}

/// Says where the run of `is_part` bytes from each place ends, for places in order. No byte is looked
/// at twice, or output such as `sk-sk-sk-` would keep the supervisor busy for minutes.
fn run_ends(text: &[u8], is_part: impl Fn(u8) -> bool) -> impl FnMut(usize) -> usize {
    let mut end = 0;
    move |from| {
        end = from.max(end);
        let rest = &text[end..text.len().min(from + LONGEST)];
        end += rest.iter().take_while(|&&byte| is_part(byte)).count();
        end
    }
}
