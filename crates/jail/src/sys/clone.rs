//! Making processes without libc's fork, and what such a process may call.

use super::{check, own, set_handler};
use rustix::io::{Errno, Result};
use rustix::thread::futex;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Acquire};

const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

pub fn exit(status: c_int) -> ! {
    // SAFETY: ends the process without running anything of the caller's.
    unsafe { libc::_exit(status) }
}

/// Returns the previous mask. Raw, because libc would leave its own signals out.
fn set_signal_mask(mask: u64) -> u64 {
    let mut previous = 0u64;
    // SAFETY: both pointers are to eight bytes, the size given.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, &mut previous, 8) };
    previous
}

pub fn unblock_signals() {
    set_signal_mask(0);
}

/// A child, which sends no SIGCHLD and so is not seen by the caller's own `wait`.
#[derive(Debug)]
pub struct Process {
    pub pid: i32,
    pub pidfd: OwnedFd,
}

impl Process {
    pub fn wait(&self) -> Result<Option<super::Waited>> {
        super::wait(self.pid, libc::__WALL)
    }
}

/// Runs `child` in a copy of this process, with every signal blocked, with these `flags` of clone(2).
///
/// # Safety
/// The copy has only this thread, and any lock that another held stays held. So `child` must not
/// allocate, lock or print.
pub unsafe fn fork(
    flags: c_int,
    cgroup: Option<BorrowedFd>,
    child: impl FnOnce(),
) -> Result<Process> {
    let mut pidfd: c_int = -1;
    let flags = (flags | libc::CLONE_PIDFD) as u64;
    let mask = set_signal_mask(u64::MAX);
    // SAFETY: with no stack and no CLONE_VM both calls act as fork, and write only to `pidfd`.
    let pid = check(unsafe {
        match cgroup {
            // Containers often refuse clone3, so it is used only where it is needed.
            None => libc::syscall(libc::SYS_clone, flags, 0, &raw mut pidfd, 0, 0),
            Some(cgroup) => {
                let mut arguments: libc::clone_args = std::mem::zeroed();
                arguments.flags = flags | CLONE_INTO_CGROUP;
                arguments.pidfd = &raw mut pidfd as u64;
                arguments.cgroup = cgroup.as_raw_fd() as u64;
                libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
            }
        }
    });
    if pid == Ok(0) {
        // A panic must not unwind into the caller's code and carry on as a second copy of it.
        exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
    }
    set_signal_mask(mask);
    // SAFETY: after a successful clone, `pidfd` is a new descriptor.
    Ok(Process { pid: pid? as i32, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } })
}

/// Zeroed memory that costs nothing until it is touched, and is never given back.
pub fn pages(bytes: usize) -> Result<&'static mut [u8]> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // MAP_STACK keeps huge pages away: clearing one would cost more than all that is stored here.
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
    // SAFETY: a new anonymous mapping aliases nothing, and is never unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), bytes, access, flags, -1, 0);
        check(start as i64)?;
        Ok(std::slice::from_raw_parts_mut(start.cast(), bytes))
    }
}

/// Runs `child` in a new process that borrows this one's memory until it has called exec or
/// returned, and its descriptors until [`stop_sharing_descriptors`].
///
/// This is vfork, but for how it waits: a parent in vfork counts towards the load average.
///
/// # Safety
/// `child` must fit in `stack`, and must not allocate, lock or unwind.
pub unsafe fn vfork<F: FnMut()>(stack: &mut [u8], mut child: F) -> Result<i32> {
    extern "C" fn enter<F: FnMut()>(child: *mut c_void) -> c_int {
        // SAFETY: this is the `F` below, which nothing else uses while the child runs.
        (unsafe { &mut *child.cast::<F>() })();
        exit(0)
    }
    let top = stack.as_mut_ptr_range().end.map_addr(|address| address & !15);
    let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_CHILD_CLEARTID | libc::SIGCHLD;
    let is_lent = AtomicU32::new(1);
    let none = std::ptr::null_mut::<c_void>();
    let child = (&raw mut child).cast();
    // SAFETY: the kernel clears `is_lent` once the child has left this memory. Until then this
    // process only waits, by a call that does not touch errno.
    let pid = check(unsafe {
        libc::clone(enter::<F>, top.cast(), flags, child, none, none, is_lent.as_ptr())
    })?;
    while is_lent.load(Acquire) == 1 {
        let _ = futex::wait(&is_lent, futex::Flags::empty(), 1, None);
    }
    Ok(pid)
}

