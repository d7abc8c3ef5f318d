//! Taking the credentials out of a file of settings. It goes by lines, so one rule serves INI, TOML,
//! YAML and XML, and what is left stays valid.

use crate::policy::names::NAMES;
use memchr::memmem;
use std::ops::Range;

/// `text` without its credentials, if it has any.
pub fn redacted(text: &[u8]) -> Option<Vec<u8>> {
    let kept = Vec::from_iter(lines(text).filter_map(|(_, shown)| shown).flatten());
    (kept != text).then_some(kept)
}

/// Each line of `text`, and what is shown for it.
fn lines(text: &[u8]) -> impl Iterator<Item = (&[u8], Option<Vec<u8>>)> {
    let mut is_continued = false;
    text.split_inclusive(|&byte| byte == b'\n').map(move |line| {
        let shown =
            if is_continued { None } else { without_settings(without_url_credentials(line)) };
        is_continued = shown.is_none() && line.trim_ascii_end().ends_with(b"\\");
        (line, shown)
    })
}

/// `edited`, which was made from the redacted form of the git config `real`, with the credentials
/// back in it. Each goes back to the line or the section that it came from.
pub fn restored(real: &[u8], edited: &[u8]) -> Vec<u8> {
    let is_header = |line: &[u8]| line.trim_ascii_start().starts_with(b"[");
    let mut known = Vec::new();
    let mut section = Vec::new();
    for (line, shown) in lines(real) {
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
fn is_reference(value: &[u8]) -> bool {
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    match value {
        [b'$', b'{', name @ .., b'}'] | [b'%', name @ .., b'%'] => name.iter().all(is_name),
        [b'$', name @ ..] => name.iter().all(|byte| byte.is_ascii_uppercase() || *byte == b'_'),
        _ => false,
    }
}

fn without_url_credentials(line: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    let mut rest = line;
    while let Some(at) = memmem::find(rest, b"://") {
        let (before, after) = rest.split_at(at + 3);
        kept.extend(before);
        let end = after.iter().position(|byte| b" \t\r\n\"'".contains(byte)).unwrap_or(after.len());
        let (mut url, after) = after.split_at(end);
        let authority = url.split(|&byte| byte == b'/').next().unwrap_or_default();
        if let Some(at) = memchr::memrchr(b'@', authority) {
            let secret = url[..at].rsplit(|&byte| byte == b':').next().unwrap_or_default();
            // Over HTTP a token often stands as the user's name.
            let is_login = before.ends_with(b"ssh://") && secret.len() == at;
            if !is_login && !is_reference(secret) {
                url = &url[at + 1..];
            }
        }
        // conda's channels have their token in the path, as `/t/TOKEN/`.
        let mut parts = Vec::from_iter(url.split(|&byte| byte == b'/'));
        let is_token =
            |pair: &[&[u8]]| pair[0] == b"t" && pair[1].len() > 8 && !is_reference(pair[1]);
        if let Some(at) = parts.windows(2).position(is_token) {
            parts.drain(at..at + 2);
        }
        kept.extend(parts.join(&b'/'));
        rest = after;
    }
    kept.extend(rest);
    kept
}

/// Gives nothing if the line is itself the setting of a credential.
fn without_settings(mut line: Vec<u8>) -> Option<Vec<u8>> {
    while let Some(value) = first_credential(&line) {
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
fn first_credential(line: &[u8]) -> Option<Range<usize>> {
    let lower = line.to_ascii_lowercase();
    let found = NAMES
        .redact
        .keys
        .iter()
        .flat_map(|key| memmem::find_iter(&lower, key.as_bytes()).map(|at| at + key.len()));
    let mut values = found.filter_map(|end| value_after(line, end));
    values.find(|value| {
        let value = &line[value.clone()];
        !matches!(value, b"" | b"true" | b"false") && !is_reference(value)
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
