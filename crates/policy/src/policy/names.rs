//! The names that are looked for in every grant. They are data, in `data/project.toml`.

use serde::Deserialize;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

pub const TEXT: &str = include_str!("../../data/project.toml");

pub const SCRATCH_TEXT: &str = include_str!("../../data/scratch.toml");

/// What is made of the files that a run leaves in scratch.
pub static SCRATCH: LazyLock<Scratch> =
    LazyLock::new(|| toml::from_str(SCRATCH_TEXT).expect("the built-in names are valid"));

#[derive(Deserialize)]
pub struct Scratch {
    pub caches: Globs,
    pub installs: Globs,
}

#[derive(Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Globs(pub Vec<glob::Pattern>);

impl TryFrom<Vec<String>> for Globs {
    type Error = glob::PatternError;

    fn try_from(texts: Vec<String>) -> Result<Self, Self::Error> {
        texts.iter().map(|it| glob::Pattern::new(it)).collect::<Result<_, _>>().map(Self)
    }
}

impl Globs {
    /// Case is ignored.
    pub fn matches(&self, path: impl AsRef<Path>) -> bool {
        let options = glob::MatchOptions {
            case_sensitive: false,
            require_literal_separator: true,
            require_literal_leading_dot: false,
        };
        self.0.iter().any(|it| it.matches_path_with(path.as_ref(), options))
    }
}

pub(crate) static NAMES: LazyLock<Names> =
    LazyLock::new(|| toml::from_str(TEXT).expect("the built-in names are valid"));

#[derive(Deserialize)]
pub(crate) struct Names {
    pub mask: Mask,
    pub redact: Redact,
    pub hold: Hold,
    pub git: Git,
}

#[derive(Deserialize)]
pub(crate) struct Mask {
    files: Patterns,
    pub directories: Patterns,
    pub environments: Vec<String>,
    examples: Patterns,
    packages: Patterns,
}

#[derive(Deserialize)]
pub(crate) struct Redact {
    files: Vec<String>,
    pub in_toolchains: Vec<String>,
    pub keys: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Hold {
    files: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Git {
    pub commands: Patterns,
    pub scripts: Patterns,
    pub hook_managers: Vec<Vec<String>>,
    pub harmless: Patterns,
    pub changeable: Patterns,
    pub needed: Patterns,
    pub useful: Patterns,
    pub keys: Patterns,
    pub state: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Patterns(Vec<String>);

impl Patterns {
    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.iter().any(|pattern| matches(pattern, name))
    }
}

/// It is asked of every name in a tree, which a general glob would make several times slower.
fn matches(pattern: &str, name: &[u8]) -> bool {
    let pattern = pattern.as_bytes();
    if !pattern
        .first()
        .zip(name.first())
        .is_some_and(|(a, b)| *a == b'*' || a.eq_ignore_ascii_case(b))
    {
        return false;
    }
    let Some(star) = pattern.iter().position(|&byte| byte == b'*') else {
        return pattern.eq_ignore_ascii_case(name);
    };
    let (start, end) = (&pattern[..star], &pattern[star + 1..]);
    name.len() >= start.len() + end.len()
        && name[..start.len()].eq_ignore_ascii_case(start)
        && name[name.len() - end.len()..].eq_ignore_ascii_case(end)
}

pub(crate) fn name_of(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

/// Whether `path`, which starts at a grant, is in a package.
pub fn is_packaged(path: &Path) -> bool {
    path.iter().any(|part| NAMES.mask.packages.matches(part.as_bytes()))
}

impl Mask {
    pub fn is_secret(&self, name: &[u8]) -> bool {
        self.files.matches(name) && !self.is_example(name)
    }

    pub fn is_example(&self, name: &[u8]) -> bool {
        let mut words = name.split(|byte| b"._-".contains(byte));
        [words.next(), words.next_back()].iter().flatten().any(|word| self.examples.matches(word))
    }
}

impl Redact {
    /// Whether the file called `name`, in a directory called `parent`, mixes settings and credentials.
    pub fn is_mixed(&self, parent: &[u8], name: &[u8]) -> bool {
        let can_be_nested = name.starts_with(b"config");
        self.files.iter().any(|entry| {
            matches(entry, name)
                || can_be_nested
                    && entry
                        .split_once('/')
                        .is_some_and(|it| matches(it.0, parent) && matches(it.1, name))
        })
    }
}

impl Hold {
    /// What is acted on at or below the entry of a project's root that is called `name`.
    pub fn below<'a>(&'a self, name: &'a [u8]) -> impl Iterator<Item = &'a Path> {
        let may_match = |entry: &&String| {
            let first = entry.as_bytes().first().zip(name.first());
            first.is_some_and(|(a, b)| *a == b'*' || a.eq_ignore_ascii_case(b))
        };
        self.files.iter().filter(may_match).filter_map(|entry| {
            let (first, rest) = entry.split_once('/').unwrap_or((entry, ""));
            matches(first, name).then_some(Path::new(rest))
        })
    }
}

#[test]
fn env_files_of_every_spelling_are_secrets_and_examples_are_not() {
    let secrets =
        ".env .ENV .env.production .env.development.local .env-prod prod.env .envrc .env.swp";
    let others =
        ".env.example .env.local.sample example.env .env.d.ts env environment.yml a.env.js";
    assert!(secrets.split(' ').all(|name| NAMES.mask.is_secret(name.as_bytes())));
    assert!(!others.split(' ').any(|name| NAMES.mask.is_secret(name.as_bytes())));
}
