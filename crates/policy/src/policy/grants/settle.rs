//! Deciding which rules stand, of all that were asked for.

use super::{Grants, Wanted};
use crate::error::{Context, ErrorKind, Result};
use crate::policy::links::{self, Suspicion};
use crate::policy::paths::{Kind, Node, Recorder, is_within};
use crate::policy::{Access, Files, Rule};
use crate::profile::Origin;
use std::path::{Path, PathBuf};

const WHOLE: &str = "the grant of /";

impl Grants<'_> {
    pub(crate) fn settle(&mut self) -> Result<Files> {
        let mut files =
            Files { unmatched: std::mem::take(&mut self.unmatched), ..Files::default() };
        let mut protected = Vec::new();
        let mut diverted = Vec::new();
        let mut scratch = Vec::new();
        // The root comes last, so that a rule for a directory at the top is the more specific.
        self.wanted.sort_by_key(|wanted| wanted.at.path.as_os_str() == "/");
        for wanted in std::mem::take(&mut self.wanted) {
            match wanted.access {
                Access::Protect | Access::Mask => protected.push(wanted),
                Access::Deny => restrict(&mut files, wanted),
                _ if self.planted_link(&wanted).is_some() => diverted.push(wanted),
                Access::Scratch => scratch.push(wanted),
                _ => grant(&mut files, wanted, self.recorder)?,
            }
        }
        for wanted in scratch {
            let on_host = files.access(&wanted.at.path).is_some_and(Access::shows_host);
            if wanted.optional && on_host && self.holds_only_own_files(&wanted.at.path) {
                continue;
            }
            if wanted.at.node.is_some() || !on_host {
                grant(&mut files, wanted, self.recorder)?;
            } else if !wanted.optional {
                return Err(wanted.refusal("is inside a grant, so it must exist; create it"));
            }
        }
        self.add_public(&mut files);
        files.links.extend(self.links.drain(..));
        // A link that a run could have made leads only to what is granted anyway.
        for mut wanted in diverted {
            let standing = files.access(&wanted.at.path);
            if wanted.access == Access::Scratch
                || !standing.is_some_and(|it| it.includes(wanted.access))
            {
                if let Some(link) = self.planted_link(&wanted).filter(|_| !wanted.optional) {
                    let cause = links::explain(link, &wanted.at);
                    return Err(ErrorKind::Policy.because(format!("{}: it {cause}", wanted.origin)));
                }
                continue;
            }
            files.links.extend(wanted.at.links.iter().cloned());
            if wanted.access == Access::Read && !wanted.origin.is_built_in() {
                wanted.access = Access::Protect;
                protected.push(wanted);
            }
        }
        for wanted in protected {
            restrict(&mut files, wanted);
        }
        for wanted in self.reserved.drain(..) {
            reserve(&mut files, wanted, self.recorder);
        }
        self.add_empty_directories(&mut files);
        files.patterns.append(&mut self.patterns);
        Ok(files)
    }

    fn add_public(&self, files: &mut Files) {
        let Some(public) = &self.public else { return };
        let origin = Origin::public();
        for (path, is_directory) in &public.shown {
            if files.governing(path.as_ref()).is_none() {
                let kind = if *is_directory { Kind::Directory } else { Kind::File };
                // Its identity is never asked for, and looking it up would slow every launch.
                let node = Some(Node { kind, device: 0, inode: 0, birth: 0, stamp: 0 });
                files.rules.insert(
                    path.into(),
                    Rule { access: Access::Read, origin: origin.clone(), node },
                );
            }
        }
        for (link, text) in &public.links {
            if files.governing(link.as_ref()).is_none() {
                files.links.insert(link.into(), text.into());
            }
        }
    }

    /// Adds to `files` the restrictions that have been asked for since it was settled.
    pub(crate) fn settle_restrictions(&mut self, files: &mut Files) {
        for wanted in self.wanted.drain(..) {
            restrict(files, wanted);
        }
        files.patterns.append(&mut self.patterns);
    }

    /// Whether `rule` is for a directory at the top, and comes of a grant of `/`.
    pub(crate) fn is_part_of_root(rule: &Rule) -> bool {
        rule.origin.is_implied_by(WHOLE)
    }

    /// Whether `dir` is there only because stockade made its own directory in it.
    fn holds_only_own_files(&self, dir: &Path) -> bool {
        let is_own = |path: PathBuf| self.reserved.iter().any(|own| own.at.path == path);
        self.reserved.iter().any(|own| own.at.path.parent() == Some(dir))
            && self
                .recorder
                .reading(dir)
                .read_dir()
                .is_ok_and(|mut entries| entries.all(|it| it.is_ok_and(|it| is_own(it.path()))))
    }

    fn planted_link<'b>(&self, wanted: &'b Wanted) -> Option<&'b Path> {
        let is_default = wanted.origin.is_built_in();
        let suspicion = if is_default { Suspicion::ThisRun } else { Suspicion::Checkouts };
        self.untrusted.planted_link(&wanted.at, suspicion)
    }

    fn add_empty_directories(&self, files: &mut Files) {
        let empty =
            |reason| Rule { access: Access::Empty, origin: Origin::implied(reason), node: None };
        files.rules.insert("/dev".into(), empty("default"));
        for dir in [&self.caller.home, self.cwd] {
            let replaceable = match files.governing(dir) {
                Some((at, rule)) => {
                    matches!(rule.access, Access::Scratch | Access::Empty) && at != dir
                }
                None => dir.parent().is_some(),
            };
            if replaceable {
                files.rules.insert(dir.to_owned(), empty("default"));
            }
        }
        files.links.extend(self.caller.home_links.iter().cloned());
    }
}

