//! Catching signals, and taking them as if they had not been caught.

use rustix::io::Result;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use stockade_jail::sys::{kill, set_handler};

static PIPE: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();
/// Ctrl-C was typed, and the terminal signalled this process's job.
static INTERRUPT_CAUGHT: AtomicBool = AtomicBool::new(false);
/// Ctrl-C was typed, and went as a key to the command's private terminal alone.
static INTERRUPT_RELAYED: AtomicBool = AtomicBool::new(false);

/// SIGINT came when there was no command left to handle it.
static INTERRUPT_UNHANDLED: AtomicBool = AtomicBool::new(false);

/// Set in a caught signal's byte if a terminal sent it, rather than a process.
pub const FROM_TERMINAL: u8 = 0x80;

extern "C" fn on_signal(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid siginfo to an SA_SIGINFO handler.
    let sender = unsafe { (*info).si_pid() };
    let byte = signal as u8 | if sender == 0 { FROM_TERMINAL } else { 0 };
    INTERRUPT_CAUGHT.fetch_or(signal == libc::SIGINT && sender == 0, Relaxed);
    if let Some((_, pipe)) = PIPE.get() {
        // SAFETY: write is async-signal-safe, and sets errno only if the pipe is full.
        unsafe { libc::write(pipe.as_raw_fd(), (&raw const byte).cast(), 1) };
    }
}

/// Makes each of `signals` a byte on the returned pipe, unless it is being ignored, as under nohup.
pub fn catch(signals: &[i32]) -> std::io::Result<&'static PipeReader> {
    let (reader, writer) = std::io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    let (reader, _) = PIPE.get_or_init(|| (reader, writer));
    for &signal in signals {
        // SAFETY: the handler is async-signal-safe.
        unsafe {
            if set_handler(signal, on_signal as *const () as usize)? == libc::SIG_IGN {
                set_handler(signal, libc::SIG_IGN)?;
            }
        }
    }
    Ok(reader)
}

/// Stops this process's whole job as Ctrl-Z would, and returns once it is continued.
pub fn suspend(whole_job: bool) -> Result<()> {
    // SAFETY: no function is installed.
    let handler = unsafe { set_handler(libc::SIGTSTP, libc::SIG_DFL)? };
    let sent = kill(if whole_job { 0 } else { std::process::id() as i32 }, libc::SIGTSTP);
    // SAFETY: it was installed before.
    unsafe { set_handler(libc::SIGTSTP, handler) }.and(sent)
}

pub fn note_interrupt_key() {
    INTERRUPT_RELAYED.store(true, Relaxed);
}

pub fn note_unhandled(signal: i32) {
    INTERRUPT_UNHANDLED.fetch_or(signal == libc::SIGINT, Relaxed);
}

/// If Ctrl-C was typed and not handled, ends this process's job by SIGINT. A shell takes a mere exit
/// status of 130 to mean that the key was handled, and goes on with its script.
pub fn pass_on_interrupt(ended_command: bool) {
    if !ended_command && !INTERRUPT_UNHANDLED.load(Relaxed) {
        return;
    }
    let whole_job = INTERRUPT_RELAYED.load(Relaxed);
    if whole_job || INTERRUPT_CAUGHT.load(Relaxed) {
        // SAFETY: no function is installed.
        let _ = unsafe { set_handler(libc::SIGINT, libc::SIG_DFL) };
        let _ = kill(if whole_job { 0 } else { std::process::id() as i32 }, libc::SIGINT);
    }
}
