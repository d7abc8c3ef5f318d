//! Taking the credentials out of a file of settings. It goes by lines, so one rule serves INI, TOML,
//! YAML and XML, and what is left stays valid.

use crate::policy::names::NAMES;
use memchr::memmem::{self, Finder};
use std::ops::Range;
use std::sync::LazyLock;

/// In Maven's settings, a credential can have any name inside one of these.
const SECRET_ELEMENTS: [&str; 3] = ["servers", "proxies", "properties"];
const PRIVATE_KEY: &[u8] = b"PRIVATE KEY-----";

/// Says whether the run has the variable of this name.
type IsGiven<'a> = &'a dyn Fn(&str) -> bool;

/// `text` without its credentials, if it has any.
pub fn redacted(text: &[u8]) -> Option<Vec<u8>> {
    redacted_for(text, &|_| true)
}

/// The same, and without those that refer to a variable which is not given. Some tools would drop
/// the whole file for one of those.
pub fn redacted_for(text: &[u8], is_given: IsGiven) -> Option<Vec<u8>> {
    let plain = without_secret_elements(text);
    let kept = Vec::from_iter(lines(&plain, is_given).filter_map(|(_, shown)| shown).flatten());
    (kept != text).then_some(kept)
}

pub fn has_private_key(text: &[u8]) -> bool {
    memmem::find(text, PRIVATE_KEY).is_some()
}

/// Whether `text` has a credential that is in force. Comments are full of examples.
pub fn has_credentials(text: &[u8]) -> bool {
    let is_comment = |line: &[u8]| {
        let marks: [&[u8]; 8] = [b"#", b";", b"%", b"// ", b"*", b"|", b"\" ", b"<!--"];
        marks.iter().any(|mark| line.trim_ascii_start().starts_with(mark))
            || memmem::find(line, b"PublicKeyToken=").is_some()
    };
    if text.contains(&0) {
        return has_private_key(text);
    }
    // Nearly every line has none of these.
    let lower = text.to_ascii_lowercase();
    let marks = NAMES.redact.keys.iter().map(String::as_str).chain(["://"]);
    let mut lines = marks.flat_map(|mark| memmem::find_iter(&lower, mark)).map(|at| {
        let start = memchr::memrchr(b'\n', &text[..at]).map_or(0, |it| it + 1);
        &text[start..memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |it| at + it)]
    });
    has_private_key(text) || lines.any(|line| !is_comment(line) && redacted(line).is_some())
}

/// If `text` is Maven's settings, it without comments and [`SECRET_ELEMENTS`].
fn without_secret_elements(text: &[u8]) -> Vec<u8> {
    let mut text = text.to_vec();
    if memmem::find(&text, b"<settings").is_none() {
        return text;
    }
    let elements = SECRET_ELEMENTS.map(|name| (format!("<{name}"), format!("</{name}>")));
    for (start, end) in [("<!--".into(), "-->".into())].iter().chain(&elements) {
        while let Some(from) = memmem::find(&text, start.as_bytes()) {
            let rest = &text[from..];
            let empty =
                memchr::memchr(b'>', rest).filter(|&at| rest[at - 1] == b'/' && end != "-->");
            let closed = memmem::find(rest, end.as_bytes()).map(|at| at + end.len());
            text.drain(from..from + empty.map(|at| at + 1).or(closed).unwrap_or(rest.len()));
        }
    }
    text
}

/// Each line of `text`, and what is shown for it.
fn lines<'a>(
    text: &'a [u8],
    is_given: IsGiven<'a>,
) -> impl Iterator<Item = (&'a [u8], Option<Vec<u8>>)> {
    let mut is_continued = false;
    // How far a credential's key is indented, while lines that are indented further are its value.
    let mut key_indent = None;
    text.split_inclusive(|&byte| byte == b'\n').scan(false, move |is_in_key, line| {
        let indent = line.len() - line.trim_ascii_start().len();
        key_indent = key_indent.filter(|&key| indent > key);
        let is_hidden = is_continued || key_indent.is_some() || *is_in_key || has_private_key(line);
        if !is_hidden && has_value_below(line) {
            key_indent = Some(indent);
        }
        let is_hidden = is_hidden || key_indent.is_some();
        if has_private_key(line) {
            *is_in_key = memmem::find(line, b"-----END").is_none();
        }
        let shown = (!is_hidden)
            .then(|| without_settings(stripped_urls(line, is_given), is_given))
            .flatten();
        is_continued = shown.is_none() && line.trim_ascii_end().ends_with(b"\\");
        Some((line, shown))
    })
}

/// Whether `line` is a credential's key with a YAML block after it, or with nothing.
fn has_value_below(line: &[u8]) -> bool {
    let Some(colon) = memchr::memrchr(b':', line) else { return false };
    let is_block = line[colon + 1..].trim_ascii().iter().all(|byte| b"|>+-".contains(byte));
    is_block && first_credential(&[&line[..=colon], b" value"].concat(), &|_| true).is_some()
}

