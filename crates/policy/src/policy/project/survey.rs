//! Searching the grants at a launch, and making rules for what is found.

use super::covers::{MAX_SETTINGS_BYTES, SECRET, hiding};
use super::hazards::{Baseline, autorun_paths};
use super::listing::{self, Found};
use super::tree::{Finding, Scope};
use super::{Project, hard_links, used_profiles};
use crate::error::{Context, ErrorKind, Result};
use crate::policy::git::user_config::CONFIG;
use crate::policy::git::{Git, enclosing_trees, protect::Protector, read};
use crate::policy::grants::Grants;
use crate::policy::installed::search_path::ON_PATH;
use crate::policy::names::{NAMES, is_packaged, name_of};
use crate::policy::paths::{Kind, Node, is_within};
use crate::policy::{Access, Files, Rule};
use crate::profile::{GitAccess, Origin};
use crate::text::quoted;
use rustix::fs::FileType;
use std::path::{Path, PathBuf};

/// Each costs a mount.
const MAX_RULES: usize = 8192;
/// The kernel's own trees, and the system's.
const UNSEARCHED: [&str; 4] = ["/sys", "/dev", "/proc", "/usr"];

/// Searches what `files` grants, and adds rules to it. `profiles` are the files that are in use.
/// If `everything_is_writable`, by a waiver, the rest of the host is not searched.
pub(crate) fn survey(
    grants: &mut Grants,
    files: &mut Files,
    git: &mut Git,
    profiles: &[PathBuf],
    everything_is_writable: bool,
) -> Result<Project> {
    let scopes = scopes(files, everything_is_writable);
    let mut findings = Vec::new();
    for scope in &scopes {
        let found = scope.survey(grants.caller.cache);
        let doing = format_args!("cannot search {} for secrets", quoted(&scope.root));
        let found = found.or_refuse(ErrorKind::Policy, doing)?;
        grants.recorder.surveyed(scope, &found);
        findings.extend(found);
    }
    let writable = Vec::from_iter(scopes.iter().filter(|it| it.is_writable).cloned());
    let mut project = Project {
        baseline: Baseline { scopes: writable, readable: scopes.clone(), ..Baseline::default() },
        scopes,
        ..Project::default()
    };
    project.protect_repositories(grants, files, git, &findings)?;
    project.protect_autorun(grants, files, &findings, profiles)?;
    grants.settle_restrictions(files);
    project.hide_secrets(grants, files, &findings)?;
    hard_links::hide_other_names(grants, files, &project.scopes)?;
    close_unknowns(grants, files, &findings)?;
    let shared = hard_links::find(&findings, &project.scopes, files, grants.caller.cache);
    for path in &shared.to_protect {
        grants.add(
            path,
            Access::Protect,
            Origin::implied("hard-linked to files outside the grant"),
            false,
        )?;
    }
    grants.settle_restrictions(files);
    project.shared_files = shared.to_copy;
    project.shared_paths = Vec::from_iter(shared.to_protect);
    project.baseline.add_rules(files);
    if files.rules.iter().count() > MAX_RULES {
        return Err(ErrorKind::Policy.because(format!(
            "the grants hold more than {MAX_RULES} secrets and repositories; grant less, or deny the directories that hold them"
        )));
    }
    Ok(project)
}

fn scopes(files: &Files, everything_is_writable: bool) -> Vec<Scope> {
    let is_unsearched = |path: &Path, rule: &Rule| {
        rule.origin.is_from("system") && rule.access != Access::Write
            || !rule.access.is_readable()
            || rule.origin.is_built_in() && UNSEARCHED.iter().any(|it| path == Path::new(it))
    };
    let mut scopes: Vec<Scope> = Vec::new();
    for (path, rule) in
        files.rules.iter().filter(|(path, rule)| path.parent().is_some() && rule.node.is_some())
    {
        if !rule.is_directory() || everything_is_writable && Grants::is_part_of_root(rule) {
            continue;
        }
        let outer = scopes.iter_mut().rfind(|scope| scope.contains(path));
        let is_writable = rule.access == Access::Write;
        let is_own_scope = !is_unsearched(path, rule)
            && outer.as_ref().is_none_or(|_| {
                is_writable && !path.parent().is_some_and(|dir| files.is_writable(dir))
            });
        if let Some(outer) = outer.filter(|_| is_own_scope || is_unsearched(path, rule)) {
            outer.skipped.push(path.clone());
        }
        if is_own_scope {
            scopes.push(Scope { root: path.clone(), is_writable, ..Scope::default() });
        }
    }
    scopes
}

