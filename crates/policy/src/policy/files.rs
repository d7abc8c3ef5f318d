//! The filesystem rules of a policy, by real path, and which of them governs a path.

use super::path_map::PathMap;
use super::paths::{Kind, Node};
use crate::profile::Origin;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// What a rule makes of its path, from the widest to the strictest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Write,
    Device,
    Socket,
    Read,
    Protect,
    Scratch,
    /// A read-only directory that holds only what is granted inside it.
    Empty,
    /// A read-only stand-in for a file.
    Mask,
    Deny,
}

impl Access {
    pub fn name(self) -> &'static str {
        ["write", "device", "socket", "read", "protect", "scratch", "empty", "mask", "deny"]
            [self as usize]
    }

    /// Whether the host's files are there at all.
    pub fn shows_host(self) -> bool {
        self <= Self::Protect
    }

    /// Whether it takes away from a grant, and gives nothing.
    pub fn restricts(self) -> bool {
        matches!(self, Self::Protect | Self::Mask | Self::Deny)
    }

    pub fn is_readable(self) -> bool {
        matches!(self, Self::Write | Self::Read | Self::Protect)
    }

    /// Whether this gives everything of the host's that `wanted` gives.
    pub fn includes(self, wanted: Self) -> bool {
        match wanted {
            Self::Read | Self::Protect => self.is_readable(),
            Self::Write | Self::Device | Self::Socket => self == wanted,
            Self::Scratch | Self::Empty | Self::Mask | Self::Deny => true,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub access: Access,
    pub origin: Origin,
    /// What was at the path when the policy was resolved.
    pub node: Option<Node>,
}

impl Rule {
    pub fn is_directory(&self) -> bool {
        self.node.is_none_or(|node| node.kind == Kind::Directory)
    }

    /// Which of two rules for one path stands: the user's over a default, then the stricter.
    fn outranks(&self, other: &Self) -> bool {
        let rank = |rule: &Self| (!rule.origin.is_built_in(), rule.access);
        rank(self) > rank(other)
    }
}

#[derive(Debug, Clone, Default)]
pub struct Files {
    pub rules: PathMap<Rule>,
    /// Links that lead to grants, which the run needs in order to find them.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// Links that lead to restricted paths. Removing one would free its target in the next run.
    pub fixed_links: BTreeSet<PathBuf>,
    /// Restrictions on paths that do not exist, where there is nothing to mount over.
    pub absent: Vec<(PathBuf, Rule)>,
    /// Restrictions by glob, for the files that come to match during a run.
    pub(crate) patterns: Vec<(glob::Pattern, Rule)>,
    /// What is left of each masked file that has settings besides its credentials.
    pub redacted: BTreeMap<PathBuf, Vec<u8>>,
    /// Paths that would be protected by default, and that the user has granted.
    pub(crate) overridden: Vec<PathBuf>,
    /// stockade's own files that have rules, but must be made before a run.
    pub unmade: Vec<PathBuf>,
    /// The user's restrictions whose patterns matched nothing.
    pub(crate) unmatched: Vec<Origin>,
}

impl Files {
    pub(super) fn add(&mut self, path: PathBuf, rule: Rule) {
        if self.rules.get(&path).is_none_or(|standing| rule.outranks(standing)) {
            self.rules.insert(path, rule);
        }
    }

    /// The most specific rule at or above the real path `path`.
    pub fn governing(&self, path: &Path) -> Option<(&Path, &Rule)> {
        self.rules.nearest(path)
    }

    pub fn access(&self, path: &Path) -> Option<Access> {
        self.governing(path).map(|(_, rule)| rule.access)
    }

    pub fn is_readable(&self, path: &Path) -> bool {
        self.access(path).is_some_and(Access::is_readable)
    }

    pub fn is_writable(&self, path: &Path) -> bool {
        self.access(path) == Some(Access::Write)
    }

    /// The path of the nearest rule above `path` that gives the host's files.
    pub(crate) fn grant_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let gives = |dir: &&Path| {
            self.rules.get(dir).is_some_and(|it| matches!(it.access, Access::Read | Access::Write))
        };
        super::paths::parents(path).find(gives)
    }

    /// The rules strictly below `dir`.
    pub fn below<'a>(&'a self, dir: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Rule)> {
        self.rules.below(dir)
    }

    /// The paths of the rules that give `access`.
    pub fn with(&self, access: Access) -> impl Iterator<Item = &PathBuf> {
        self.rules.iter().filter(move |(_, rule)| rule.access == access).map(|(path, _)| path)
    }

    /// The writable grants that are not simply part of a wider one.
    pub fn writable_roots(&self) -> impl Iterator<Item = &PathBuf> {
        let is_top = |dir: &Path| dir.parent().is_none() || !self.is_writable(dir);
        self.with(Access::Write).filter(move |path| path.parent().is_some_and(is_top))
    }

    /// Whether renaming or removing `path` would move something that is not writable.
    pub fn leads_to_restriction(&self, path: &Path) -> bool {
        self.below(path).any(|(_, rule)| rule.access != Access::Write && rule.node.is_some())
            || self.fixed_links.iter().any(|link| link.starts_with(path))
    }

    /// The rules that are narrower than the grant around them, and so are mounts over its files.
    pub fn covered(&self) -> impl Iterator<Item = (&PathBuf, &Rule)> {
        self.rules.iter().filter(|(path, rule)| {
            let around = path.parent().and_then(|dir| self.access(dir));
            match rule.access {
                Access::Read | Access::Protect => around == Some(Access::Write),
                Access::Mask | Access::Deny => around.is_some_and(Access::is_readable),
                _ => false,
            }
        })
    }

    /// Whether `path` is in a credential store.
    pub(crate) fn is_credential(&self, path: &Path) -> bool {
        let absent = self.absent.iter().filter(|(store, _)| path.starts_with(store));
        let mut rules =
            self.governing(path).map(|it| it.1).into_iter().chain(absent.map(|it| &it.1));
        rules.any(|rule| rule.origin.is_from("credentials"))
    }
}
