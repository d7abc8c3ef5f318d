//! The syntax of a path pattern. What a shell would expand works here too, or else is an error:
//! taken as a plain name it would match nothing, and its rule would cover nothing.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

const MAX_ALTERNATIVES: usize = 256;

/// The syntax of shells and of `.gitignore` that is not understood, and what to write instead.
const UNSUPPORTED: [(&str, &str); 10] = [
    ("[[:", "character classes are not supported; write a range such as [a-z]"),
    ("!(", "extended globs are not supported; use {a,b}"),
    ("@(", "extended globs are not supported; use {a,b}"),
    ("+(", "extended globs are not supported; use {a,b}"),
    ("?(", "extended globs are not supported; use {a,b}"),
    ("*(", "extended globs are not supported; use {a,b}"),
    ("\\", "a backslash escapes nothing; write a special character in brackets, as in [*]"),
    ("/$", "a variable can only be the first part of a path"),
    ("$(", "commands are not run"),
    ("\n", "it has a line break in it"),
];

/// Why `text` cannot be meant as a pattern, if it cannot.
pub fn problem(text: &OsStr) -> Option<String> {
    let text = text.to_string_lossy();
    if text.starts_with('!') {
        return Some("a pattern cannot be negated; grant the exception by its own path".into());
    }
    if text.starts_with('~') && text.split('/').next() != Some("~") {
        return Some("only your own home can be written with ~; give the whole path".into());
    }
    if let Some((_, fix)) = UNSUPPORTED.iter().find(|(syntax, _)| text.contains(syntax)) {
        return Some((*fix).into());
    }
    let mut parts = text.split('/');
    parts.find_map(|part| compile(part.as_ref()).err()).map(|error| error.msg.into())
}

/// The name of the variable that `pattern` starts with, as `$NAME` or `${NAME}`, and the rest.
pub fn split_variable(pattern: &Path) -> Option<(&OsStr, &Path)> {
    let mut parts = pattern.iter();
    let name = parts.next()?.as_bytes().strip_prefix(b"$")?;
    let braced = name.strip_prefix(b"{").and_then(|name| name.strip_suffix(b"}"));
    Some((OsStr::from_bytes(braced.unwrap_or(name)), parts.as_path()))
}

/// The pattern for one part of a path.
pub(crate) fn compile(part: &OsStr) -> Result<glob::Pattern, glob::PatternError> {
    glob::Pattern::new(&part.to_string_lossy().replace("[^", "[!"))
}

/// The texts that `text` stands for once each `{a,b}` in it is expanded. Braces with no comma
/// between them are part of a name, as they are to a shell.
pub fn expand_braces(text: &OsStr) -> Result<Vec<OsString>, String> {
    let mut pending = vec![text.as_bytes().to_vec()];
    let mut expanded = Vec::new();
    while let Some(text) = pending.pop() {
        match first_group(&text)? {
            Some(marks) => {
                let before = &text[..marks[0]];
                let after = &text[marks[marks.len() - 1] + 1..];
                for pair in marks.windows(2).rev() {
                    pending.push([before, text[pair[0] + 1..pair[1]].trim_ascii(), after].concat());
                }
            }
            None => expanded.push(OsString::from_vec(text)),
        }
        if expanded.len() + pending.len() > MAX_ALTERNATIVES {
            return Err(format!("its braces stand for more than {MAX_ALTERNATIVES} patterns"));
        }
    }
    Ok(expanded)
}

/// Where the braces and commas are of the first group to close that has a comma.
fn first_group(text: &[u8]) -> Result<Option<Vec<usize>>, String> {
    let mut open: Vec<Vec<usize>> = Vec::new();
    for (at, &byte) in text.iter().enumerate() {
        match (byte, open.last_mut()) {
            (b'{', _) => open.push(vec![at]),
            (b',', Some(marks)) => marks.push(at),
            (b'}', Some(marks)) if marks.len() > 1 => {
                marks.push(at);
                return Ok(open.pop());
            }
            (b'}', Some(marks)) if text[marks[0]..at].windows(2).any(|it| it == b"..") => {
                return Err("ranges in braces are not supported; write [1-9] or {a,b}".into());
            }
            (b'}', Some(_)) => {
                open.pop();
            }
            _ => {}
        }
    }
    if open.iter().any(|marks| marks.len() > 1) {
        return Err("a { has no }".into());
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn braces_expand_as_in_a_shell() {
        for (text, expected) in [
            ("*.{key,pem}", "*.key *.pem"),
            ("{a,b/c}/{x, y}", "a/x a/y b/c/x b/c/y"),
            (".env{,.local}", ".env .env.local"),
            ("{{name}}/{a,b}", "{{name}}/a {{name}}/b"),
            ("a}", "a}"),
        ] {
            let expanded = expand_braces(text.as_ref()).unwrap();
            assert_eq!(expanded.join(OsStr::new(" ")), expected);
        }
        for text in ["{a,b", "{1..3}", &"{a,b}".repeat(9)] {
            assert!(expand_braces(text.as_ref()).is_err(), "{text}");
        }
    }
}
