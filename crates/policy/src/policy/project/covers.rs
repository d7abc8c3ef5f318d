//! What must cover a file: at a launch, and when the host saves or makes one during a run.

use super::listing::{self, Found};
use super::redact::redacted;
use crate::policy::cache::Cache;
use crate::policy::git::committed::{is_checked_out, is_committed};
use crate::policy::git::{enclosing_trees, read};
use crate::policy::names::{NAMES, is_packaged, name_of};
use crate::policy::paths::{Node, Recorder};
use crate::policy::{Access, Files, Policy, Rule};
use crate::profile::Origin;
use crate::text::quoted;
use crate::verdict::{Denial, Flag, Operation, Verdict};
use rustix::fs::FileType;
use std::fs::File;
use std::path::{Path, PathBuf};

/// How every stand-in for a secret begins.
pub const STAND_IN: &str = "# stockade hid this file from the sandbox.";
pub const SECRET: &str = "masked, as a file of secrets";
pub const MIXED: &str = "shown without its credentials";
/// A larger file is taken for a secret, and is not read.
pub(super) const MAX_SETTINGS_BYTES: u64 = 16 << 20;

/// What a run is to see at a path in place of the host's own, writable file.
#[derive(Debug, Clone, PartialEq)]
pub enum Cover {
    ReadOnly,
    Closed,
    /// A read-only file with these contents.
    StandIn(Vec<u8>),
    /// The same, with all of the file that is no credential.
    Redacted(Vec<u8>),
}

/// What hides the file at the real path `path`, which was `found` by its own name or by a link's.
/// Contents come with a file that keeps its settings. `read` gives the file's own.
pub(super) fn hiding(
    recorder: &Recorder,
    cache: Cache,
    files: &Files,
    path: &Path,
    found: Found,
    read: &mut dyn FnMut() -> Option<Vec<u8>>,
) -> Option<(&'static str, Option<Vec<u8>>)> {
    let (at, rule) = files.governing(path)?;
    let is_asked_for =
        at == path && !rule.origin.is_built_in() && !rule.origin.is_under("filesystem.protect");
    let in_grant = path.strip_prefix(files.grant_of(path)?).ok()?;
    if is_asked_for || is_packaged(in_grant) || NAMES.mask.is_example(name_of(path)) {
        return None;
    }
    let hiding = match found {
        Found::Secret => (SECRET, None),
        _ => match read() {
            Some(text) => (MIXED, Some(redacted(&text)?)),
            // A run could open it up again.
            None => (SECRET, None),
        },
    };
    (!is_committed(recorder, cache, path, read)).then_some(hiding)
}

fn is_default(rule: &Rule) -> bool {
    rule.origin.is_implied_by(SECRET) || rule.origin.is_implied_by(MIXED)
}

impl Policy {
    /// What the run sees in the masked file at `path`.
    pub fn stand_in(&self, path: &Path) -> Vec<u8> {
        self.files.redacted.get(path).cloned().unwrap_or_else(|| self.mask_comment(path))
    }

    /// The file of settings at `path` as it is now, without its credentials.
    pub fn settings_now(&self, path: &Path) -> Vec<u8> {
        match read::open_real(path).and_then(|file| read::contents(&file, MAX_SETTINGS_BYTES)) {
            Ok(text) => redacted(&text).unwrap_or(text),
            Err(_) => self.mask_comment(path),
        }
    }

    fn mask_comment(&self, path: &Path) -> Vec<u8> {
        format!("{STAND_IN} To show it: {}\n", self.unmask_flag(path)).into()
    }

    pub(crate) fn unmask_flag(&self, path: &Path) -> String {
        let short = path
            .strip_prefix(&self.cwd)
            .ok()
            .filter(|it| !quoted(it).starts_with(['-', '~', '\'']));
        Flag::Read.with(short.unwrap_or(path)).to_string()
    }

    /// The record of the run having opened the stand-in at `path`.
    pub fn mask_denial(&self, path: &Path) -> Denial {
        let rule =
            self.restriction_on(path).map_or(Origin::implied(SECRET), |it| it.origin.clone());
        let verdict = Verdict::denied(path.to_string_lossy().into_owned(), rule, None);
        let verdict = Verdict { hint: Some(self.unmask_flag(path)), ..verdict };
        Denial { is_mask: true, ..Denial::new(Operation::Read, verdict) }
    }

