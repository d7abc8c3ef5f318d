//! Reading a sandbox's processes from `/proc`. A process that has gone is left out; any other
//! failure is an error, so that what cannot be seen is never taken for nothing.

use rustix::process::{Pid, test_kill_process};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// One process, from its `stat` file.
#[derive(Debug, Clone)]
pub struct Process {
    pub pid: i32,
    pub name: String,
    /// It, or only its first thread, has exited.
    pub is_zombie: bool,
    pub parent: i32,
    pub group: i32,
    /// Page faults: its own, and those of the children that it has reaped.
    pub faults: u64,
    pub reaped_faults: u64,
    pub reaped_ticks: u64,
    pub threads: u64,
    /// Tells it from a later process with the same id.
    pub start: u64,
    pub resident_pages: u64,
    /// It is never charged for its children.
    pub ignores_sigchld: bool,
    /// It is stopped, or SIGTTIN or SIGTTOU would not stop it.
    pub escapes_job_control: bool,
}

impl Process {
    pub fn read(pid: i32) -> io::Result<Option<Self>> {
        Ok(read(pid, "stat")?.and_then(|stat| Self::parse(&stat)))
    }

    fn parse(stat: &str) -> Option<Self> {
        let (pid, rest) = stat.split_once(" (")?;
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields = Vec::from_iter(rest.split(' '));
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok().or(Some(0));
        let bit = |signal: i32| 1 << (signal - 1);
        // A process that is starting another blocks every signal, but only for a moment.
        let blocked = field(32).filter(|blocked| blocked & bit(libc::SIGSEGV) == 0).unwrap_or(0);
        let diverted = blocked | field(33)? | field(34)?;
        Some(Self {
            pid: pid.parse().ok()?,
            name: name.into(),
            is_zombie: ["Z", "X"].contains(fields.first()?),
            parent: field(4)? as i32,
            group: field(5)? as i32,
            faults: field(10)? + field(12)?,
            reaped_faults: field(11)? + field(13)?,
            reaped_ticks: field(16)? + field(17)?,
            threads: field(20)?,
            start: field(22)?,
            resident_pages: field(24)?,
            ignores_sigchld: field(33)? & bit(libc::SIGCHLD) != 0,
            escapes_job_control: fields.first() == Some(&"T")
                || diverted & (bit(libc::SIGTTIN) | bit(libc::SIGTTOU)) != 0,
        })
    }

    pub fn is_alive(&self) -> bool {
        !self.is_zombie || self.threads > 1
    }

    /// The ids of its threads, the first one first.
    pub fn thread_ids(&self) -> io::Result<Vec<i32>> {
        if self.threads <= 1 {
            return Ok(vec![self.pid]);
        }
        numbers_in(&format!("/proc/{}/task", self.pid))
    }

    /// A thread that still has the process's memory, which one that has exited does not.
    pub fn live_thread(&self) -> io::Result<i32> {
        if !self.is_zombie {
            return Ok(self.pid);
        }
        Ok(self.thread_ids()?.pop().unwrap_or(self.pid))
    }

    /// Its process group, as its own PID namespace numbers that.
    pub fn inner_group(&self) -> i32 {
        let status = read(self.pid, "status").ok().flatten().unwrap_or_default();
        let groups = status.lines().find_map(|line| line.strip_prefix("NSpgid:"));
        groups.and_then(|it| it.split_whitespace().last()?.parse().ok()).unwrap_or(self.group)
    }
}

/// A sandbox's init, by files that it opened itself. It is not dumpable, so `hidepid` hides it.
#[derive(Debug)]
pub struct InitFiles {
    pub stat: File,
    pub children: File,
}

pub struct Tree {
    pub init: Process,
    /// Init's descendants, parents first.
    pub members: Vec<Process>,
    /// Those that `/proc` does not show, nor what they have started.
    pub hidden: Vec<i32>,
}

impl InitFiles {
    pub fn init(&self) -> io::Result<Option<Process>> {
        Ok(unless_gone(read_afresh(&self.stat))?.and_then(|stat| Process::parse(&stat)))
    }

    /// Absent once init has gone.
    pub fn tree(&self) -> io::Result<Option<Tree>> {
        let Some(init) = self.init()? else { return Ok(None) };
        let mut tree = Tree { init, members: Vec::new(), hidden: Vec::new() };
        let mut pids = numbers(&unless_gone(read_afresh(&self.children))?.unwrap_or_default());
        let mut next = 0;
        while let Some(&pid) = pids.get(next) {
            next += 1;
            match Process::read(pid) {
                Ok(Some(process)) => {
                    for thread in process.thread_ids()? {
                        let children = read(pid, &format!("task/{thread}/children"))?;
                        pids.extend(numbers(&children.unwrap_or_default()));
                    }
                    tree.members.push(process);
                }
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => return Err(error),
                _ if Pid::from_raw(pid).is_some_and(|pid| test_kill_process(pid).is_ok()) => {
                    tree.hidden.push(pid);
                }
                _ => {}
            }
        }
        Ok(Some(tree))
    }
}

/// This process's `stat` file. It is absent if `/proc` is that of another PID namespace.
pub fn own_stat() -> Option<File> {
    File::open(format!("/proc/self/task/{}/stat", std::process::id())).ok()
}

/// Whether `/proc` will be able to list a sandbox's processes.
pub fn lists_children() -> bool {
    own_stat().is_some() && std::fs::exists("/proc/thread-self/children").unwrap_or(false)
}

/// A file of `/proc/PID`, in which names are whatever bytes the process chose.
pub fn read(pid: i32, name: &str) -> io::Result<Option<String>> {
    let file = unless_gone(File::open(format!("/proc/{pid}/{name}")))?;
    file.map_or(Ok(None), |file| unless_gone(read_afresh(&file)))
}

pub fn read_afresh(file: &File) -> io::Result<String> {
    let mut bytes = Vec::new();
    let mut chunk = [0; 4096];
    while let length @ 1.. = file.read_at(&mut chunk, bytes.len() as u64)? {
        bytes.extend(&chunk[..length]);
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The names in `dir` that are numbers.
pub fn numbers_in(dir: &str) -> io::Result<Vec<i32>> {
    let entries = unless_gone(std::fs::read_dir(dir))?.into_iter().flatten().flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

fn numbers(text: &str) -> Vec<i32> {
    text.split(' ').filter_map(|word| word.parse().ok()).collect()
}

pub fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        result => result.map(Some),
    }
}
