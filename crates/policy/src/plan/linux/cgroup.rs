//! Finding a place for a sandbox's cgroup, where cgroup v2 has been delegated to the caller.

use std::fs::read_to_string;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOUNT: &str = "/sys/fs/cgroup";
/// Not `pids.max`, which systemd sets on every scope. A sibling is given what is left of that.
const LIMITS: [&str; 6] =
    ["memory.max", "memory.high", "memory.swap.max", "cpu.max", "io.max", "cpuset.cpus"];

/// The calling process's cgroup.
pub fn own() -> Option<PathBuf> {
    let own = read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(MOUNT).join(own.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// Whether `dir` is the top of what has been delegated to the caller, with no controller turned on yet.
pub fn awaits_controllers(dir: &Path) -> bool {
    let is_top = is_marked(dir) || is_users(dir) && !dir.parent().is_some_and(is_users);
    is_top
        && lists_controllers(dir, "cgroup.controllers")
        && !lists_controllers(dir, "cgroup.subtree_control")
}

/// How many more tasks the caller's own cgroup may have.
fn tasks_left(own: &Path) -> Option<u64> {
    let number = |file| read_to_string(own.join(file)).ok()?.trim().parse::<u64>().ok();
    Some(number("pids.max")?.saturating_sub(number("pids.current")?))
}

/// Where a sandbox's cgroup can be made, and the most tasks that it may be given there.
pub(crate) fn delegated_parent() -> Option<(PathBuf, Option<u64>)> {
    let own = own()?;
    if can_hold_limits(&own) {
        return Some((own, None));
    }
    // A cgroup with processes in it cannot have limited children, so the sandbox's is usually a
    // sibling. That must not be a way out from under a limit on the caller.
    let is_set = |file: &&str| {
        let value = read_to_string(own.join(file)).unwrap_or_default();
        !value.is_empty() && !value.starts_with("max")
    };
    let has_no_limits = own.join("memory.max").exists() && !LIMITS.iter().any(is_set);
    let parent = own.parent()?;
    (has_no_limits && is_delegated(parent) && can_hold_limits(parent))
        .then(|| (parent.into(), tasks_left(&own)))
}

/// Root can write anywhere, so for root it takes the mark that systemd leaves.
fn is_delegated(dir: &Path) -> bool {
    is_users(dir) || is_marked(dir)
}

fn is_users(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|meta| meta.uid() != 0)
}

fn is_marked(dir: &Path) -> bool {
    let has = |name| rustix::fs::getxattr(dir, name, &mut [0; 8]).is_ok();
    has("user.delegate") || has("trusted.delegate")
}

fn lists_controllers(dir: &Path, file: &str) -> bool {
    let controllers = read_to_string(dir.join(file)).unwrap_or_default();
    ["memory", "pids"].iter().all(|wanted| controllers.split_whitespace().any(|it| it == *wanted))
}

fn can_hold_limits(dir: &Path) -> bool {
    let is_writable = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    lists_controllers(dir, "cgroup.subtree_control")
        && is_writable(dir)
        && is_writable(&dir.join("cgroup.procs"))
}
