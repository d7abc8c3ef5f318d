//! Taking secrets out of text: the values of secret variables that were given to the command, and
//! whatever has the shape of a token, a private key or a password in a URL.

mod shapes;

use crate::report::Report;
use shapes::{LONGEST, SHORTEST, find_iter};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::ops::Range;
use stockade_policy::{Policy, secret_names};

pub const MARK: &str = "[redacted]";

#[derive(Debug, Clone, Default)]
pub struct Scrubber {
    /// In lower case, because a secret that has been through a host name is.
    values: Vec<Vec<u8>>,
}

impl Scrubber {
    /// For the variables that the user added to `policy`, and `more`. The defaults, PATH and its
    /// like, hold no secrets and appear in every path.
    pub fn of(policy: &Policy, more: &BTreeMap<String, String>) -> Self {
        let is_default = |name: &OsStr| {
            let mut defaults = policy.env.patterns.iter().filter(|(_, it)| it.is_built_in());
            defaults.any(|(pattern, _)| pattern.matches(&name.to_string_lossy()))
        };
        let mut scrubber = Self::default();
        for (name, variable) in &policy.env.variables {
            if !variable.origin.is_built_in() && !is_default(name) {
                scrubber.add_variable(name, &variable.value);
            }
        }
        for (name, value) in more {
            scrubber.add_variable(name.as_ref(), value.as_ref());
        }
        scrubber
    }

    /// Only for a refusal. A run's init would otherwise start with these copies in its memory.
    pub fn with_secrets(mut self, policy: &Policy) -> Self {
        let values =
            policy.inspection.secrets.iter().filter_map(|it| it.distinctive_value(&policy.caller));
        self.values.extend(values.map(<[u8]>::to_ascii_lowercase));
        self
    }

    /// Has `value` taken out from now on, if it may be a secret.
    pub fn add_variable(&mut self, name: &OsStr, value: &OsStr) {
        let value = value.as_encoded_bytes().trim_ascii();
        if value.len() >= SHORTEST
            && secret_names::may_be_secret(&name.to_string_lossy(), &String::from_utf8_lossy(value))
        {
            self.values.push(value.to_ascii_lowercase());
        }
    }

    /// Where the secrets in `text` are, in order. One that runs to the end may be unfinished.
    fn secrets(&self, text: &[u8]) -> Vec<Range<usize>> {
        let lower = text.to_ascii_lowercase();
        let mut found = Vec::new();
        for value in &self.values {
            found.extend(find_iter(&lower, value).map(|at| at..at + value.len()));
            // Output that was cut at its limit can end in the middle of one.
            let begun =
                (2 * SHORTEST..value.len()).rev().find(|&length| lower.ends_with(&value[..length]));
            found.extend(begun.map(|length| lower.len() - length..lower.len()));
        }
        found.extend(shapes::tokens(text, &lower));
        found.extend(shapes::labelled(&lower));
        found.extend(shapes::url_passwords(&lower));
        found.extend(shapes::private_keys(&lower));
        merge(found)
    }

    pub fn bytes(&self, text: &[u8]) -> Vec<u8> {
        redact(text, &self.secrets(text))
    }

    pub fn text(&self, text: &mut String) {
        *text = String::from_utf8_lossy(&self.bytes(text.as_bytes())).into_owned();
    }

    pub fn report(&self, report: &mut Report) {
        for request in &mut report.requests {
            self.text(&mut request.url);
        }
        let Report { error, program, denials, connections, changes, held, failure, notes, .. } =
            report;
        if let Some(error) = error {
            let mut message = error.message.clone();
            self.text(&mut message);
            if message != error.message {
                // Its source and its parts may have the secret too.
                *error = error.kind.because(message);
            }
        }
        self.text(&mut program.path);
        for denial in denials {
            self.text(&mut denial.target);
            self.text(&mut denial.rule);
            if let Some(hint) = &mut denial.hint {
                self.text(hint);
                if hint.contains(MARK) {
                    denial.suggestions.clear();
                }
            }
        }
        for connection in connections {
            self.text(&mut connection.target);
        }
        for text in changes.iter_mut().flatten().chain(held).chain(failure).chain(notes) {
            self.text(text);
        }
    }

    /// A writer that scrubs what it passes to `inner`, a line at a time. `flush` ends the stream.
    pub fn writer<W: Write>(&self, inner: W) -> Scrubbing<W> {
        Scrubbing { scrubber: self.clone(), held: Vec::new(), inner }
    }
}

/// Sorts `ranges`, and joins those that touch.
fn merge(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    let mut merged: Vec<Range<usize>> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => merged.push(range),
        }
    }
    merged
}

fn redact(text: &[u8], secrets: &[Range<usize>]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(text.len());
    let mut from = 0;
    for secret in secrets.iter().take_while(|secret| secret.start < text.len()) {
        clean.extend(&text[from..secret.start]);
        clean.extend(MARK.as_bytes());
        from = secret.end;
    }
    clean.extend(&text[from..]);
    clean
}

