//! Making, watching and measuring processes on macOS.

use rustix::io::{Errno, Result, retry_on_intr};
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::{null, null_mut};
use stockade_jail::sys::{check, own, set_handler};

/// No process has an id as high as this.
pub const MOST_PIDS: usize = 100_000;

// All three are in libSystem. No public header has the first, which Chromium and WebKit also call.
unsafe extern "C" {
    fn sandbox_check(pid: c_int, operation: *const c_char, filter: c_int, ...) -> c_int;
    fn mach_timebase_info(numerator_and_denominator: *mut [u32; 2]) -> c_int;
    fn lchflags(path: *const c_char, flags: u32) -> c_int;
}

/// Closes every descriptor but `keep`.
///
/// # Safety
/// Their owners must never be used or dropped.
pub unsafe fn close_all_but(keep: &mut [RawFd]) -> Result<()> {
    let mut table = [libc::proc_fdinfo { proc_fd: 0, proc_fdtype: 0 }; 256];
    loop {
        let start = table.as_mut_ptr().cast();
        let size = size_of_val(&table) as c_int;
        // SAFETY: the kernel writes at most `size` bytes at `start`.
        let filled =
            unsafe { libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDLISTFDS, 0, start, size) };
        if filled <= 0 {
            return Err(Errno::IO);
        }
        let open = &table[..filled as usize / size_of::<libc::proc_fdinfo>()];
        for entry in open.iter().filter(|entry| !keep.contains(&entry.proc_fd)) {
            // SAFETY: the caller's promise.
            unsafe { libc::close(entry.proc_fd) };
        }
        if filled < size {
            return Ok(());
        }
    }
}

/// A program with its arguments and environment, which can be started without allocating.
pub struct Launcher {
    /// What the two tables point into.
    _strings: [Vec<CString>; 2],
    tables: [Vec<*mut c_char>; 2],
    attributes: libc::posix_spawnattr_t,
}

impl Launcher {
    /// The first of `arguments` is the program's path.
    pub fn new(arguments: Vec<CString>, environment: Vec<CString>) -> Result<Self> {
        let strings = [arguments, environment];
        let tables = strings
            .each_ref()
            .map(|list| list.iter().map(|it| it.as_ptr().cast_mut()).chain([null_mut()]).collect());
        let flags = libc::POSIX_SPAWN_START_SUSPENDED
            | libc::POSIX_SPAWN_SETPGROUP
            | libc::POSIX_SPAWN_SETSIGMASK
            | libc::POSIX_SPAWN_SETSIGDEF;
        let mut attributes = null_mut();
        // SAFETY: every pointer is to a live value, and the setters, which fail only for
        // attributes that are not initialised, come after the call that does that.
        unsafe {
            returned_errno(libc::posix_spawnattr_init(&mut attributes))?;
            libc::posix_spawnattr_setflags(&mut attributes, flags as i16);
            libc::posix_spawnattr_setsigmask(&mut attributes, &0);
            // Rust ignores SIGPIPE, which a command must not inherit.
            libc::posix_spawnattr_setsigdefault(&mut attributes, &(1 << (libc::SIGPIPE - 1)));
        }
        Ok(Self { _strings: strings, tables, attributes })
    }

    /// Starts the program as the leader of a new group. It does nothing until it gets SIGCONT.
    pub fn start_suspended(&self) -> Result<i32> {
        let mut pid = 0;
        let [arguments, environment] = self.tables.each_ref().map(|it| it.as_ptr());
        // SAFETY: both tables end in a null pointer, and point at strings that `self` owns.
        returned_errno(unsafe {
            libc::posix_spawn(
                &mut pid,
                *arguments,
                null(),
                &self.attributes,
                arguments,
                environment,
            )
        })?;
        Ok(pid)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // SAFETY: `new` initialised the attributes, and they are not used again.
        unsafe { libc::posix_spawnattr_destroy(&mut self.attributes) };
    }
}

fn returned_errno(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(code)) }
}

/// A kqueue. No child inherits it.
pub struct Queue(OwnedFd);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Happened {
    /// The process called exec. It may have ended since.
    Exec,
    Exit,
    Signal,
    Input,
}

impl Queue {
    pub fn new() -> Result<Self> {
        // SAFETY: kqueue takes no pointers, and returns a new descriptor.
        unsafe { own(libc::kqueue()) }.map(Self)
    }

    /// Reports the first exec or the exit of `pid`, and nothing of it after that.
    pub fn watch_start(&self, pid: i32) -> Result<()> {
        self.add(pid, libc::EVFILT_PROC, libc::EV_ONESHOT, libc::NOTE_EXEC | libc::NOTE_EXIT)
    }

