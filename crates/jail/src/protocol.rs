//! What the supervisor and a sandbox's init say to each other.

use crate::channel::Descriptors;
use crate::error::Failure;
use crate::event::Reach;
use crate::landlock::Handled;
use crate::seccomp::{Arch, Filter, bpf};
use crate::spec::{CPath, Network, Spec, c_path};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

/// A command's program, directory, arguments and environment together. The kernel takes 6 MiB.
pub const MAX_BODY: usize = 8 << 20;
/// The lowest process id that the kernel uses again once the ids wrap.
const FIRST_PID: u64 = 300;

/// A [`Spec`] in a form that init can read in place. The first message gives its length, and comes
/// with the Landlock ruleset and the supervisor's `stat` file.
#[derive(Debug, Serialize, Deserialize)]
pub struct InitConfig<'a> {
    /// The steps of the root, for [`decode_list`].
    pub steps: &'a [u8],
    #[serde(borrow)]
    pub tmpfs_size: CPath<'a>,
    #[serde(borrow)]
    pub tmpfs_inodes: CPath<'a>,
    pub pid_max: Option<&'a str>,
    pub adds_address: bool,
    pub has_terminal: bool,
    pub measures_memory: bool,
    pub landlock: Option<Handled>,
    /// For [`decode_list`].
    pub landlock_rules: &'a [u8],
    /// Compiled BPF, for init and all that it starts.
    pub filter: &'a [u8],
    pub has_listener: bool,
    pub waits_killably: bool,
    /// Compiled BPF, for the commands alone.
    pub command_filter: Option<&'a [u8]>,
    /// The number of each resource and its limit, for [`decode_list`].
    pub rlimits: &'a [u8],
    pub is_for_one_command: bool,
}

pub fn encode_config(spec: &Spec, landlock: Option<Handled>) -> Vec<u8> {
    let namespaces = spec.namespaces.as_ref();
    let pid_max = namespaces.and_then(|it| it.process_ids).map(|ids| (FIRST_PID + ids).to_string());
    let filter = Filter::for_sandbox(Arch::NATIVE, &spec.seccomp);
    let command_filter = Filter::for_command(Arch::NATIVE, &spec.seccomp);
    let command_filter = command_filter.map(|filter| bpf::bytes(&bpf::compile(&filter, false)));
    let config = InitConfig {
        steps: &encode_list(namespaces.iter().flat_map(|it| &it.root)),
        tmpfs_size: c_path(namespaces.map_or(0, |it| it.tmpfs_bytes).to_string()),
        tmpfs_inodes: c_path(namespaces.map_or(0, |it| it.tmpfs_inodes).to_string()),
        pid_max: pid_max.as_deref(),
        adds_address: namespaces.is_some_and(|it| it.network == Network::PrivateWithAddress),
        has_terminal: spec.has_terminal,
        measures_memory: spec.measures_memory,
        landlock,
        landlock_rules: &encode_list(spec.landlock.iter().flat_map(|it| &it.rules)),
        filter: &bpf::bytes(&bpf::compile(&filter, spec.seccomp.notifies_refusals)),
        has_listener: spec.seccomp.needs_listener(),
        waits_killably: spec.seccomp.waits_killably,
        command_filter: command_filter.as_deref(),
        rlimits: &encode_list(spec.rlimits.iter().map(|&(resource, it)| (resource as u32, it))),
        is_for_one_command: spec.is_for_one_command,
    };
    encode_list([config])
}

fn encode_list(items: impl IntoIterator<Item = impl Serialize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for item in items {
        postcard::to_extend(&item, &mut bytes).expect("a vector can grow");
    }
    bytes
}

/// Reads the items of a list one at a time, with no allocation.
pub fn decode_list<'a, T: Deserialize<'a>>(
    mut list: &'a [u8],
) -> impl Iterator<Item = Result<T, Errno>> {
    std::iter::from_fn(move || {
        if list.is_empty() {
            return None;
        }
        let Ok((item, rest)) = postcard::take_from_bytes(std::mem::take(&mut list)) else {
            return Some(Err(Errno::PROTO));
        };
        list = rest;
        Some(Ok(item))
    })
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Request {
    /// Comes with the events socket and the three streams, and is followed by its body.
    Exec(ExecRequest),
    Signal {
        id: u64,
        signal: i32,
        reach: Reach,
    },
    /// Give the terminal to the command, or take it back, and continue the command.
    Resume {
        id: u64,
        has_terminal: bool,
    },
    /// Make a socket in the sandbox's network, and send it on the socket that comes with this.
    Socket {
        family: u16,
        kind: u32,
        protocol: u32,
    },
    /// Send what has been reaped, and the mount namespace, on the socket that comes with this.
    Status,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct ExecRequest {
    pub id: u64,
    /// The body is strings that end in NUL: the program, the path to execute (empty for "by
    /// descriptor"), the working directory, the arguments, the environment.
    pub body_length: usize,
    pub argument_count: usize,
    pub identity: Option<FileIdentity>,
    /// The program's descriptor stays open for its interpreter.
    pub keeps_descriptor: bool,
    /// Of the streams that come with no descriptor, which are the terminal rather than null.
    pub on_terminal: [bool; 3],
    pub has_terminal: bool,
    /// How many more descriptors wait on the events socket, and a number that is above all theirs.
    pub others: (u8, i32),
}

/// One file, in one state. No user can set a ctime back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileIdentity {
    pub device: u64,
    pub inode: u64,
    pub ctime_ns: i64,
}

/// Init's first message. Success comes with the descriptors of [`ReadyFds`], in their order.
pub type Ready = Result<(), Failure>;

/// What the supervisor holds of a sandbox's inside.
#[derive(Debug, Default)]
pub struct ReadyFds {
    pub listener: Option<OwnedFd>,
    pub resolver: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub tmpfs: Option<OwnedFd>,
    /// `/proc/sysvipc/shm`, which shows the namespace of whoever opened it.
    pub shared_memory: Option<OwnedFd>,
    /// Init's own `stat` and `children` in the host's `/proc`, which may hide them from others.
    pub stat: Option<OwnedFd>,
    pub children: Option<OwnedFd>,
}

impl ReadyFds {
    pub fn into_descriptors(self) -> Descriptors {
        let Self { listener, resolver, terminal, tmpfs, shared_memory, stat, children } = self;
        [listener, resolver, terminal, tmpfs, shared_memory, stat, children]
    }

    pub fn from_descriptors(descriptors: Descriptors) -> Self {
        let [listener, resolver, terminal, tmpfs, shared_memory, stat, children] = descriptors;
        Self { listener, resolver, terminal, tmpfs, shared_memory, stat, children }
    }
}