    /// The rule that restricts just this path, whether or not a file was there at the launch.
    fn restriction_on(&self, path: &Path) -> Option<&Rule> {
        let files = &self.files;
        if let Some(rule) = files.rules.get(path) {
            return Some(rule).filter(|it| it.access > Access::Socket);
        }
        let named = files.absent.iter().filter(|(it, _)| it == path).map(|(_, rule)| rule);
        let options =
            glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let matched = files.patterns.iter().filter(|(it, _)| it.matches_path_with(path, options));
        named.chain(matched.map(|(_, rule)| rule)).max_by_key(|rule| rule.access)
    }

    fn found_by_name(&self, path: &Path) -> Option<Found> {
        let parent = path.parent().map_or(&[][..], name_of);
        let found =
            listing::by_name(parent, name_of(path), FileType::RegularFile, parent == b".git");
        let by_link = || self.project.linked.iter().find(|(it, _)| it == path).map(|it| it.1);
        found.filter(|it| matches!(it, Found::Secret | Found::Mixed)).or_else(by_link)
    }

    /// Whether [`Self::cover_for`] could give anything for `path`. It does not look at the host.
    pub fn may_need_cover(&self, path: &Path) -> bool {
        self.found_by_name(path).is_some() || self.restriction_on(path).is_some()
    }

    /// Whether the host's git has written the file at the real path `path` from an index that the
    /// run cannot have chosen. Absent if that cannot be told yet.
    pub fn is_checked_out(&self, path: &Path) -> Option<bool> {
        let top =
            enclosing_trees(&Recorder::default(), path.parent()?).next().map(|it| it.join(".git"));
        let is_guarded = !self.commits() || !self.files.is_writable(path);
        if is_guarded && top.is_some_and(|it| !self.files.is_writable(&it)) {
            is_checked_out(self.caller.cache, path)
        } else {
            Some(false)
        }
    }

    pub fn may_need_hiding(&self, path: &Path) -> bool {
        self.found_by_name(path).is_some() || self.hides_by_rule(path)
    }

    /// Whether a rule hides `path`, and not only its name.
    pub fn hides_by_rule(&self, path: &Path) -> bool {
        self.restriction_on(path)
            .is_some_and(|rule| !rule.access.is_readable() && !is_default(rule))
    }

    /// The masked files that the run should be told of opening.
    pub fn stand_ins(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.with(Access::Mask).filter(|path| !self.files.redacted.contains_key(*path))
    }

    /// The restricted paths that did not exist, where the run would see them.
    pub fn absent_in_sight(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.absent.iter().map(|(path, _)| path).filter(|path| self.files.is_readable(path))
    }

    /// The covers that a sandbox starts with, each with the file that it is over.
    pub fn covers(&self) -> impl Iterator<Item = (&PathBuf, Node, Cover)> {
        self.files.covered().filter_map(|(path, rule)| {
            let cover = match (rule.access, self.files.redacted.get(path)) {
                (Access::Mask, Some(settings)) => Cover::Redacted(settings.clone()),
                (Access::Mask, None) => Cover::StandIn(self.mask_comment(path)),
                (Access::Deny, _) => Cover::Closed,
                _ => Cover::ReadOnly,
            };
            Some((path, rule.node?, cover))
        })
    }

    /// What a launch would put over the file that is now at the real path `path`. If that has to
    /// be read, it is opened once, and is left in `opened`.
    pub fn cover_for(
        &self,
        path: &Path,
        is_directory: bool,
        opened: &mut Option<File>,
    ) -> Option<Cover> {
        let files = &self.files;
        let around = files.access(path.parent()?).filter(|it| it.is_readable())?;
        let restriction = self.restriction_on(path);
        match restriction.filter(|rule| !is_default(rule)).map(|rule| rule.access) {
            Some(Access::Mask) if !is_directory => {
                return Some(Cover::StandIn(self.mask_comment(path)));
            }
            Some(Access::Deny | Access::Scratch) => return Some(Cover::Closed),
            _ => {}
        }
        let found = self.found_by_name(path).filter(|_| !is_directory);
        let recorder = Recorder::default();
        let mut text = None;
        let mut read = || {
            if opened.is_none() {
                *opened = read::open_real(path).ok();
                text = read::contents(opened.as_ref()?, MAX_SETTINGS_BYTES).ok();
            }
            text.clone()
        };
        match found.and_then(|it| hiding(&recorder, self.caller.cache, files, path, it, &mut read))
        {
            Some((_, Some(settings))) => Some(Cover::Redacted(settings)),
            Some(_) => Some(Cover::StandIn(self.mask_comment(path))),
            None => restriction.filter(|_| around == Access::Write).map(|_| Cover::ReadOnly),
        }
    }
}