/// Gives this process its own copy of the table of descriptors.
///
/// # Safety
/// It must have no other thread, which would not see the descriptors that it opens from now on.
pub unsafe fn stop_sharing_descriptors() -> Result<()> {
    let none = u32::MAX;
    // SAFETY: no descriptor has this number, so none is closed.
    check(unsafe { libc::syscall(libc::SYS_close_range, none, none, libc::CLOSE_RANGE_UNSHARE) })
        .map(drop)
}

/// # Safety
/// Nothing may read `places` again.
pub unsafe fn overwrite(places: &[&[u8]]) {
    for place in places {
        // SAFETY: the caller's promise. The kernel fails the call where memory is read-only.
        unsafe { libc::syscall(libc::SYS_getrandom, place.as_ptr(), place.len(), 0) };
    }
}

/// Closes every descriptor but `keep`.
///
/// # Safety
/// Their owners must never be used or dropped.
pub unsafe fn close_all_but(keep: &mut [RawFd]) -> Result<()> {
    keep.sort_unstable();
    let mut first = 0;
    for kept in keep.iter().filter(|&&fd| fd >= 0).map(|&fd| fd as u32).chain([u32::MAX]) {
        if kept > first {
            // SAFETY: the caller's promise.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}

/// Makes descriptor `number` a copy of `fd` that survives exec.
///
/// # Safety
/// Whatever owned `number` must never be used or dropped.
pub unsafe fn install(fd: BorrowedFd, number: RawFd) -> Result<()> {
    if fd.as_raw_fd() == number {
        return rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::empty());
    }
    // SAFETY: the caller's promise.
    check(unsafe { libc::dup2(fd.as_raw_fd(), number) }).map(drop)
}

/// Rust ignores SIGPIPE, which a command must not inherit, and a caller may ignore SIGCHLD.
pub fn stop_ignoring_signals() {
    for signal in [libc::SIGPIPE, libc::SIGCHLD] {
        // SAFETY: no function is installed.
        let _ = unsafe { set_handler(signal, libc::SIG_DFL) };
    }
}

/// Forgets the caller's signal handlers. What it ignored stays ignored, as across exec.
pub fn forget_signal_handlers() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: no function is installed.
        unsafe {
            if set_handler(signal, libc::SIG_DFL) == Ok(libc::SIG_IGN) {
                let _ = set_handler(signal, libc::SIG_IGN);
            }
        }
    }
}

/// A descriptor that is readable while `signal`, which must be blocked, is pending.
pub fn signal_descriptor(signal: c_int) -> Result<OwnedFd> {
    let mask = 1u64 << (signal - 1);
    // SAFETY: the mask is eight bytes, the size given, and the call returns a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_signalfd4, -1, &mask, 8, libc::SFD_CLOEXEC)) }
}

/// What to execute.
pub enum Executable<'a> {
    Path(&'a CStr),
    Descriptor(BorrowedFd<'a>),
}

/// Executes `program`. `strings` holds `count` arguments and then the environment, each ending in
/// NUL; `table` is a buffer for pointers to them.
pub fn exec(program: Executable, strings: &[u8], count: usize, table: &mut [u8]) -> Errno {
    // SAFETY: any bytes are valid as a raw pointer.
    let (_, table, _) = unsafe { table.align_to_mut::<*const c_char>() };
    let total = strings.iter().filter(|&&byte| byte == 0).count();
    if !strings.ends_with(&[0]) || total < count || table.len() < total + 2 {
        return Errno::TOOBIG;
    }
    for (index, string) in strings.split_inclusive(|&byte| byte == 0).enumerate() {
        // A null pointer comes between the arguments and the environment.
        table[if index < count { index } else { index + 1 }] = string.as_ptr().cast();
    }
    table[count] = std::ptr::null();
    table[total + 1] = std::ptr::null();
    let arguments = table.as_ptr();
    let environment = table[count + 1..].as_ptr();
    // SAFETY: both lists end in a null pointer, and point at strings that end in NUL.
    let returned = unsafe {
        match program {
            Executable::Path(path) => {
                libc::syscall(libc::SYS_execve, path.as_ptr(), arguments, environment)
            }
            Executable::Descriptor(fd) => libc::syscall(
                libc::SYS_execveat,
                fd.as_raw_fd(),
                c"".as_ptr(),
                arguments,
                environment,
                libc::AT_EMPTY_PATH,
            ),
        }
    };
    check(returned).err().unwrap_or(Errno::IO)
}
