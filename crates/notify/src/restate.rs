//! Making a call again with other arguments. The caller's own thread makes it, so the kernel gives
//! the result and every wall holds as for any other call.

use super::caller::Caller;
use super::{Notifier, in_background};
use crate::sys::tracee::{self, Tracee};
use crate::sys::{Call, Response, write_memory};
use rustix::io::{Errno, Result};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use stockade_jail::sys::lock;
use stockade_policy::plan::linux::Intercept;

/// What is given in the place of one argument.
pub(crate) enum Argument {
    Number(u64),
    Bytes(Vec<u8>),
    /// An array of pointers, as `argv` is. Each is a `Number`, or points to `Bytes`.
    List(Vec<Argument>),
}

impl Argument {
    pub(crate) fn text(text: impl AsRef<OsStr>) -> Self {
        Self::Bytes([text.as_ref().as_bytes(), b"\0"].concat())
    }

    /// Adds what it points to to `memory`, which is to be at `base`. Returns its value.
    fn lay_out(&self, base: u64, memory: &mut Vec<u8>) -> u64 {
        let bytes = match self {
            Self::Number(number) => return *number,
            Self::Bytes(bytes) => bytes.clone(),
            Self::List(items) => {
                items.iter().flat_map(|it| it.lay_out(base, memory).to_ne_bytes()).collect()
            }
        };
        let offset = memory.len().next_multiple_of(8);
        memory.resize(offset, 0);
        memory.extend(bytes);
        base + offset as u64
    }
}

/// The arguments that change, each with its position.
pub(crate) type Changes = Vec<(usize, Argument)>;

/// Whether the process with this id may run the program that it has just loaded.
pub(crate) type Judge = Box<dyn FnOnce(i32) -> bool + Send>;

fn lay_out(call: &Call, changes: &Changes, base: u64) -> ([u64; 6], Vec<u8>) {
    let (mut arguments, mut memory) = (call.arguments, Vec::new());
    for (position, argument) in changes {
        arguments[*position] = argument.lay_out(base, &mut memory);
    }
    (arguments, memory)
}

fn make(tracee: &mut Tracee, call: &Call, changes: &Changes, can_block: bool) -> Result<i64> {
    let (arguments, memory) = lay_out(call, changes, 0);
    if memory.is_empty() {
        return tracee.call(call.number.into(), arguments, can_block);
    }
    // Not on its stack, which in Go has no room to spare.
    let length = memory.len() as u64;
    let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    let mapped = tracee.call(libc::SYS_mmap, [0, length, access, kind, u64::MAX, 0], false)?;
    let Ok(base) = u64::try_from(mapped) else { return Ok(mapped) };
    let (arguments, memory) = lay_out(call, changes, base);
    write_memory(tracee.thread, base, &memory)?;
    let result = tracee.call(call.number.into(), arguments, can_block)?;
    if !tracee.is_replaced {
        tracee.call(libc::SYS_munmap, [base, length, 0, 0, 0, 0], false)?;
    }
    Ok(result)
}

impl Notifier {
    /// Answers the call later. A thread that a debugger has cannot be traced, and is refused.
    /// Signals wait until the call has ended, unless it `can_block`.
    pub(super) fn restate(&self, caller: &Caller, changes: Changes, can_block: bool) -> Result<()> {
        let (listener, call) = (self.listener.clone(), caller.call);
        let shared = self.shared.clone();
        // Another of its threads can turn any call into an exec.
        let judge = self.intercepts(Intercept::HIDDEN_PROGRAMS).then(|| self.judge_of_programs());
        in_background(&self.listener, move || {
            let seized = tracee::seize(call.thread, || listener.confirm(&call).is_ok());
            listener.respond(&call, Response::Return(Err(Errno::ACCESS)));
            let follow = || {
                let mut tracee = Tracee::stopped(call.thread, call.next_instruction)?;
                // With its registers half-way through a change, it must not go on by itself.
                tracee.tie_to_tracer()?;
                let result = shared
                    .traced
                    .during(call.thread, || make(&mut tracee, &call, &changes, can_block))?;
                if tracee.is_replaced && judge.is_some_and(|allows| !allows(tracee.thread)) {
                    return Err(Errno::ACCESS);
                }
                tracee.release(result)
            };
            let _ = seized.and_then(|()| follow());
        })
    }
}

/// The threads that are making a restated call.
#[derive(Default)]
pub(super) struct Traced(Mutex<HashSet<i32>>);

impl Traced {
    fn during<T>(&self, thread: i32, call: impl FnOnce() -> T) -> T {
        lock(&self.0).insert(thread);
        let result = call();
        lock(&self.0).remove(&thread);
        result
    }

    pub(super) fn has(&self, thread: i32) -> bool {
        lock(&self.0).contains(&thread)
    }
}
