//! A profile's text and its parameters. No path is ever part of the text.

use crate::error::{ErrorKind, Result};
use crate::text::{json, quoted};
use std::collections::HashMap;
use std::fmt::{self, Display, Write};
use std::path::{Path, PathBuf};

/// Parameters are arguments to sandbox-exec, and share a megabyte with the command's own.
const MOST_PARAMETER_BYTES: usize = 256 << 10;
/// Links to the directories of the same names in `/private`.
const LINKED: [&str; 3] = ["/etc", "/tmp", "/var"];
/// Seatbelt sees what is below this as if it were below `/`.
const DATA_VOLUME: &str = "/System/Volumes/Data";

#[derive(Debug, Default)]
pub struct Profile {
    pub text: String,
    values: Vec<String>,
    numbers: HashMap<String, usize>,
}

/// `path` as Seatbelt sees it, and then as it is usually written, if that differs.
pub(super) fn spellings(path: &Path) -> Vec<PathBuf> {
    let short = Path::new("/").join(path.strip_prefix("/private").unwrap_or(path));
    match short.strip_prefix("/") {
        Ok(rest) if LINKED.iter().any(|link| short.starts_with(link)) => {
            vec![Path::new("/private").join(rest), short]
        }
        _ => vec![path.to_owned()],
    }
}

impl Profile {
    /// The name and value of each parameter.
    pub fn parameters(&self) -> impl Iterator<Item = (String, &str)> {
        self.values.iter().enumerate().map(|(number, value)| (format!("P{number}"), &**value))
    }

    pub(super) fn line(&mut self, line: impl Display) {
        let _ = writeln!(self.text, "{line}");
    }

    pub(super) fn heading(&mut self, heading: &'static str) {
        self.line(format_args!("\n; {heading}"));
    }

    /// The expression that stands for `value`.
    pub(super) fn parameter(&mut self, value: &str) -> String {
        let number = self.numbers.entry(value.into()).or_insert_with(|| {
            self.values.push(value.into());
            self.values.len() - 1
        });
        format!(r#"(param "P{number}")"#)
    }

    /// Applies one of the functions in `base.sb` to each spelling of `path`.
    pub(super) fn apply(&mut self, function: &'static str, path: &Path) -> Result<()> {
        let refusal = |cause: &str| {
            ErrorKind::Unsupported
                .because(format!("Seatbelt cannot have a rule for {}: {cause}", quoted(path)))
        };
        if path.starts_with(DATA_VOLUME) {
            return Err(refusal(&format!("write it without {DATA_VOLUME}")));
        }
        for spelling in spellings(path) {
            let place =
                self.parameter(spelling.to_str().ok_or_else(|| refusal("it is not UTF-8"))?);
            self.line(format_args!("({function} {place})"));
        }
        Ok(())
    }

    pub(super) fn check_size(&self) -> Result<()> {
        let bytes: usize = self.parameters().map(|(name, value)| name.len() + value.len()).sum();
        if bytes <= MOST_PARAMETER_BYTES {
            return Ok(());
        }
        Err(ErrorKind::Unsupported.because(format!(
            "the policy names too many paths for Seatbelt ({bytes} bytes of them, and \
             {MOST_PARAMETER_BYTES} fit); name directories rather than the files in them"
        )))
    }
}

/// Each parameter is one line of comment, whatever its value holds.
impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n; Parameters for sandbox-exec, with each value as JSON.", self.text)?;
        for (name, value) in self.parameters() {
            writeln!(f, "; -D {name}={}", json(&value))?;
        }
        Ok(())
    }
}
