//! New terminals, where the sandbox has no devpts of its own. Landlock cannot grant one that does not
//! exist yet, so the supervisor opens both of its ends.

use super::Notifier;
use super::caller::Caller;
use super::decode::Place;
use super::fifos::reopen;
use crate::sys::Response;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Mutex;
use stockade_jail::sys::lock;

/// The host has a few thousand for everyone.
const MAX_TERMINALS: usize = 256;
const MULTIPLEXER: &str = "/dev/ptmx";

/// The inner end of each, by its path. The host can be given that path again, but never that inode.
#[derive(Default)]
pub(super) struct Terminals(Mutex<HashMap<OsString, OwnedFd>>);

fn is_open(inner: &OwnedFd) -> bool {
    fs::fstat(inner).is_ok_and(|stat| stat.st_nlink > 0)
}

impl Terminals {
    fn make(&self, flags: OFlags) -> Result<OwnedFd> {
        let mut terminals = lock(&self.0);
        terminals.retain(|_, inner| is_open(inner));
        if terminals.len() >= MAX_TERMINALS {
            return Err(Errno::NOSPC);
        }
        let flags = flags & (OFlags::ACCMODE | OFlags::NONBLOCK) | OFlags::NOCTTY | OFlags::CLOEXEC;
        let outer = fs::open(MULTIPLEXER, flags, Mode::empty())?;
        let path = OsString::from_vec(rustix::pty::ptsname(&outer, Vec::new())?.into_bytes());
        let inner = fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        terminals.insert(path, inner);
        Ok(outer)
    }

    fn open_inner(&self, path: &OsStr, flags: OFlags) -> Option<Result<OwnedFd>> {
        let terminals = lock(&self.0);
        terminals.get(path).filter(|inner| is_open(inner)).map(|inner| reopen(inner, flags))
    }
}

impl Notifier {
    /// Gives nothing if the walls are to decide.
    pub(super) fn open_terminal(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
    ) -> Option<Result<Response>> {
        let path = caller.string(at.path?).ok()?;
        let file = if path == MULTIPLEXER {
            self.shared.terminals.make(flags)
        } else {
            self.shared.terminals.open_inner(&path, flags)?
        };
        let close_on_exec = flags.contains(OFlags::CLOEXEC);
        Some(file.map(|fd| Response::Descriptor { fd, close_on_exec }))
    }
}
