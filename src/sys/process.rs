//! Asking the kernel about another process.

use super::check;
use rustix::io::{Errno, Result};

/// From linux/kcmp.h.
#[derive(Debug, Clone, Copy)]
pub enum Shareable {
    Memory = 1,
    Descriptors = 2,
}

/// Whether two threads have the same memory, or the same table of descriptors.
pub fn is_shared(what: Shareable, a: i32, b: i32) -> Result<bool> {
    // SAFETY: takes no pointers.
    check(unsafe { libc::syscall(libc::SYS_kcmp, a, b, what as libc::c_int, 0, 0) })
        .map(|it| it == 0)
}

/// The processor time of all the threads that `pid` has had, in microseconds.
pub fn cpu_us(pid: i32) -> Result<u64> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both pointers are to live locals.
    unsafe {
        if libc::clock_getcpuclockid(pid, &mut clock) != 0 {
            return Err(Errno::SRCH);
        }
        check(libc::clock_gettime(clock, &mut time))?;
    }
    Ok(time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000)
}