    /// Reports `signal` even while it is blocked.
    pub fn watch_signal(&self, signal: c_int) -> Result<()> {
        self.add(signal, libc::EVFILT_SIGNAL, 0, 0)
    }

    pub fn watch_input(&self, fd: BorrowedFd) -> Result<()> {
        self.add(fd.as_raw_fd(), libc::EVFILT_READ, 0, 0)
    }

    fn add(&self, subject: c_int, filter: i16, flags: u16, fflags: u32) -> Result<()> {
        let ident = subject as usize;
        let flags = flags | libc::EV_ADD;
        let change = libc::kevent { ident, filter, flags, fflags, data: 0, udata: null_mut() };
        // SAFETY: one change is read from a live local, and no event is written.
        check(unsafe { libc::kevent(self.0.as_raw_fd(), &change, 1, null_mut(), 0, null()) })
            .map(drop)
    }

    pub fn wait(&self) -> Result<Happened> {
        // SAFETY: all zeroes is a valid kevent.
        let mut event: libc::kevent = unsafe { zeroed() };
        let queue = self.0.as_raw_fd();
        // SAFETY: no change is read, and one event is written to a live local.
        retry_on_intr(|| check(unsafe { libc::kevent(queue, null(), 0, &mut event, 1, null()) }))?;
        Ok(match event.filter {
            libc::EVFILT_PROC if event.fflags & libc::NOTE_EXEC != 0 => Happened::Exec,
            libc::EVFILT_PROC => Happened::Exit,
            libc::EVFILT_SIGNAL => Happened::Signal,
            _ => Happened::Input,
        })
    }
}

impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The id of every process on the machine, as many as fit in `buffer`.
pub fn all_pids(buffer: &mut [i32]) -> &[i32] {
    // SAFETY: the kernel writes no more than the size given.
    let count =
        unsafe { libc::proc_listallpids(buffer.as_mut_ptr().cast(), size_of_val(buffer) as c_int) };
    &buffer[..(count.max(0) as usize).min(buffer.len())]
}

/// Whether Seatbelt would let `pid` look up the Mach service `name`, if it will say.
pub fn may_look_up(pid: i32, name: &CStr) -> Option<bool> {
    const GLOBAL_NAME: c_int = 2;
    const NO_REPORT: c_int = 0x4000_0000;
    // SAFETY: this filter takes one more argument, a string that ends in NUL.
    let refused = unsafe {
        sandbox_check(pid, c"mach-lookup".as_ptr(), GLOBAL_NAME | NO_REPORT, name.as_ptr())
    };
    (refused >= 0).then_some(refused == 0)
}

/// What one process is using.
#[derive(Debug, Clone, Copy)]
pub struct Usage {
    /// Tells it from a later process with the same id.
    pub started: u64,
    pub threads: u64,
    /// In bytes, with what is compressed or swapped out.
    pub footprint: u64,
    pub cpu_us: u64,
    /// Of the children that it has reaped.
    pub children_cpu_us: u64,
}

/// Gives nothing for a process that has ended.
pub fn usage(pid: i32) -> Option<Usage> {
    let mut timebase = [1, 1];
    let size = size_of::<libc::proc_taskinfo>() as c_int;
    // SAFETY: all zeroes is valid for both structures, and each call is given the one that its
    // flavour fills.
    let (task, used) = unsafe {
        let (mut task, mut used): (libc::proc_taskinfo, libc::rusage_info_v2) = zeroed();
        mach_timebase_info(&mut timebase);
        check(libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V2, (&raw mut used).cast())).ok()?;
        let filled =
            libc::proc_pidinfo(pid, libc::PROC_PIDTASKINFO, 0, (&raw mut task).cast(), size);
        if filled != size {
            return None;
        }
        (task, used)
    };
    let micros = |ticks: u64| ticks * u64::from(timebase[0]) / u64::from(timebase[1]) / 1000;
    Some(Usage {
        started: used.ri_proc_start_abstime,
        threads: task.pti_threadnum as u64,
        footprint: used.ri_phys_footprint,
        cpu_us: micros(used.ri_user_time + used.ri_system_time),
        children_cpu_us: micros(used.ri_child_user_time + used.ri_child_system_time),
    })
}

/// Clears the flags, such as `uchg`, that keep `path` from being removed. A link is not followed.
pub fn clear_flags(path: impl rustix::path::Arg) -> Result<()> {
    // SAFETY: the path ends in NUL.
    path.into_with_c_str(|path| check(unsafe { lchflags(path.as_ptr(), 0) }).map(drop))
}
