//! System V shared memory, where the sandbox has no IPC namespace. The supervisor makes each segment,
//! so the run's keys mean nothing on the host, and the host's mean nothing to the run.

use crate::sys::{Response, Segment};
use rustix::io::{Errno, Result};

/// No meter sees a segment that no process of the run has attached, so there can be only so much.
/// It is enough for the few bytes by which a database tells that another has its directory.
const MAX_SEGMENTS: usize = 128;
const MAX_BYTES: u64 = 1 << 20;

struct Owned {
    key: i32,
    bytes: u64,
    segment: Segment,
}

#[derive(Default)]
pub(super) struct SharedMemory(Vec<Owned>);

impl SharedMemory {
    /// For `shmget`.
    pub(super) fn get(&mut self, [key, bytes, flags, ..]: [u64; 6]) -> Result<Response> {
        let (key, flags) = (key as i32, flags as i32);
        let has = |wanted| flags & wanted == wanted;
        match self.0.iter().find(|it| it.key == key && key != libc::IPC_PRIVATE) {
            Some(_) if has(libc::IPC_CREAT | libc::IPC_EXCL) => return Err(Errno::EXIST),
            Some(found) if bytes > found.bytes => return Err(Errno::INVAL),
            Some(found) => return Ok(Response::Number(found.segment.id())),
            None if key != libc::IPC_PRIVATE && !has(libc::IPC_CREAT) => return Err(Errno::NOENT),
            None => {}
        }
        let taken: u64 = self.0.iter().map(|it| it.bytes).sum();
        if self.0.len() == MAX_SEGMENTS || bytes > MAX_BYTES - taken {
            return Err(Errno::NOSPC);
        }
        let segment = Segment::new(bytes as usize)?;
        let id = segment.id();
        self.0.push(Owned { key, bytes, segment });
        Ok(Response::Number(id))
    }

    /// For `shmat`. An id cannot be given to another segment while the supervisor holds this one.
    pub(super) fn attach(&self, [id, ..]: [u64; 6]) -> Result<Response> {
        self.position(id).map(|_| Response::Continue)
    }

    /// For `shmctl`.
    pub(super) fn control(&mut self, [id, command, ..]: [u64; 6]) -> Result<Response> {
        let at = self.position(id)?;
        match command as i32 {
            libc::IPC_STAT => Ok(Response::Continue),
            libc::IPC_RMID => {
                self.0.swap_remove(at);
                Ok(Response::Return(Ok(())))
            }
            // The others would open it to other users, or take an index in place of an id.
            _ => Err(Errno::PERM),
        }
    }

    fn position(&self, id: u64) -> Result<usize> {
        self.0.iter().position(|it| it.segment.id() == id as i32).ok_or(Errno::INVAL)
    }
}