fn grant(files: &mut Files, wanted: Wanted, recorder: &Recorder) -> Result<()> {
    // The root is always the sandbox's own, so a grant of it is a grant of what it holds.
    if wanted.at.path.parent().is_none() {
        let entries = recorder.reading("/".as_ref()).read_dir();
        for entry in entries.or_refuse(ErrorKind::Policy, &wanted.origin)?.flatten() {
            let Ok(meta) = entry.metadata() else { continue };
            let path = entry.path();
            if let Ok(target) = path.read_link() {
                files.links.insert(path, target);
            } else if entry.file_name() != "proc"
                && files.rules.get(&path).is_none_or(|it| it.origin.is_implied_by(WHOLE))
            {
                let origin = Origin::implied(WHOLE);
                files.add(path, Rule { access: wanted.access, origin, node: Some((&meta).into()) });
            }
        }
    }
    files.add(wanted.at.path.clone(), wanted.rule());
    files.links.extend(wanted.at.links);
    Ok(())
}

fn restrict(files: &mut Files, wanted: Wanted) {
    let rule = wanted.rule();
    let path = wanted.at.path;
    // What is protected must not be made later by turning a link aside.
    if rule.node.is_some()
        || rule.access == Access::Protect && !rule.origin.is_under("filesystem.protect")
    {
        files.fixed_links.extend(wanted.at.links.into_iter().map(|(link, _)| link));
    }
    if rule.node.is_none() {
        return files.absent.push((path, rule));
    }
    let standing = files.rules.get(&path);
    let is_asked_for = standing.is_some_and(|it| !it.origin.is_built_in());
    let is_only_protected = standing.is_some_and(|it| it.origin.is_under("filesystem.protect"));
    // Restricting a path does not grant it.
    match rule.access {
        Access::Protect if !files.is_writable(&path) => {}
        Access::Protect if is_asked_for && rule.origin.is_built_in() => files.overridden.push(path),
        Access::Mask if !files.is_readable(&path) => {}
        Access::Mask if is_only_protected => files.rules.insert(path, rule),
        _ => files.add(path, rule),
    }
}

fn reserve(files: &mut Files, wanted: Wanted, recorder: &Recorder) {
    let path = wanted.at.path.clone();
    let open = |access: Access| access.shows_host() && access < wanted.access;
    let is_open =
        |access| open(access) && (wanted.access == Access::Deny || access == Access::Write);
    for (_, rule) in files.rules.iter_mut().filter(|(at, _)| is_within(at, &path)) {
        if is_open(rule.access) {
            rule.access = wanted.access;
            rule.origin = wanted.origin.clone();
        }
    }
    let is_exposed = files.access(&path).is_some_and(is_open);
    if is_exposed && wanted.at.node.is_none() && could_be_made(&path) {
        recorder.give_up();
        files.add(path.clone(), wanted.rule());
        files.unmade.push(path);
    } else if is_exposed {
        restrict(files, wanted);
    } else {
        files.fixed_links.extend(wanted.at.links.into_iter().map(|(link, _)| link));
    }
}

fn could_be_made(path: &Path) -> bool {
    let nearest = path.ancestors().find(|dir| dir.exists());
    nearest.is_some_and(|dir| {
        dir.is_dir() && rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
    })
}