/// `edited`, which was made from the redacted form of the git config `real`, with the credentials
/// back in it. Each goes back to the line or the section that it came from.
pub fn restored(real: &[u8], edited: &[u8]) -> Vec<u8> {
    let is_header = |line: &[u8]| line.trim_ascii_start().starts_with(b"[");
    let mut known = Vec::new();
    let mut section = Vec::new();
    for (line, shown) in lines(real, &|_| true) {
        if let Some(header) = shown.as_ref().filter(|it| is_header(it)) {
            section = header.clone();
        }
        known.push((section.clone(), shown, line));
    }
    let mut text = Vec::new();
    let mut section: &[u8] = b"";
    text.extend(known.iter().take_while(|it| it.1.is_none()).flat_map(|it| it.2));
    for line in edited.split_inclusive(|&byte| byte == b'\n') {
        section = if is_header(line) { line } else { section };
        let mut same = known.iter().enumerate().filter(|(_, it)| it.1.as_deref() == Some(line));
        // A remote that has been renamed has another header.
        let found = same.clone().find(|(_, it)| it.0 == section).or(same.next()).map(|(at, _)| at);
        let Some(mut at) = found else {
            text.extend(line);
            continue;
        };
        text.extend(known[at].2);
        at += 1;
        while known.get(at).is_some_and(|it| it.1.is_none() && it.0 == section) {
            text.extend(known.remove(at).2);
        }
    }
    text
}

/// A reference to a variable is no secret, and the run may have been given that variable.
fn is_reference(value: &[u8], is_given: IsGiven) -> bool {
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    let name = match value {
        [b'$', b'{', name @ .., b'}'] | [b'%', name @ .., b'%'] if name.iter().all(is_name) => name,
        [b'$', name @ ..] if name.iter().all(|it| it.is_ascii_uppercase() || *it == b'_') => name,
        _ => return false,
    };
    is_given(&String::from_utf8_lossy(name))
}

pub fn without_url_credentials(text: &[u8]) -> Vec<u8> {
    stripped_urls(text, &|_| true)
}

fn stripped_urls(line: &[u8], is_given: IsGiven) -> Vec<u8> {
    let is_reference = |value: &[u8]| is_reference(value, is_given);
    let mut kept = Vec::new();
    let mut rest = line;
    while let Some(at) = memmem::find(rest, b"://") {
        let (before, after) = rest.split_at(at + 3);
        kept.extend(before);
        let end = after.iter().position(|byte| b" \t\r\n\"'".contains(byte)).unwrap_or(after.len());
        // Another can follow with only a comma between.
        let end = memmem::find(&after[..end], b"://").unwrap_or(end);
        let (mut url, after) = after.split_at(end);
        let authority = url.split(|&byte| byte == b'/').next().unwrap_or_default();
        if let Some(at) = memchr::memrchr(b'@', authority) {
            let secret = url[..at].rsplit(|&byte| byte == b':').next().unwrap_or_default();
            // Over HTTP a token often stands as the user's name.
            let is_login = kept.ends_with(b"ssh://") && secret.len() == at;
            if !is_login && !is_reference(secret) {
                url = &url[at + 1..];
            }
        }
        let url = without_secret_parameters(url, is_given);
        // conda's channels have their token in the path, as `/t/TOKEN/`.
        let mut parts = Vec::from_iter(url.split(|&byte| byte == b'/'));
        let token = parts
            .windows(2)
            .position(|it| it[0] == b"t" && it[1].len() > 8 && !is_reference(it[1]));
        if let Some(at) = token {
            parts.drain(at..at + 2);
        }
        kept.extend(parts.join(&b'/'));
        rest = after;
    }
    kept.extend(rest);
    kept
}

fn without_secret_parameters(url: &[u8], is_given: IsGiven) -> Vec<u8> {
    let Some(at) = memchr::memchr(b'?', url) else { return url.to_vec() };
    let is_secret = |parameter: &[u8]| {
        first_credential(parameter, is_given).is_some()
            || [&b"key="[..], b"sig=", b"auth="].iter().any(|it| parameter.starts_with(it))
    };
    let rest = Vec::from_iter(url[at + 1..].split(|&it| it == b'&').filter(|it| !is_secret(it)));
    [&url[..at + usize::from(!rest.is_empty())], &rest.join(&b'&')].concat()
}

/// Gives nothing if the line is itself the setting of a credential.
fn without_settings(mut line: Vec<u8>, is_given: IsGiven) -> Option<Vec<u8>> {
    while let Some(value) = first_credential(&line, is_given) {
        let is_in_table =
            line[..value.start].contains(&b'{') && line.trim_ascii_end().ends_with(b"}");
        if !is_in_table || !b"\"'".contains(&line[value.start - 1]) {
            return None;
        }
        line.drain(value);
    }
    Some(line)
}