pub struct Scrubbing<W> {
    scrubber: Scrubber,
    held: Vec<u8>,
    inner: W,
}

impl<W: Write> Write for Scrubbing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend(bytes);
        let held = &self.held;
        // Whole lines, or of an endless one all but the part that a secret could still reach into.
        let lines = memchr::memrchr(b'\n', held).map_or(0, |at| at + 1);
        let mut cut =
            lines.max(if held.len() > 4 * LONGEST { held.len() - 2 * LONGEST } else { 0 });
        for value in self.scrubber.values.iter().filter(|value| value.contains(&b'\n')) {
            let begun = (1..value.len().min(held.len() + 1))
                .rev()
                .find(|&length| held[held.len() - length..].eq_ignore_ascii_case(&value[..length]));
            cut = cut.min(held.len() - begun.unwrap_or(0));
        }
        if cut > 0 {
            let secrets = self.scrubber.secrets(held);
            let open =
                secrets.iter().find(|it| it.start < cut && (it.end > cut || it.end == held.len()));
            cut = match open {
                // Secrets that touch are one, which could go on for ever.
                Some(open) if open.len() > 64 * LONGEST => open.end,
                Some(open) => memchr::memrchr(b'\n', &held[..open.start])
                    .map_or(open.start.saturating_sub(LONGEST), |at| at + 1),
                None => cut,
            };
            if cut > 0 && held[cut - 1] != b'\n' {
                // Inside a line, a secret must not be parted from the label or URL that marks it.
                let next = secrets.iter().find(|it| it.end > cut && it.start < cut + LONGEST);
                let last = || secrets.iter().rev().find(|it| it.end <= cut).map_or(0, |it| it.end);
                cut = next.map_or(cut, |it| last().max(it.start.saturating_sub(LONGEST)));
            }
            cut =
                secrets.iter().find(|it| it.start < cut && it.end > cut).map_or(cut, |it| it.start);
            self.inner.write_all(&redact(&held[..cut], &secrets))?;
            self.held.drain(..cut);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.write_all(&self.scrubber.bytes(&std::mem::take(&mut self.held)))?;
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str =
        "-----BEGIN OPENSSH PRIVATE KEY-----\nZGVjb3k=\n-----END OPENSSH PRIVATE KEY-----";

    fn scrubber() -> Scrubber {
        let mut scrubber = Scrubber::default();
        for value in ["Hunter2-decoy", "two\nlines here", "1"] {
            scrubber.add_variable("PASSWORD".as_ref(), value.as_ref());
        }
        scrubber
    }

    fn samples() -> Vec<(String, String)> {
        let token = |prefix: &str| format!("{prefix}{}", "A1b2".repeat(9));
        let whole = [
            "hunter2-DECOY".into(),
            "two\nlines here".into(),
            KEY.into(),
            token("ghp_"),
            token("sk-"),
            token("AKIA"),
            token("eyJa.b."),
        ];
        let mut samples: Vec<_> =
            whole.map(|secret| (format!("a {secret} b"), format!("a {MARK} b"))).into();
        samples.push((
            "https://me:p@ss@example.com/a:b@c".into(),
            format!("https://me:{MARK}@example.com/a:b@c"),
        ));
        samples.push((
            "Authorization: Bearer abcdefgh1234\r".into(),
            format!("Authorization: Bearer {MARK}\r"),
        ));
        let harmless = [
            "task-runner-with-a-long-name-1",
            "https://example.com:8080/",
            "asia-southeast1-a-zone-name",
            "token=1 é",
            "/src/sk-learn-experiments-from-2024",
        ];
        samples.extend(harmless.map(|text| (text.into(), text.into())));
        samples
    }

    #[test]
    fn secrets_go_and_the_rest_stays() {
        for (mut text, expected) in samples() {
            scrubber().text(&mut text);
            assert_eq!(text, expected);
        }
    }

    #[test]
    fn a_stream_comes_out_the_same_however_it_is_cut() {
        let (mut random, samples) = (fastrand::Rng::with_seed(3), samples());
        for round in 0..200 {
            let (count, separator, chunk) =
                if round % 100 == 0 { (4000, " ", 9000) } else { (8, ["\n", " "][round % 2], 9) };
            let usable = |(text, _): &&(String, String)| count < 100 || !text.contains('\n');
            let usable: Vec<_> = samples.iter().filter(usable).collect();
            let (text, expected): (Vec<_>, Vec<_>) =
                (0..count).map(|_| (*random.choice(&usable).unwrap()).clone()).unzip();
            let (text, mut writer) = (text.join(separator), scrubber().writer(Vec::new()));
            let mut rest = text.as_bytes();
            while !rest.is_empty() {
                writer
                    .write_all(rest.split_off(..random.usize(1..chunk).min(rest.len())).unwrap())
                    .unwrap();
                assert!(writer.held.len() < 6 * LONGEST);
            }
            writer.flush().unwrap();
            assert_eq!(String::from_utf8(writer.inner).unwrap(), expected.join(separator));
        }
    }
}