/// Covers what cannot be searched, and the FIFOs that a read-only mount would leave open to writers.
fn close_unknowns(grants: &mut Grants, files: &Files, findings: &[Finding]) -> Result<()> {
    // A build directory has thousands of hard links.
    let others = findings.iter().filter(|(_, found)| !matches!(found, Found::HardLink { .. }));
    for (path, found) in others.filter(|(path, _)| files.is_readable(path)) {
        // Landlock lets all that is mounted below these be written.
        let is_in_writable = || {
            files
                .writable_roots()
                .chain(files.with(Access::Scratch))
                .any(|root| is_within(path, root))
        };
        let can_be_entered = || rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
        let (access, reason) = match found {
            Found::Closed if files.rules.get(path).is_some() => continue,
            Found::Closed if can_be_entered() => {
                (Access::Deny, "it cannot be searched for secrets")
            }
            // The run must not open it up.
            Found::Closed if crate::policy::globs::could_be_opened_up(path) => {
                (Access::Protect, "it cannot be searched for secrets")
            }
            Found::TooDeep => (Access::Deny, "its path is too long to be searched for secrets"),
            Found::Fifo if !files.is_writable(path) && is_in_writable() => {
                (Access::Deny, crate::policy::READ_ONLY_FIFO)
            }
            _ => continue,
        };
        grants.add(path, access, Origin::implied(reason), false)?;
    }
    Ok(())
}

impl Project {
    fn protect_repositories(
        &mut self,
        grants: &mut Grants,
        files: &Files,
        git: &mut Git,
        findings: &[Finding],
    ) -> Result<()> {
        let baseline = &mut self.baseline;
        let (recorder, cwd) = (grants.recorder, grants.cwd);
        let own_tree = git.top.clone();
        let takes_commits = git.access == GitAccess::Commit;
        baseline.roots.extend(baseline.scopes.iter().map(|it| it.root.clone()));
        baseline.roots.extend(Some(cwd.to_owned()).filter(|it| files.is_writable(it)));
        let granted = Vec::from_iter(files.writable_roots().filter(|root| root.parent().is_some()));
        if granted.is_empty() && !takes_commits {
            return Ok(());
        }
        let mut protector = Protector::new(git, grants)?;
        if let Some(top) = &own_tree {
            protector.add_working_tree(top, false)?;
        }
        for top in granted
            .iter()
            .filter_map(|root| root.parent())
            .flat_map(|dir| enclosing_trees(recorder, dir))
        {
            // One that git cannot read either is no reason to refuse a run below it.
            let _ = protector.add_working_tree(top, false);
        }
        let mut dirs: Vec<&Path> = Vec::new();
        for (path, found) in
            findings.iter().filter(|(_, it)| matches!(it, Found::DotGit | Found::GitDirectory))
        {
            let is_inner = dirs.iter().any(|outer| is_within(path, outer));
            if is_inner || !baseline.scopes.iter().any(|scope| scope.contains(path)) {
                continue;
            }
            dirs.push(path);
            baseline
                .repositories
                .extend(path.symlink_metadata().map(|it| Node::from(&it).identity()));
            let top = path.parent().filter(|_| name_of(path).eq_ignore_ascii_case(b".git"));
            let added = match top {
                Some(top) => {
                    protector.add_working_tree(top, takes_commits && files.is_writable(path))
                }
                None if *found == Found::GitDirectory => protector.add_git_directory(path),
                None => Ok(()),
            };
            match (added, top.unwrap_or(path)) {
                (Err(error), whole) if files.rules.get(whole).is_some() => return Err(error),
                (Err(_), whole) => protector.add_whole(whole)?,
                (Ok(()), _) => {}
            }
        }
        baseline
            .roots
            .extend(protector.trees.iter().filter(|tree| files.is_writable(tree)).cloned());
        baseline.roots.sort();
        baseline.roots.dedup();
        let global = protector.global.paths.iter().chain(&protector.global.hook_directories);
        baseline.obeyed_anywhere = global.filter(|path| path.is_relative()).cloned().collect();
        Ok(())
    }

    fn protect_autorun(
        &mut self,
        grants: &mut Grants,
        files: &Files,
        findings: &[Finding],
        profiles: &[PathBuf],
    ) -> Result<()> {
        let is_at_root =
            |path: &Path| self.baseline.roots.iter().any(|it| path.parent() == Some(it));
        let autorun =
            findings.iter().filter(|(path, found)| *found == Found::Autorun && is_at_root(path));
        for path in autorun.flat_map(|(path, _)| autorun_paths(path)) {
            grants.add(
                &path,
                Access::Protect,
                Origin::implied("tools act on it unasked"),
                false,
            )?;
        }
        let used = used_profiles::read(grants.recorder);
        for path in used.iter().filter(|path| files.is_writable(path)) {
            grants.add(
                path,
                Access::Protect,
                Origin::implied("a profile that has been used"),
                false,
            )?;
        }
        // A run is kept from the file by its real path, and from a link on the way by the given one.
        for given in profiles.iter().filter(|it| it.is_file() && grants.caller.real_home.is_none())
        {
            let names = [given.canonicalize().ok(), std::path::absolute(given).ok()];
            for name in names.into_iter().flatten() {
                let is_listed = used.contains(&name) || self.new_profiles.contains(&name);
                if !is_listed
                    && !name.starts_with("/dev")
                    && !name.starts_with(crate::profile::config_dir())
                {
                    self.new_profiles.push(name);
                }
            }
        }
        Ok(())
    }

