//! git's config files.

use super::read;
use crate::error::Result;
use crate::policy::paths::Recorder;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const MAX_BAD_LINES: usize = 16;

#[derive(Debug)]
pub(crate) struct Section {
    pub name: String,
    pub subsection: Option<Vec<u8>>,
    pub settings: Vec<(String, PathBuf)>,
}

impl Section {
    /// Each setting, by its lower-case `section.key`.
    pub fn settings_of(&self) -> impl Iterator<Item = (String, &Path)> {
        self.settings.iter().map(|(key, value)| (self.dotted(key), &**value))
    }

    /// `key` as `section.key`, in lower case.
    pub fn dotted(&self, key: &str) -> String {
        format!("{}.{key}", self.name).to_ascii_lowercase()
    }
}

/// The settings of one file, without those that it includes.
#[derive(Debug, Default)]
pub(crate) struct Config(pub Vec<Section>);

impl Config {
    pub(crate) fn read(recorder: &Recorder, file: &Path) -> Result<Self> {
        match read::text(recorder, file)? {
            Some(text) => read::naming(file, Self::parse(text)),
            None => Ok(Self::default()),
        }
    }

    /// Goes on past a line that git would stop at, because the user will mend that line.
    pub(crate) fn parse(mut text: Vec<u8>) -> io::Result<Self> {
        for _ in 0..=MAX_BAD_LINES {
            match gix_config::parse::Events::from_bytes(&text, None) {
                Ok(events) => return Ok(Self::of(events)),
                Err(error) => {
                    let at = text.len().saturating_sub(error.remaining_data().len());
                    let start = memchr::memrchr(b'\n', &text[..at]).map_or(0, |it| it + 1);
                    let end =
                        memchr::memchr(b'\n', &text[at..]).map_or(text.len(), |it| at + it + 1);
                    text.drain(start..end);
                }
            }
        }
        Err(io::Error::other("it is not a git config file"))
    }

    fn of(events: gix_config::parse::Events) -> Self {
        let origin = gix_config::file::Metadata::api();
        let file = gix_config::File::from_parse_events_no_includes(events, origin);
        let mut sections = Vec::new();
        for section in file.sections() {
            let mut settings = Vec::new();
            for (key, mut value) in section.body() {
                // git takes it as a C string.
                let length = memchr::memchr(0, &value).unwrap_or(value.len());
                value.truncate(length);
                settings.push((key, OsString::from_vec(value.into()).into()));
            }
            let name = section.header().name().to_string();
            let subsection = section.header().subsection_name().map(|it| it.to_vec());
            sections.push(Section { name, subsection, settings });
        }
        Self(sections)
    }

    /// Each setting, by its lower-case `section.key`.
    pub(crate) fn settings(&self) -> impl Iterator<Item = (String, &Path)> {
        self.0.iter().flat_map(Section::settings_of)
    }

    /// Every value of the lower-case `section.key`.
    pub(crate) fn all(&self, wanted: &str) -> impl Iterator<Item = &Path> {
        self.settings().filter(move |(key, _)| key == wanted).map(|(_, value)| value)
    }

    /// The value that stands.
    pub(crate) fn get(&self, wanted: &str) -> Option<&Path> {
        self.all(wanted).last()
    }

    /// The files that it includes, under any condition.
    pub(crate) fn includes(&self) -> impl Iterator<Item = &Path> {
        self.all("include.path").chain(self.all("includeif.path"))
    }

    /// The text that git itself would write for it.
    pub(crate) fn text(&self) -> Vec<u8> {
        let mut text = Vec::new();
        for section in &self.0 {
            text.extend(format!("[{}", section.name).bytes());
            if let Some(subsection) = &section.subsection {
                text.extend([b" \"", &*escaped(subsection), b"\""].concat());
            }
            text.extend(b"]\n");
            for (key, value) in &section.settings {
                let value = value.as_os_str().as_bytes();
                let is_padded = value.starts_with(b" ") || value.ends_with(b" ");
                let is_plain = !is_padded && !value.iter().any(|it| b";#\r".contains(it));
                let quote: &[u8] = if is_plain { b"" } else { b"\"" };
                text.extend(
                    [b"\t", key.as_bytes(), b" = ", quote, &escaped(value), quote, b"\n"].concat(),
                );
            }
        }
        text
    }
}

fn escaped(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::new();
    for &byte in text {
        match byte {
            b'\n' => escaped.extend(b"\\n"),
            b'\t' => escaped.extend(b"\\t"),
            b'"' | b'\\' => escaped.extend([b'\\', byte]),
            _ => escaped.push(byte),
        }
    }
    escaped
}

/// The path that the setting `value` means. It is relative if that is.
pub(crate) fn expand(recorder: &Recorder, value: &Path, home: &Path) -> Result<PathBuf> {
    let text = value.as_os_str().as_bytes();
    let text = text.strip_prefix(b":(optional)").unwrap_or(text);
    let Some(rest) = text.strip_prefix(b"~") else { return Ok(OsStr::from_bytes(text).into()) };
    let (user, rest) = rest.split_at(memchr::memchr(b'/', rest).unwrap_or(rest.len()));
    let other_home = if user.is_empty() { None } else { home_of(recorder, user)? };
    let mut path = other_home.unwrap_or_else(|| home.into()).into_os_string();
    path.push(OsStr::from_bytes(rest));
    Ok(path.into())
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
