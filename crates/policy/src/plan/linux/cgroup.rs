//! Finding a place for a sandbox's cgroup, where cgroup v2 has been delegated to the caller.

use std::fs::read_to_string;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MOUNT: &str = "/sys/fs/cgroup";
/// Not `pids.max`, which systemd sets on every scope, and which `limits.processes` stands in for.
const LIMITS: [&str; 4] = ["memory.max", "memory.high", "cpu.max", "io.max"];

pub(crate) fn delegated_parent() -> Option<PathBuf> {
    let own = read_to_string("/proc/self/cgroup").ok()?;
    let own = Path::new(MOUNT).join(own.lines().find_map(|line| line.strip_prefix("0::/"))?);
    if can_hold_limits(&own) {
        return Some(own);
    }
    // A cgroup with processes in it cannot have limited children, so the sandbox's is usually a
    // sibling. That must not be a way out from under a limit on the caller.
    let is_set = |file: &&str| {
        let value = read_to_string(own.join(file)).unwrap_or_default();
        !value.is_empty() && !value.starts_with("max")
    };
    let has_no_limits = own.join("memory.max").exists() && !LIMITS.iter().any(is_set);
    let parent = own.parent()?;
    (has_no_limits && is_delegated(parent) && can_hold_limits(parent)).then(|| parent.into())
}

/// Root can write anywhere, so for root it takes the mark that systemd leaves.
fn is_delegated(dir: &Path) -> bool {
    let is_marked = |name| rustix::fs::getxattr(dir, name, &mut [0; 8]).is_ok();
    dir.metadata().is_ok_and(|meta| meta.uid() != 0)
        || is_marked("user.delegate")
        || is_marked("trusted.delegate")
}

fn can_hold_limits(dir: &Path) -> bool {
    let controllers = read_to_string(dir.join("cgroup.subtree_control")).unwrap_or_default();
    let is_writable = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    ["memory", "pids"].iter().all(|wanted| controllers.split_whitespace().any(|it| it == *wanted))
        && is_writable(dir)
        && is_writable(&dir.join("cgroup.procs"))
}
