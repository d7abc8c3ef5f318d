//! A policy, moved to a throw-away world: what it says of the real home and working directory, it
//! then says of the decoys.

use super::World;
use crate::error::Result;
use crate::policy::{Access, Policy};
use crate::profile::Profile;
use std::path::{Path, PathBuf};

pub fn mirror(policy: &Policy, world: &World) -> Result<Profile> {
    let places = [(&*policy.cwd, &world.workspace), (&policy.caller.home, &world.home)];
    let moved = |path: &Path| {
        places.iter().find_map(|(real, decoy)| Some(decoy.join(path.strip_prefix(real).ok()?)))
    };
    let mut rules: Vec<(PathBuf, Access)> = Vec::new();
    let absent = policy.files.absent.iter().map(|(path, rule)| (path, rule));
    for (path, rule) in
        policy.files.rules.iter().chain(absent).filter(|it| !it.1.origin.is_from("credentials"))
    {
        let Some(decoy) =
            moved(path).filter(|_| !matches!(rule.access, Access::Device | Access::Socket))
        else {
            rules.push((path.clone(), rule.access));
            continue;
        };
        if rule.node.is_some() && !decoy.exists() && rule.access != Access::Deny {
            world.add(
                &format!("{}{}", decoy.display(), if rule.is_directory() { "/" } else { "" }),
                "",
            )?;
        }
        rules.push((decoy, rule.access));
    }
    // A grant above the home directory does not reach the temporary one.
    for (real, decoy) in places.into_iter().chain([(Path::new("/"), &world.root)]) {
        rules.extend(
            policy
                .files
                .access(real)
                .filter(|access| access.is_readable())
                .map(|access| (decoy.clone(), access)),
        );
    }
    rules.extend(policy.files.links.keys().filter(|link| moved(link).is_none()).filter_map(
        |link| {
            let access =
                policy.files.access(&link.canonicalize().ok()?).filter(|it| *it == Access::Read)?;
            Some((link.clone(), access))
        },
    ));

    let mut profile = Profile { extends: Some(Vec::new()), ..Profile::default() };
    let lists = &mut profile.filesystem;
    for (path, access) in rules {
        // These lists take globs, and the paths are not.
        let literal = || PathBuf::from(glob::Pattern::escape(&path.to_string_lossy()));
        match access {
            Access::Read => lists.read.push(path),
            Access::Write => lists.write.push(path),
            Access::Device => lists.devices.push(path),
            Access::Socket => lists.sockets.push(path),
            Access::Scratch => lists.optional.scratch.push(literal()),
            Access::Protect => lists.protect.push(literal()),
            Access::Deny => lists.deny.push(literal()),
            Access::Empty => {}
        }
    }
    fn entries<T: Clone, O>(listed: &[(T, O)]) -> Vec<T> {
        listed.iter().map(|(entry, _)| entry.clone()).collect()
    }
    profile.without = policy.waived.keys().copied().collect();
    profile.git.access = Some(policy.git.access);
    profile.env.pass = entries(&policy.env.patterns).iter().map(ToString::to_string).collect();
    profile.env.scratch = policy.env.scratch.clone();
    (profile.network.allow, profile.network.private) =
        (entries(&policy.network.allow), entries(&policy.network.private));
    profile.network.host_ports = entries(&policy.network.host_ports);
    (profile.syscalls.allow, profile.syscalls.deny) =
        (entries(&policy.syscalls.allow), entries(&policy.syscalls.deny));
    Ok(profile)
}
