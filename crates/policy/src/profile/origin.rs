//! Where a rule came from, which is its name in errors and denials.

use crate::text::quoted;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt::{self, Display};
use std::sync::{Arc, OnceLock};
use toml::de::{DeTable, DeValue};

const INSTALLED: &str = "filesystem.installed";

/// What a layer was read from.
#[derive(Debug)]
pub(crate) struct Source {
    pub name: String,
    pub built_in: bool,
    pub text: Cow<'static, str>,
    /// The line of each entry of each dotted key. Found on first use: a clean launch shows none.
    lines: OnceLock<HashMap<String, Vec<usize>>>,
}

impl Source {
    pub(crate) fn new(name: String, text: Cow<'static, str>, built_in: bool) -> Arc<Self> {
        Arc::new(Self { name, built_in, text, lines: OnceLock::new() })
    }

    fn line(&self, key: &str, index: usize) -> Option<usize> {
        let lines = self.lines.get_or_init(|| {
            let ends: Vec<usize> = self.text.match_indices('\n').map(|(at, _)| at).collect();
            let mut lines = HashMap::new();
            if let Ok(table) = DeTable::parse(&self.text) {
                index_lines("", table.get_ref(), &ends, &mut lines);
            }
            lines
        });
        lines.get(key)?.get(index).copied()
    }
}

fn index_lines(
    prefix: &str,
    table: &DeTable<'_>,
    ends: &[usize],
    lines: &mut HashMap<String, Vec<usize>>,
) {
    let line = |offset: usize| ends.partition_point(|&end| end < offset) + 1;
    for (key, value) in table {
        let dotted = format!("{prefix}{}", key.get_ref());
        let found = match value.get_ref() {
            DeValue::Array(entries) => entries.iter().map(|it| line(it.span().start)).collect(),
            DeValue::Table(inner) => {
                index_lines(&format!("{dotted}."), inner, ends, lines);
                inner.keys().map(|key| line(key.span().start)).collect()
            }
            _ => vec![line(key.span().start)],
        };
        lines.insert(dotted, found);
    }
}

/// The place where a rule was written.
#[derive(Debug, Clone)]
pub struct Origin {
    /// Absent for what stockade itself requires.
    source: Option<Arc<Source>>,
    key: &'static str,
    index: usize,
    entry: OsString,
}

impl Origin {
    pub(super) fn new(
        source: &Arc<Source>,
        key: &'static str,
        index: usize,
        entry: OsString,
    ) -> Self {
        Self { source: Some(source.clone()), key, index, entry }
    }

    /// A rule that no profile states, named by its reason.
    #[doc(hidden)]
    pub fn implied(reason: &'static str) -> Self {
        Self { source: None, key: reason, index: 0, entry: OsString::new() }
    }

    /// A rule that comes of `filesystem.installed`.
    pub(crate) fn of_system(entry: impl AsRef<std::ffi::OsStr>) -> Self {
        super::layers::system().origin(INSTALLED, 0, entry.as_ref())
    }

    /// That of what is public in `/etc` and `/var`.
    pub(crate) fn public() -> Self {
        Self::of_system("public")
    }

    pub(crate) fn is_public(&self) -> bool {
        self.is_installed() && self.entry == "public"
    }

    pub(crate) fn is_installed(&self) -> bool {
        self.key == INSTALLED
    }

    /// Whether the rule is one of stockade's defaults rather than something the user asked for.
    pub fn is_built_in(&self) -> bool {
        self.source.as_ref().is_none_or(|source| source.built_in)
    }

    #[doc(hidden)]
    pub fn is_implied_by(&self, reason: &str) -> bool {
        self.source.is_none() && self.key == reason
    }

    /// Whether a profile lists it under the dotted `key`.
    pub(crate) fn is_under(&self, key: &str) -> bool {
        self.key == key
    }

    /// The path as the profile has it.
    pub(crate) fn entry(&self) -> &std::path::Path {
        self.entry.as_ref()
    }

    /// Whether the rule is part of the built-in profile called `name`.
    pub fn is_from(&self, name: &str) -> bool {
        self.source.as_ref().is_some_and(|source| source.built_in && source.name == name)
    }
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(source) = &self.source else { return f.write_str(self.key) };
        f.write_str(&source.name)?;
        if let Some(line) = source.line(self.key, self.index) {
            write!(f, ":{line}")?;
        }
        write!(f, ": {} {}", self.key, quoted(&self.entry))
    }
}

impl serde::Serialize for Origin {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}
