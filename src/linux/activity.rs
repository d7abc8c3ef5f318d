//! What a sandbox's processes have done and hold open, and covering a file in it.

use super::SandboxHandle;
use crate::sample::Activity;
use rustix::io::Errno;
use std::fs::Metadata;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;
use stockade_jail::Shown;
use stockade_jail::procfs::{self, InitFiles, Process, Tree};
use stockade_policy::project::Cover;

/// A process that has ended is counted with its parent once that has reaped it.
const TO_BE_REAPED: Duration = Duration::from_micros(200);
const RETRIES: usize = 3;

impl SandboxHandle {
    fn tree(&self) -> Option<Tree> {
        self.jail.init_files.as_ref().map(InitFiles::tree)?.ok()?
    }

    /// The live processes' counters, and whether none was on its way out.
    fn count_live(&self) -> (Activity, bool) {
        let Some(tree) = self.tree().filter(|tree| tree.hidden.is_empty()) else {
            return (Activity::UNKNOWN, true);
        };
        let mut activity = Activity::default();
        let mut is_whole = true;
        for process in &tree.members {
            activity
                .cpu_us
                .push((process.pid, crate::sys::process::cpu_us(process.pid).unwrap_or(0)));
            let table = procfs::read(process.pid, "io").ok().flatten().unwrap_or_default();
            let field = |key| {
                table.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u64>().ok())
            };
            if let Some((disk_bytes, written_bytes)) = field("write_bytes:").zip(field("wchar:")) {
                activity.disk_bytes += disk_bytes;
                activity.written_bytes += written_bytes;
                activity.read_bytes += field("rchar:").unwrap_or(0);
                activity.faults += process.faults + process.reaped_faults;
                continue;
            }
            // Once a process has no memory, the file belongs to root.
            is_whole = false;
            activity.is_unknown |=
                Process::read(process.pid).ok().flatten().is_some_and(|it| it.resident_pages > 0);
        }
        (activity, is_whole)
    }

    /// Absent once the sandbox has ended.
    pub fn activity(&self) -> Option<Activity> {
        let (mut activity, mut is_whole) = self.count_live();
        for _ in 0..RETRIES {
            if !is_whole {
                std::thread::sleep(TO_BE_REAPED);
                (activity, is_whole) = self.count_live();
            }
        }
        // A process that init reaps meanwhile is counted twice this way round, and not missed.
        match self.jail.reaped() {
            Ok(reaped) => activity.add_reaped(&reaped),
            Err(Errno::PIPE | Errno::CONNRESET) => return None,
            Err(_) => activity.is_unknown = true,
        }
        Some(activity)
    }

    /// True too if that cannot be told.
    pub fn has_processes(&self) -> bool {
        let children = self.jail.init_files.as_ref().map(|it| procfs::read_afresh(&it.children));
        !matches!(children, Some(Ok(list)) if list.is_empty())
    }

    /// Whether a process has this file open, or if `to_write`, open for writing.
    pub fn has_open(&self, file: &Metadata, to_write: bool) -> bool {
        for process in self.tree().iter().flat_map(|tree| &tree.members) {
            let table = Path::new("/proc").join(process.pid.to_string()).join("fd");
            for link in table.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
                let is_it = link
                    .metadata()
                    .is_ok_and(|it| (it.dev(), it.ino()) == (file.dev(), file.ino()));
                // The link's own mode says how the file was opened. One with no right is `O_PATH`.
                if is_it
                    && (!to_write
                        || link.symlink_metadata().is_ok_and(|it| it.mode() & 0o600 != 0o400))
                {
                    return true;
                }
            }
        }
        false
    }

    /// The top of the sandbox's own mounts, if it has any.
    pub fn root(&self) -> Option<&OwnedFd> {
        self.jail.tmpfs.as_ref()
    }

    pub fn cover(&self, path: &Path, cover: &Cover) -> io::Result<()> {
        let shown = match cover {
            Cover::ReadOnly => Shown::Itself,
            Cover::Closed => Shown::Closed,
            Cover::StandIn(contents) | Cover::Redacted(contents) => Shown::File(contents),
        };
        Ok(self.jail.cover(path, shown)?)
    }
}
