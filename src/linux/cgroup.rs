//! Finding a place for a sandbox's cgroup, where cgroup v2 has been delegated to the caller.

use crate::profile::Limit;
use std::ffi::{CStr, CString, OsStr};
use std::fs::read_to_string;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MOUNT: &str = "/sys/fs/cgroup";

#[derive(Debug, PartialEq)]
pub struct Cgroup {
    pub path: CString,
    pub settings: Vec<(&'static CStr, String)>,
}

impl Cgroup {
    /// A cgroup called `name` with these limits, if there is a place for one.
    pub fn plan(name: &str, memory: Option<u64>, tasks: Option<u64>) -> Option<Self> {
        let own = read_to_string("/proc/self/cgroup").ok()?;
        let own = Path::new(MOUNT).join(own.lines().find_map(|line| line.strip_prefix("0::/"))?);
        // A cgroup with processes in it cannot have limited children, so ours is usually a
        // sibling. That must not be a way out from under a limit on the caller.
        let is_unlimited =
            |file| read_to_string(own.join(file)).is_ok_and(|it| it.starts_with("max"));
        let has_no_limits = is_unlimited("memory.max")
            && (is_unlimited("cpu.max") || !own.join("cpu.max").exists());
        let parent = own.parent().filter(|parent| has_no_limits && is_delegated(parent));
        let place = [Some(&*own), parent].into_iter().flatten().find(|dir| can_hold_limits(dir))?;
        let mut settings = Vec::new();
        settings.extend(
            memory
                .into_iter()
                .flat_map(|it| [(c"memory.max", it.to_string()), (c"memory.swap.max", "0".into())]),
        );
        settings.extend(tasks.map(|tasks| (c"pids.max", tasks.to_string())));
        Some(Self {
            path: CString::new(place.join(name).into_os_string().into_vec()).ok()?,
            settings,
        })
    }

    fn read(&self, file: &str) -> String {
        let dir = Path::new(OsStr::from_bytes(self.path.as_bytes()));
        read_to_string(dir.join(file)).unwrap_or_default()
    }

    /// The limit that the kernel has had to enforce, if any.
    pub fn exceeded(&self) -> Option<Limit> {
        let counted = |file: &str, event: &str| {
            self.read(file)
                .lines()
                .any(|line| line.strip_prefix(event).is_some_and(|count| count != "0"))
        };
        (counted("memory.events", "oom_kill ").then_some(Limit::Memory))
            .or_else(|| counted("pids.events", "max ").then_some(Limit::Processes))
    }

    pub fn peak_memory(&self) -> Option<u64> {
        self.read("memory.peak").trim().parse().ok()
    }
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
