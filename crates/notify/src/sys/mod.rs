//! The calls that rustix does not offer safely: seccomp user notification, and a few on memory and sockets.
#![allow(unsafe_code)]

pub(crate) mod tracee;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result, pread, pwrite};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use stockade_jail::seccomp::{Arch, audit_arch};
use stockade_jail::sys::check;

const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: u64 = 1;

/// A call that is waiting for its answer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    id: u64,
    /// The calling thread, in the supervisor's PID namespace.
    pub thread: i32,
    /// The call is of another architecture, whose numbers mean other things.
    pub is_foreign: bool,
    pub number: u32,
    pub arguments: [u64; 6],
    pub next_instruction: u64,
}

#[derive(Debug)]
pub(crate) enum Response {
    /// Let the kernel make the call. Its arguments can have changed since they were read, so this
    /// is only ever said where the kernel's own walls decide, or where only registers were judged.
    Continue,
    Return(Result<()>),
    Number(i32),
    /// Return a copy of this descriptor.
    Descriptor {
        fd: OwnedFd,
        close_on_exec: bool,
    },
}

/// Where a descriptor goes in the caller's table.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Slot {
    Replacing(i32),
    /// At a free number, which the call returns.
    AsResult,
    Any,
}

#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        // Hands the processor straight over and back. Linux before 6.6 refuses, and is just slower.
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(fd.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// # Safety
    /// `T` must be the type that `request` takes a pointer to.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        rustix::io::retry_on_intr(|| {
            // SAFETY: the caller's promise.
            check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) })
        })
    }

    pub(crate) fn receive(&self) -> Result<Call> {
        // SAFETY: the kernel wants a zeroed seccomp_notif, and fills it in.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call)?;
            Ok(Call {
                id: call.id,
                thread: call.pid as i32,
                is_foreign: call.data.arch != audit_arch(Arch::NATIVE),
                number: call.data.nr as u32,
                arguments: call.data.args,
                next_instruction: call.data.instruction_pointer,
            })
        }
    }

    /// Succeeds while `call` still waits, and so while its thread's id still means that thread.
    pub(crate) fn confirm(&self, call: &Call) -> Result<()> {
        // SAFETY: this request takes a pointer to the id.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.map(drop)
    }

    /// Puts a copy of `fd` in the caller's table, and returns its number there.
    pub(crate) fn add_fd(
        &self,
        call: &Call,
        fd: BorrowedFd,
        place: Slot,
        close_on_exec: bool,
    ) -> Result<i32> {
        let (flags, number) = match place {
            Slot::Replacing(number) => (libc::SECCOMP_ADDFD_FLAG_SETFD, number),
            Slot::AsResult => (libc::SECCOMP_ADDFD_FLAG_SEND, 0),
            Slot::Any => (0, 0),
        };
        let mut request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: flags as u32,
            srcfd: fd.as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request takes a seccomp_notif_addfd.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// A caller that has died meanwhile needs no answer, so nothing is returned.
    pub(crate) fn respond(&self, call: &Call, response: Response) {
        let (result, flags) = match response {
            Response::Continue => (Ok(0), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Response::Return(result) => (result.map(|()| 0), 0),
            Response::Number(number) => (Ok(number), 0),
            // Ours must be closed before the caller goes on, or running the file gives ETXTBSY.
            Response::Descriptor { fd, close_on_exec } if is_program_being_written(&fd) => {
                (self.add_fd(call, fd.as_fd(), Slot::Any, close_on_exec), 0)
            }
            Response::Descriptor { fd, close_on_exec } => {
                match self.add_fd(call, fd.as_fd(), Slot::AsResult, close_on_exec) {
                    Ok(_) => return,
                    failure => (failure, 0),
                }
            }
        };
        let error = result.err().map_or(0, |errno| -errno.raw_os_error());
        let val = result.unwrap_or(0).into();
        let mut response = libc::seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: this request takes a seccomp_notif_resp.
        let _ = unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }
}

fn is_program_being_written(fd: &OwnedFd) -> bool {
    rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE))
        && rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_mode & 0o111 != 0)
}