    fn hide_secrets(
        &mut self,
        grants: &mut Grants,
        files: &mut Files,
        findings: &[Finding],
    ) -> Result<()> {
        let by_name =
            findings.iter().filter(|(_, found)| matches!(found, Found::Secret | Found::Mixed));
        for (path, found) in by_name.cloned().chain(in_unsearched_grants(files, grants)) {
            let Some(at) = grants.look_up(&path).filter(|at| files.is_readable(&at.path)) else {
                continue;
            };
            let Some(node) = at.node else { continue };
            if at.path != path {
                // A link that a run has made must not hide a part of the system.
                if found == Found::Secret && !self.scopes.iter().any(|it| it.contains(&at.path)) {
                    continue;
                }
                self.linked.push((at.path.clone(), found));
            }
            if node.kind == Kind::Directory {
                hide_directory(grants, files, &path)?;
                continue;
            }
            let recorder = grants.recorder;
            let mut read = || {
                read::contents(
                    &read::open_real(recorder.reading(&at.path)).ok()?,
                    MAX_SETTINGS_BYTES,
                )
                .ok()
            };
            if node.kind == Kind::File
                && let Some((reason, settings)) =
                    hiding(recorder, grants.caller.cache, files, &at.path, found, &mut read)
            {
                files.redacted.extend(settings.map(|it| (at.path.clone(), it)));
                grants.add(&path, Access::Mask, Origin::implied(reason), false)?;
            } else if node.kind == Kind::Other && found == Found::Secret {
                // Password managers serve a `.env` through a FIFO.
                grants.add(&path, Access::Mask, Origin::implied(SECRET), false)?;
            }
        }
        grants.settle_restrictions(files);
        Ok(())
    }
}

fn hide_directory(grants: &mut Grants, files: &Files, dir: &Path) -> Result<()> {
    let has = |name: &String| grants.recorder.reading(&dir.join(name)).exists();
    let in_grant =
        files.grant_of(dir).and_then(|grant| dir.strip_prefix(grant).ok()).unwrap_or(dir);
    let is_secret = NAMES.mask.directories.matches(name_of(dir))
        && !is_packaged(in_grant)
        && files.rules.get(dir).is_none_or(|rule| rule.origin.is_under("filesystem.protect"))
        && !NAMES.mask.environments.iter().any(has);
    if !is_secret {
        return Ok(());
    }
    grants.add(dir, Access::Mask, Origin::implied("masked, as a directory of secrets"), false)
}

/// The files of settings among the built-in grants, which are too large to search.
fn in_unsearched_grants(files: &Files, grants: &Grants) -> Vec<Finding> {
    let mut found = Vec::new();
    for (path, rule) in
        files.rules.iter().filter(|it| it.1.access == Access::Read && it.1.origin.is_built_in())
    {
        // By the name in the profile too: it may be a link, or start with a variable.
        let named = rule.origin.entry();
        let is_mixed = |path: &Path| {
            listing::by_name(
                path.parent().map_or(&[][..], name_of),
                name_of(path),
                FileType::RegularFile,
                false,
            ) == Some(Found::Mixed)
        };
        if rule.origin.is_installed() {
            if rule.is_directory() && named == Path::new(ON_PATH) {
                found.extend(
                    listing::shallow(grants.recorder.reading(path))
                        .into_iter()
                        .filter(|it| matches!(it.1, Found::Secret | Found::Mixed)),
                );
                found.push((path.join(".git/config"), Found::Mixed));
            }
        } else if !rule.is_directory()
            && (is_mixed(path)
                || is_mixed(named)
                || rule.origin.is_implied_by(CONFIG)
                || named.ends_with("config.toml"))
        {
            found.push((path.clone(), Found::Mixed));
        } else if rule.origin.is_implied_by(crate::policy::git::GIT_DIRECTORY) {
            found.push((path.join("config"), Found::Mixed));
        } else if rule.is_directory()
            && (is_within(path, &grants.caller.home)
                || !named.starts_with("/")
                || named.starts_with("/opt"))
        {
            found.extend(
                NAMES.redact.in_toolchains.iter().map(|name| (path.join(name), Found::Mixed)),
            );
        }
    }
    found
}

impl Baseline {
    fn add_rules(&mut self, files: &Files) {
        let is_ours = |path: &Path| self.scopes.iter().any(|scope| is_within(path, &scope.root));
        let is_vouched = |path: &Path, rule: &Rule| {
            rule.access != Access::Write
                || !rule.is_directory()
                || files.overridden.iter().any(|it| it == path)
        };
        let vouched =
            files.rules.iter().filter(|(path, rule)| is_ours(path) && is_vouched(path, rule));
        let vouched = Vec::from_iter(vouched.map(|(path, _)| path.clone()));
        let is_held = |rule: &Rule| {
            rule.access == Access::Protect
                && !(rule.origin.is_built_in() && rule.origin.is_under("filesystem.protect"))
        };
        let absent =
            files.absent.iter().filter(|(path, rule)| is_held(rule) && files.is_writable(path));
        self.absent = absent.map(|(path, _)| path.clone()).collect();
        for link in files.fixed_links.iter().filter(|link| is_ours(link)) {
            self.links.extend(link.read_link().into_iter().flat_map(|text| [link.clone(), text]));
        }
        self.vouched = vouched;
    }
}
