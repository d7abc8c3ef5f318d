//! Measuring a sandbox's process tree from outside, for the limits that no kernel counter covers.

use crate::sys::notify::share_memory;
use std::collections::HashMap;
use std::fs::{File, read_dir, read_to_string};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;

#[derive(Debug, Clone, Copy)]
pub struct Member {
    pub pid: i32,
    parent: i32,
    pub threads: u64,
}

/// Every descendant of `top`, parents first. A process that ends meanwhile is left out.
pub fn descendants(top: i32) -> Vec<Member> {
    let mut tree = vec![Member { pid: top, parent: 0, threads: 0 }];
    let mut next = 0;
    while let Some(&Member { pid, .. }) = tree.get(next) {
        for thread in read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            tree[next].threads += 1;
            let children = read_to_string(thread.path().join("children")).unwrap_or_default();
            let children = children.split(' ').filter_map(|child| child.parse().ok());
            tree.extend(children.map(|child| Member { pid: child, parent: pid, threads: 0 }));
        }
        next += 1;
    }
    tree.split_off(1)
}

/// A file of `/proc/PID`, in which names are whatever bytes the process chose.
pub fn proc_file(pid: i32, name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default())
        .into_owned()
}

/// The fields of `/proc/PID/stat` from the fourth, the parent, on.
pub fn stat_fields(pid: i32) -> Vec<u64> {
    let stat = proc_file(pid, "stat");
    let after_name = stat.rsplit_once(") ").map_or("", |(_, rest)| rest);
    after_name.split(' ').skip(1).map(|field| field.parse().unwrap_or(0)).collect()
}

/// Processor time, in clock ticks.
#[derive(Debug, Default)]
pub struct CpuMeter {
    /// What each living process had used when last seen, by its id and start time.
    living: HashMap<(i32, u64), u64>,
    departed: u64,
}

impl CpuMeter {
    /// The milliseconds used by `tree` and by all that `init` and it have reaped.
    pub fn read(&mut self, init: i32, tree: &[Member]) -> u64 {
        let (mut living, mut reaped) = (HashMap::new(), 0);
        for pid in [init].into_iter().chain(tree.iter().map(|member| member.pid)) {
            let stat = stat_fields(pid);
            let Some(&[user, system, children_user, children_system, .., start]) = stat.get(10..19)
            else {
                continue;
            };
            reaped += children_user + children_system;
            living.insert((pid, start), if pid == init { 0 } else { user + system });
        }
        // A parent that ignores SIGCHLD is never charged for its children, so they are tallied here.
        self.departed += self
            .living
            .iter()
            .filter(|(key, _)| !living.contains_key(key))
            .map(|it| it.1)
            .sum::<u64>();
        self.living = living;
        (self.living.values().sum::<u64>() + reaped.max(self.departed)) * 1000
            / rustix::param::clock_ticks_per_second()
    }
}

/// The sum, in bytes, of the lines of a `/proc` table that start with one of `keys`.
fn kilobytes(table: &str, keys: &[&str]) -> u64 {
    let values =
        table.lines().filter_map(|line| keys.iter().find_map(|key| line.strip_prefix(key)));
    values.filter_map(|value| value.split_whitespace().next()?.parse::<u64>().ok()).sum::<u64>()
        << 10
}

/// The private memory of `tree`. Cheap, and too high by what forked processes share, unless that
/// would put it above `allowance`.
pub fn private_memory(tree: &[Member], allowance: u64) -> u64 {
    // A process whose first thread has exited shows its memory only under the others.
    let table = |member: &Member, name: &str, marker: &str| {
        let threads =
            || read_dir(format!("/proc/{}/task", member.pid)).into_iter().flatten().flatten();
        let mut tables = [member.pid].into_iter().chain(
            std::iter::once_with(threads)
                .flatten()
                .filter_map(|it| it.file_name().to_str()?.parse().ok()),
        );
        tables.find_map(|id| Some(proc_file(id, name)).filter(|it| it.contains(marker)))
    };
    let resident = |member| {
        kilobytes(
            &table(member, "status", "\nRssAnon:").unwrap_or_default(),
            &["RssAnon:", "VmSwap:", "VmPTE:"],
        )
    };
    let rough = tree.iter().map(resident).sum();
    if rough <= allowance {
        return rough;
    }
    let own = tree.iter().filter(|member| !share_memory(member.pid, member.parent));
    own.map(|member| match table(member, "smaps_rollup", "\nPss_Anon:") {
        Some(rollup) => kilobytes(&rollup, &["Pss_Anon:", "SwapPss:"]),
        None => resident(member),
    })
    .sum()
}

/// Memory that belongs to no one process: shared anonymous mappings, and memfds.
pub fn shared_memory(tree: &[Member]) -> u64 {
    // The mappings of a process that is not dumpable are closed to an ordinary user.
    let closed = tree.iter().filter(|it| File::open(format!("/proc/{}/maps", it.pid)).is_err());
    let unseen = closed.map(|it| kilobytes(&proc_file(it.pid, "status"), &["RssShmem:"]));
    unseen.max().unwrap_or(0) + nameless_files(tree, &["/dev/zero ", "/memfd:"])
}

/// The space taken by files that `tree` holds, and whose lost names started with one of `prefixes`.
/// One that is only mapped counts at the mapping's size: its pages stay when no process shows them.
pub fn nameless_files(tree: &[Member], prefixes: &[&str]) -> u64 {
    let is_wanted = |name: &str| {
        name.ends_with(" (deleted)") && prefixes.iter().any(|prefix| name.starts_with(prefix))
    };
    let (mut mapped, mut open) = (HashMap::new(), HashMap::new());
    for member in tree {
        let mut own = HashMap::<u64, u64>::new();
        let maps = proc_file(member.pid, "maps");
        let has_wanted = |line: &&str| line.find('/').is_some_and(|at| is_wanted(&line[at..]));
        for (inode, size) in maps.lines().filter(has_wanted).filter_map(mapping) {
            *own.entry(inode).or_default() += size;
        }
        for (inode, size) in own {
            mapped
                .entry(inode)
                .and_modify(|most: &mut u64| *most = size.max(*most))
                .or_insert(size);
        }
        let fds = read_dir(format!("/proc/{}/fd", member.pid))
            .into_iter()
            .flatten()
            .flatten()
            .map(|fd| fd.path());
        open.extend(
            fds.filter(|fd| fd.read_link().is_ok_and(|to| is_wanted(&to.to_string_lossy())))
                .filter_map(|fd| fd.metadata().ok())
                .map(|it| (it.ino(), it.blocks() * 512)),
        );
    }
    mapped.extend(open);
    mapped.values().sum()
}

/// The inode and size of a line of `/proc/PID/maps`.
fn mapping(line: &str) -> Option<(u64, u64)> {
    let [range, _, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let (start, end) = range.split_once('-')?;
    let size = u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?;
    Some((inode.parse().ok()?, size))
}

/// The resident and swapped size of the segments in an open `/proc/sysvipc/shm`.
pub fn system_v_memory(mut segments: &File) -> u64 {
    let mut table = String::new();
    let _ = segments.rewind().and_then(|()| segments.read_to_string(&mut table));
    let sizes = table.lines().flat_map(|line| line.split_whitespace().rev().take(2));
    sizes.filter_map(|size| size.parse::<u64>().ok()).sum()
}