/// Copies `thread`'s memory at `address` into `buffer`, up to the first unmapped page.
pub(crate) fn read_memory(thread: i32, address: u64, buffer: &mut [u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: buffer.len() };
    // SAFETY: only `buffer` is written. The other address is not in this process.
    let count = unsafe { libc::process_vm_readv(thread, &local, 1, &remote, 1, 0) };
    match check(count as i64) {
        Err(Errno::PERM | Errno::NOSYS) => {
            pread(memory_file(thread, OFlags::RDONLY)?, buffer, address).map_err(|_| Errno::FAULT)
        }
        count => usize::try_from(count?).map_err(|_| Errno::FAULT),
    }
}

/// Docker 20.10 forbids the calls that copy between processes, and allows this.
fn memory_file(thread: i32, access: OFlags) -> Result<OwnedFd> {
    rustix::fs::open(format!("/proc/{thread}/mem"), access | OFlags::CLOEXEC, Mode::empty())
}

/// Puts what fstat(2) says of `file`, or statx(2) if there is a `mask`, in `thread`'s memory.
pub(crate) fn describe_to(
    thread: i32,
    address: u64,
    file: BorrowedFd,
    mask: Option<u32>,
) -> Result<()> {
    const STATX_BYTES: usize = 256;
    let mut result = [0u64; STATX_BYTES / 8];
    let (fd, buffer) = (file.as_raw_fd(), result.as_mut_ptr());
    let length = if mask.is_some() { STATX_BYTES } else { size_of::<libc::stat>() };
    // SAFETY: `result` is large enough for either structure.
    check(unsafe {
        match mask {
            Some(mask) => {
                libc::syscall(libc::SYS_statx, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, mask, buffer)
            }
            None => libc::syscall(libc::SYS_fstat, fd, buffer),
        }
    })?;
    let bytes = Vec::from_iter(result.iter().flat_map(|word| word.to_ne_bytes()));
    write_memory(thread, address, &bytes[..length])
}

pub(crate) fn write_memory(thread: i32, address: u64, bytes: &[u8]) -> Result<()> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: `bytes` is only read. The other address is not in this process.
    let written = unsafe { libc::process_vm_writev(thread, &local, 1, &remote, 1, 0) };
    let written = match check(written as i64) {
        Err(Errno::PERM | Errno::NOSYS) => {
            pwrite(memory_file(thread, OFlags::WRONLY)?, bytes, address).unwrap_or(0)
        }
        written => written? as usize,
    };
    if written == bytes.len() { Ok(()) } else { Err(Errno::FAULT) }
}

/// A System V segment that has no key. It goes with its last user, even if this process is killed.
pub(crate) struct Segment {
    id: i32,
    address: usize,
}

impl Segment {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, and nothing there is ever read or written.
        unsafe {
            let id = check(libc::shmget(libc::IPC_PRIVATE, bytes, 0o600))?;
            let address = check(libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY) as i64);
            // Linux lets a removed segment be attached for as long as it exists.
            libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
            Ok(Self { id, address: address? as usize })
        }
    }

    pub(crate) fn id(&self) -> i32 {
        self.id
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is where it was attached, and nothing points there.
        unsafe { libc::shmdt(self.address as *const _) };
    }
}

/// connect(2) to an address exactly as a process gave it.
pub(crate) fn connect_raw(socket: BorrowedFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes and checks them itself.
    check(unsafe {
        libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32)
    })
    .map(drop)
}

/// Ties `socket` to the loopback interface. Undoing that takes CAP_NET_RAW.
pub(crate) fn tie_to_loopback(socket: BorrowedFd) -> Result<()> {
    // SAFETY: the value is three bytes, the length given.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_BINDTODEVICE,
            c"lo".as_ptr().cast(),
            3,
        )
    })
    .map(drop)
}
