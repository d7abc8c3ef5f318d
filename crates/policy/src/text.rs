//! Showing text that came from a user or a run without letting it act.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

fn drives_terminal(c: char) -> bool {
    // The two ranges reorder the text around them.
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with every character that a terminal would act on spelled out, except line ends and tabs.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if drives_terminal(c) && !matches!(c, '\n' | '\t') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// `word` as one shell word on one line, safe both to print and to paste.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    let plain = word.to_str().filter(|text| !text.chars().any(drives_terminal));
    if let Some(Ok(quoted)) = plain.map(shlex::try_quote) {
        return quoted.into_owned();
    }
    let mut escaped = String::from("$'");
    for &byte in word.as_bytes() {
        if byte.is_ascii_alphanumeric() || b"/._- ".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "\\x{byte:02x}");
        }
    }
    escaped + "'"
}

/// `value` as one line of JSON that is also safe to print.
pub fn json(value: &impl serde::Serialize) -> String {
    let mut line = String::new();
    for c in serde_json::to_string(value).expect("every key is text").chars() {
        if drives_terminal(c) {
            let _ = write!(line, "\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    line
}

/// The candidate that `word` is most likely a misspelling of.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(&word, candidate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_cannot_reach_the_terminal() {
        assert_eq!(printable("a\x1b[2J\u{9b}\r\u{202e}é\n"), "a\\u{1b}[2J\\u{9b}\\r\\u{202e}é\n");
    }

    #[test]
    fn a_shell_reads_quoted_words_back() {
        for word in [&b"plain"[..], b"a b'$(x)\"", b"new\nline\x1b[0m", b"\xff!*", "é".as_bytes()]
        {
            let quoted = quoted(OsStr::from_bytes(word));
            assert!(!quoted.chars().any(char::is_control));
            let script = format!("printf %s {quoted}");
            let echoed = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(echoed.stdout, word);
        }
    }
}
