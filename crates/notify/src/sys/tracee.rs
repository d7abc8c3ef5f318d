//! Having a thread make other calls in place of the one that it is waiting in, by ptrace.
//!
//! The thread makes them itself, behind all of its walls. Each method must be called on the thread
//! that called [`seize`], which must have no children, and must end afterwards.

use libc::{c_long, c_uint, user_regs_struct};
use rustix::io::{Errno, Result};
use stockade_jail::sys::check;

const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// The results that only the kernel should see: the call was interrupted by a signal.
const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;

/// # Safety
/// `address` and `data` must be what `request` takes.
unsafe fn ptrace(request: c_uint, thread: i32, address: usize, data: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request, thread, address, data) }).map(drop)
}

/// From now on `thread` cannot return from its call unseen.
pub(crate) fn seize(thread: i32, is_held: impl FnOnce() -> bool) -> Result<()> {
    let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC;
    // SAFETY: none of these requests takes a pointer.
    unsafe {
        ptrace(libc::PTRACE_SEIZE as _, thread, 0, options as usize)?;
        if !is_held() {
            return Err(Errno::SRCH);
        }
        ptrace(libc::PTRACE_INTERRUPT as _, thread, 0, 0)
    }
}

/// A thread that is stopped on its way out of a call, with its signals blocked.
pub(crate) struct Tracee {
    /// It changes if a thread other than the first starts a program.
    pub thread: i32,
    registers: user_regs_struct,
    signal_mask: u64,
    /// The address of the instruction after the call's.
    next: u64,
    /// What to pass on when it is resumed.
    signal: i32,
    /// It has loaded a new program, which has not run yet.
    pub is_replaced: bool,
}

impl Tracee {
    /// Waits for the thread that was seized, whose call has been answered.
    pub(crate) fn stopped(thread: i32, next: u64) -> Result<Self> {
        // SAFETY: the registers are plain integers.
        let registers = unsafe { std::mem::zeroed() };
        let mut tracee =
            Self { thread, registers, signal_mask: 0, next, signal: 0, is_replaced: false };
        tracee.wait()?;
        tracee.registers = tracee.read_registers()?;
        let mask = &raw mut tracee.signal_mask;
        // SAFETY: this request takes the size of a mask, and where to put it.
        unsafe { ptrace(libc::PTRACE_GETSIGMASK as _, thread, 8, mask as usize)? };
        tracee.set_mask(u64::MAX)?;
        Ok(tracee)
    }

    /// Returns the stop's signal and event.
    fn wait(&mut self) -> Result<i32> {
        let mut status = 0;
        self.thread = rustix::io::retry_on_intr(|| {
            // SAFETY: it writes one integer.
            check(unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) })
        })?;
        if !libc::WIFSTOPPED(status) {
            return Err(Errno::SRCH);
        }
        let stop = status >> 8;
        self.signal = if stop < 0x80 { stop } else { 0 };
        Ok(stop)
    }

    /// Runs to the next edge of a call.
    fn advance(&mut self) -> Result<()> {
        loop {
            // SAFETY: this request takes no pointer.
            unsafe { ptrace(libc::PTRACE_SYSCALL as _, self.thread, 0, self.signal as usize)? };
            match self.wait()? {
                SYSCALL_STOP => return Ok(()),
                stop => self.is_replaced |= stop >> 8 == libc::PTRACE_EVENT_EXEC,
            }
        }
    }

    fn set_mask(&self, mask: u64) -> Result<()> {
        // SAFETY: this request takes the size of a mask, and where it is.
        unsafe { ptrace(libc::PTRACE_SETSIGMASK as _, self.thread, 8, (&raw const mask) as usize) }
    }

    fn transfer(&self, request: c_uint, registers: &mut user_regs_struct) -> Result<()> {
        let length = size_of::<user_regs_struct>();
        let mut vector = libc::iovec { iov_base: (&raw mut *registers).cast(), iov_len: length };
        // SAFETY: both requests take a kind of registers, and a buffer for them.
        unsafe { ptrace(request, self.thread, libc::NT_PRSTATUS as _, (&raw mut vector) as usize) }
    }

    fn read_registers(&self) -> Result<user_regs_struct> {
        let mut registers = self.registers;
        self.transfer(libc::PTRACE_GETREGSET as _, &mut registers).map(|()| registers)
    }

    /// Has it make a call. Only one that `can_block` is open to its signals.
    pub(crate) fn call(
        &mut self,
        number: c_long,
        arguments: [u64; 6],
        can_block: bool,
    ) -> Result<i64> {
        loop {
            match self.attempt(number, arguments, can_block)? {
                result if !RESTARTS.contains(&result) => return Ok(result),
                _ if can_block => return Ok(-i64::from(libc::EINTR)),
                // SIGSTOP, which cannot be blocked.
                _ => {}
            }
        }
    }

    fn attempt(&mut self, number: c_long, arguments: [u64; 6], can_block: bool) -> Result<i64> {
        if self.is_replaced {
            return Err(Errno::INVAL);
        }
        let mut registers = self.registers;
        arch::set_call(&mut registers, self.next, number as u64, arguments);
        self.transfer(libc::PTRACE_SETREGSET as _, &mut registers)?;
        self.advance()?;
        if can_block {
            self.set_mask(self.signal_mask)?;
        }
        self.advance()?;
        self.set_mask(u64::MAX)?;
        Ok(arch::result(&self.read_registers()?))
    }

    /// Lets it go on, as if its own call had given `result`.
    pub(crate) fn release(mut self, result: i64) -> Result<()> {
        if !self.is_replaced {
            let mut registers = self.registers;
            arch::set_result(&mut registers, self.next, result);
            self.transfer(libc::PTRACE_SETREGSET as _, &mut registers)?;
        }
        self.set_mask(self.signal_mask)?;
        let signal = std::mem::take(&mut self.signal);
        // SAFETY: this request takes no pointer.
        unsafe { ptrace(libc::PTRACE_DETACH as _, self.thread, 0, signal as usize) }
    }

    /// Until it is released, it is killed if the tracer ends.
    pub(crate) fn tie_to_tracer(&self) -> Result<()> {
        let options =
            libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL;
        // SAFETY: this request takes no pointer.
        unsafe { ptrace(libc::PTRACE_SETOPTIONS as _, self.thread, 0, options as usize) }
    }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use libc::user_regs_struct as Registers;

    pub fn set_call(it: &mut Registers, next: u64, number: u64, arguments: [u64; 6]) {
        set_result(it, next - 2, number as i64);
        [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9] = arguments;
    }

    pub fn set_result(it: &mut Registers, next: u64, result: i64) {
        // With no call's number there, the kernel restarts nothing.
        (it.rip, it.rax, it.orig_rax) = (next, result as u64, u64::MAX);
    }

    pub fn result(it: &Registers) -> i64 {
        it.rax as i64
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use libc::user_regs_struct as Registers;

    pub fn set_call(it: &mut Registers, next: u64, number: u64, arguments: [u64; 6]) {
        (it.pc, it.regs[8]) = (next - 4, number);
        it.regs[..6].copy_from_slice(&arguments);
    }

    pub fn set_result(it: &mut Registers, next: u64, result: i64) {
        (it.pc, it.regs[0]) = (next, result as u64);
    }

    pub fn result(it: &Registers) -> i64 {
        it.regs[0] as i64
    }
}
