//! git's config files, in the syntax of git-config(1).

use super::read;
use crate::error::Result;
use crate::policy::paths::Recorder;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

#[derive(Debug, PartialEq)]
struct Setting {
    /// In lower case, as is the key, and without any subsection.
    section: String,
    key: String,
    value: PathBuf,
}

/// The settings of one file, without those that it includes.
pub(crate) struct Config(Vec<Setting>);

impl Config {
    pub(crate) fn read(recorder: &Recorder, file: &Path) -> Result<Self> {
        Ok(Self::parse(&read::text(recorder, file)?.unwrap_or_default()))
    }

    /// Goes on past a line that git would stop at, because the user will mend that line.
    fn parse(text: &[u8]) -> Self {
        let mut rest = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let mut settings = Vec::new();
        let mut section = String::new();
        while let Some(&first) = rest.first() {
            if first.is_ascii_whitespace() {
                rest = &rest[1..];
            } else if first == b'[' {
                rest = &rest[1..];
                section = take_name(&mut rest);
                skip_subsection(&mut rest);
            } else {
                let key = take_name(&mut rest);
                take_while(&mut rest, |byte| byte == b' ' || byte == b'\t');
                if let Some(after) = rest.strip_prefix(b"=") {
                    rest = after;
                    let value = take_value(&mut rest);
                    settings.push(Setting { section: section.clone(), key, value });
                } else {
                    take_while(&mut rest, |byte| byte != b'\n');
                }
            }
        }
        Self(settings)
    }

    /// Every value of the lower-case `key`, in any section.
    pub(crate) fn all(&self, key: &str) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(move |it| it.key == key).map(|it| &*it.value)
    }

    /// The value that stands.
    pub(crate) fn get(&self, section: &str, key: &str) -> Option<&Path> {
        self.0.iter().rfind(|it| it.section == section && it.key == key).map(|it| &*it.value)
    }

    /// The files that it includes, under any condition.
    pub(crate) fn includes(&self) -> impl Iterator<Item = &Path> {
        let is_include =
            |it: &&Setting| it.key == "path" && ["include", "includeif"].contains(&&*it.section);
        self.0.iter().filter(is_include).map(|it| &*it.value)
    }
}

/// The path that the setting `value` means, if a relative one starts at `base`.
pub(crate) fn expand(
    recorder: &Recorder,
    value: &Path,
    base: &Path,
    home: &Path,
) -> Result<PathBuf> {
    let text = value.as_os_str().as_bytes();
    let text = text.strip_prefix(b":(optional)").unwrap_or(text);
    let Some(mut rest) = text.strip_prefix(b"~") else {
        return Ok(base.join(OsStr::from_bytes(text)));
    };
    let user = take_while(&mut rest, |byte| byte != b'/');
    take_while(&mut rest, |byte| byte == b'/');
    let other_home = if user.is_empty() { None } else { home_of(recorder, user)? };
    Ok(other_home.as_deref().unwrap_or(home).join(OsStr::from_bytes(rest)))
}

fn home_of(recorder: &Recorder, user: &[u8]) -> Result<Option<PathBuf>> {
    let users = read::text(recorder, "/etc/passwd".as_ref())?.unwrap_or_default();
    for line in users.split(|&byte| byte == b'\n') {
        let mut fields = line.split(|&byte| byte == b':');
        if fields.next() == Some(user) {
            return Ok(fields.nth(4).map(|home| OsStr::from_bytes(home).into()));
        }
    }
    Ok(None)
}

fn take_while<'a>(rest: &mut &'a [u8], wanted: impl Fn(u8) -> bool) -> &'a [u8] {
    let length = rest.iter().position(|&byte| !wanted(byte)).unwrap_or(rest.len());
    let (taken, after) = rest.split_at(length);
    *rest = after;
    taken
}

fn take_name(rest: &mut &[u8]) -> String {
    let name = take_while(rest, |byte| byte.is_ascii_alphanumeric() || byte == b'-');
    String::from_utf8_lossy(name).to_ascii_lowercase()
}

/// The next byte, with CRLF as a newline.
fn take_byte(rest: &mut &[u8]) -> Option<u8> {
    if rest.starts_with(b"\r\n") {
        *rest = &rest[1..];
    }
    rest.split_off_first().copied()
}

/// Goes past the bracket that closes a section's header. A setting can follow on the same line.
fn skip_subsection(rest: &mut &[u8]) {
    let mut is_quoted = false;
    while let Some(byte) = take_byte(rest) {
        match byte {
            b'\n' => return,
            b']' if !is_quoted => return,
            b'"' => is_quoted = !is_quoted,
            b'\\' => {
                take_byte(rest);
            }
            _ => {}
        }
    }
}

fn take_value(rest: &mut &[u8]) -> PathBuf {
    let mut value = Vec::new();
    // The length without the blanks at the end, which count only in quotes.
    let mut length = 0;
    let mut is_quoted = false;
    while let Some(byte) = take_byte(rest) {
        match byte {
            b'\n' => break,
            b'#' | b';' if !is_quoted => {
                take_while(rest, |byte| byte != b'\n');
                break;
            }
            b' ' | b'\t' | b'\r' if !is_quoted => {
                if !value.is_empty() {
                    value.push(byte);
                }
                continue;
            }
            b'"' => is_quoted = !is_quoted,
            b'\\' => match take_byte(rest) {
                None | Some(b'\n') => {}
                Some(b'n') => value.push(b'\n'),
                Some(b't') => value.push(b'\t'),
                Some(b'b') => value.push(8),
                Some(other) => value.push(other),
            },
            _ => value.push(byte),
        }
        length = value.len();
    }
    // git takes it as a C string.
    value.truncate(memchr::memchr(0, &value[..length]).unwrap_or(length));
    OsString::from_vec(value).into()
}