/// Where the first value is whose key names a credential.
fn first_credential(line: &[u8], is_given: IsGiven) -> Option<Range<usize>> {
    static KEYS: LazyLock<Vec<Finder>> =
        LazyLock::new(|| NAMES.redact.keys.iter().map(Finder::new).collect());
    let lower = line.to_ascii_lowercase();
    let found = KEYS.iter().flat_map(|key| key.find_iter(&lower).map(|at| at + key.needle().len()));
    let mut values = found.filter_map(|end| value_after(line, end));
    values.find(|value| {
        let value = &line[value.clone()];
        !matches!(value, b"" | b"true" | b"false") && !is_reference(value, is_given)
    })
}

/// The value of the key that ends at `end`, without its quotes.
fn value_after(line: &[u8], end: usize) -> Option<Range<usize>> {
    let is_quoted_key = matches!(line.get(end), Some(b'"' | b'\''));
    let after = &line[end + usize::from(is_quoted_key)..];
    // The key of `key "value"` must be the line's first word.
    let is_first = !line[..end].trim_ascii_start().contains(&b' ');
    let value = match after.trim_ascii_start() {
        [b'=' | b':', value @ ..] => value,
        [b'v', b'a', b'l', b'u', b'e', b'=', value @ ..] => value,
        value @ [b'"', ..] if is_first => value,
        [b'>', value @ ..] if memmem::find(value, b"</").is_some_and(|at| at > 0) => value,
        _ => return None,
    };
    let value = value.trim_ascii_start();
    let start = line.len() - value.len();
    Some(match value {
        [quote @ (b'"' | b'\''), rest @ ..] if !rest.starts_with(&[*quote, *quote]) => {
            start + 1..start + 1 + memchr::memchr(*quote, rest).unwrap_or(rest.len())
        }
        _ => start..start + value.trim_ascii_end().len(),
    })
}

#[test]
fn credentials_go_and_settings_stay() {
    for (text, expected) in [
        (
            "registry=https://example.com/\r\n//example.com/:_authToken=S\r\n",
            "registry=https://example.com/\r\n",
        ),
        ("\u{feff}_auth = S\nalways-auth=true\n; _password=S", "always-auth=true\n"),
        ("\"//example.com/:_authToken\" \"S\"\n", ""),
        ("a:\n  npmAuthToken: \"S\"\n  b: 1\n", "a:\n  b: 1\n"),
        ("\turl = https://u:S@x@example.com/a@b.git\n", "\turl = https://example.com/a@b.git\n"),
        ("[url \"https://S@example.com/\"]\n", "[url \"https://example.com/\"]\n"),
        ("\textraheader = AUTHORIZATION: \\\n basic S\nx = 1\n", "x = 1\n"),
        ("\thelper = \"!f() { echo password=S; }; f\"\n", ""),
        (
            "r = { url = 'u', token = 'S', password = \"S\" }\n",
            "r = { url = 'u', token = '', password = \"\" }\n",
        ),
        ("- https://example.com/t/ab-123456789/main\n", "- https://example.com/main\n"),
        ("<add key=\"ClearTextPassword\" value=\"S\" />\n", ""),
        ("a\n-----BEGIN EC PRIVATE KEY-----\nS\n-----END EC PRIVATE KEY-----\nb\n", "a\nb\n"),
        (
            "P=https://u:S@example.com,https://S@example.com|off\n",
            "P=https://example.com,https://example.com|off\n",
        ),
        (
            "<settings><!-- <servers> --><servers>\n<x>S</x></servers><proxies/><mirrors/></settings>",
            "<settings><mirrors/></settings>",
        ),
        ("<a>\n<password>S</password>\n</a>\n", "<a>\n</a>\n"),
        ("BUNDLE_GEMS__EXAMPLE__COM: \"u:S\"\n", ""),
    ] {
        assert_eq!(redacted(text.as_bytes()).as_deref(), Some(expected.as_bytes()), "{text}");
    }
    for text in [
        "//example.com/:_authToken=${NPM_TOKEN}\n",
        "url = ssh://git@example.com/a\nurl = git@example.com:token\n",
        "[branch \"fix-token\"]\n\tmerge = refs/heads/fix-token\n",
        "global-credential-providers = [\"cargo:token\", \"cargo:libsecret\"]\n",
        "index-url = https://__token__:${TOKEN}@example.com/simple\n",
    ] {
        assert_eq!(redacted(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn an_edit_of_what_was_shown_keeps_the_credentials() {
    let real =
        "[remote \"a\"]\n\turl = https://S@example.com/\n[http]\n\tx = 1\n\textraheader = S\n";
    let shown = String::from_utf8(redacted(real.as_bytes()).unwrap()).unwrap();
    let edit = |text: &str| text.replace("\"a\"", "\"b\"") + "[branch \"c\"]\n";
    assert_eq!(restored(real.as_bytes(), edit(&shown).as_bytes()), edit(real).as_bytes());
}
