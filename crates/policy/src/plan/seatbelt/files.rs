//! The rules that go by path, as calls of the functions in `base.sb`.

use super::Surroundings;
use super::text::{Profile, spellings};
use crate::error::Result;
use crate::policy::{Access, Policy};
use crate::profile::Guarantee;
use std::path::Path;

pub(crate) fn add(
    profile: &mut Profile,
    policy: &Policy,
    surroundings: &Surroundings,
) -> Result<()> {
    let files = &policy.files;
    profile.heading("The policy's paths, the most specific last.");
    let mut rules = Vec::from_iter(files.rules.iter().map(|(path, rule)| (path, rule.access)));
    // By depth, not by prefix: most volumes ignore case, so two spellings can be one directory.
    rules.sort_by_cached_key(|&(path, access)| (spellings(path)[0].iter().count(), access));
    for (path, access) in rules {
        add_rule(profile, policy, path, access)?;
    }
    profile.heading("Links that lead to them.");
    for link in files.links.keys() {
        profile.apply("can-look-up", link)?;
    }
    for link in files.fixed_links.iter().filter(|link| is_movable(policy, link)) {
        profile.apply("stays-in-place", link)?;
    }
    add_own_files(profile, policy, surroundings)?;
    if let Some(allowed) = policy.exec.allow.as_ref().filter(|_| !policy.waives(Guarantee::Files)) {
        profile.heading("Only these programs run.");
        profile.line(r#"(deny process-exec (subpath "/"))"#);
        for (path, _) in allowed.iter().filter(|(at, it)| !it.is_loader && files.is_readable(at)) {
            profile.apply("can-execute", path)?;
        }
    }
    Ok(())
}

fn add_rule(profile: &mut Profile, policy: &Policy, path: &Path, access: Access) -> Result<()> {
    let tree = match access {
        Access::Write => "tree-write",
        Access::Read | Access::Protect => "tree-read",
        Access::Device => "tree-device",
        // Nothing can be mounted, so what the host has at a scratch or masked path is denied instead.
        Access::Socket | Access::Scratch | Access::Empty | Access::Mask | Access::Deny => {
            "tree-deny"
        }
    };
    let has_any_socket = policy.waives(Guarantee::Sockets);
    let connects = access == Access::Socket || has_any_socket && access.is_readable();
    // A rule covers its own path, so a writable grant could be replaced by a link to elsewhere.
    let stays = match access {
        Access::Write => path.parent().is_some_and(|dir| !policy.files.is_writable(dir)),
        _ => is_movable(policy, path),
    };
    let functions = [
        (tree, true),
        ("can-look-up", access != Access::Deny && path.parent().is_some()),
        ("stays-in-place", stays),
        ("can-listen", access == Access::Write),
        ("can-connect", connects),
        ("cannot-connect", has_any_socket && !connects),
    ];
    for (function, applies) in functions {
        if applies {
            profile.apply(function, path)?;
        }
    }
    Ok(())
}

/// Whether a writable grant is above `path`, in any case of letters.
fn is_movable(policy: &Policy, path: &Path) -> bool {
    let folded = |path: &Path| path.to_string_lossy().to_lowercase();
    let path = folded(path);
    policy.files.with(Access::Write).any(|grant| Path::new(&path).starts_with(folded(grant)))
}

fn add_own_files(
    profile: &mut Profile,
    policy: &Policy,
    surroundings: &Surroundings,
) -> Result<()> {
    profile.heading("The sandbox's own files.");
    profile.line(include_str!("own_files.sb").trim_end());
    if let Some(kept) = policy.borrowed_home() {
        profile.apply("tree-read", &kept.files())?;
        profile.apply("can-look-up", &kept.files())?;
    }
    let kept = policy.written_home().map(|kept| kept.files());
    for scratch in surroundings.scratch.iter().chain(&kept) {
        for function in ["tree-write", "can-look-up", "stays-in-place", "can-listen", "can-connect"]
        {
            profile.apply(function, scratch)?;
        }
    }
    if let Some(terminal) = &surroundings.terminal {
        profile.apply("tree-device", terminal)?;
    }
    // Even fstat goes by path.
    for stream in &surroundings.streams {
        profile.apply("can-look-up", stream)?;
    }
    Ok(())
}
