//! A command's streams, and what is said about it while it runs.

use crate::sys::Rusage;
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// One of a command's standard streams.
#[derive(Debug)]
pub enum Stream {
    Descriptor(OwnedFd),
    /// The sandbox's private terminal.
    Terminal,
    /// The sandbox's own `/dev/null`. Through the host's, root could change its mode.
    Null,
}

impl Stream {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Descriptor(fd) => Some(fd.as_fd()),
            _ => None,
        }
    }
}

/// What became of one command.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Event {
    /// It never started: at `exec` itself, or at a step before.
    Failed {
        at_exec: bool,
        errno: i32,
    },
    Started {
        pid: i32,
    },
    Stopped {
        signal: i32,
    },
    /// `wall_us` is how long the command's own process lived.
    Ended {
        status: i32,
        wall_us: u64,
        usage: Rusage,
        others: Others,
    },
    /// The last of [`Others::Running`] has ended too.
    Emptied {
        usage: Rusage,
    },
}

/// Whether other processes remain when a command ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Others {
    None,
    Running,
    Unknown,
}

/// Whom a signal is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Command,
    Group,
    /// The command and all that it started, as far as that can be told.
    Everything,
}
