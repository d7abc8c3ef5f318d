//! Knowing whether the host's mounts have changed.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::fs::File;
use std::sync::Mutex;
use stockade_jail::sys::lock;

pub struct Mounts {
    /// `/proc/self/mountinfo`, which tells one `poll` of each change.
    table: Option<File>,
    generation: Mutex<u64>,
}

impl Mounts {
    pub fn watch() -> Self {
        Self { table: File::open("/proc/self/mountinfo").ok(), generation: 0.into() }
    }

    /// A number that stays the same only while the mounts do.
    pub fn generation(&self) -> u64 {
        let has_changed = |file| {
            poll(&mut [PollFd::new(file, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0)
        };
        let mut generation = lock(&self.generation);
        *generation += u64::from(self.table.as_ref().is_none_or(has_changed));
        *generation
    }
}
