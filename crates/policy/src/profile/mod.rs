//! Profiles as people write them. Nothing here looks at the host, beyond reading profile files.

mod hosts;
mod layers;
mod origin;
mod parse;
#[doc(hidden)]
pub mod project;
mod requests;
mod values;

pub use hosts::{Host, HostRule, Range};
pub use layers::{Layer, Reference, built_in_profiles, config_dir, stack, user_profiles};
pub use origin::Origin;
pub use parse::{parse_toml, read_text, with_fix};
pub(crate) use requests::ambiguity_of;
pub use requests::{RefPattern, RequestRule};
pub use values::{Count, Digest, Guarantee, HomeName, Limit, Size, Span};

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;

/// Declares one table of a profile: every key is optional, and an unknown key is an error.
macro_rules! tables {
    ($($table:item)*) => {$(
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        $table
    )*};
}

tables! {
    /// One layer of policy.
    ///
    /// ```
    /// # use stockade_policy::profile::{Profile, Size};
    /// let mut profile = Profile::default();
    /// profile.filesystem.deny.push("secrets".into());
    /// profile.limits.memory = Some(Size::Bytes(512 << 20));
    /// assert_eq!(profile.limits.memory, "512M".parse().ok());
    /// ```
    #[cfg_attr(feature = "schema", schemars(description = "One layer of policy."))]
    pub struct Profile {
        /// The profiles under this one. Absent means `workspace`; empty means nothing.
        pub extends: Option<Vec<String>>,
        /// Guarantees to run without.
        pub without: Vec<Guarantee>,
        /// What can be seen and changed.
        pub filesystem: Filesystem,
        /// Which programs may run.
        pub exec: Exec,
        /// The command's environment.
        pub env: Env,
        /// What may be reached over TCP.
        pub network: Network,
        /// Keys that the run can use and never holds, by the name of the variable for each.
        pub secrets: BTreeMap<String, Secret>,
        /// Limits on the whole process tree.
        pub limits: Limits,
        /// Changes to the built-in list of system calls.
        pub syscalls: Syscalls,
        /// The git repository of the working directory.
        pub git: Git,
    }

    /// What can be seen and changed. `~` is home; other relative paths start at the working directory.
    pub struct Filesystem {
        /// Readable and executable.
        pub read: Vec<PathBuf>,
        /// Readable, executable and writable.
        pub write: Vec<PathBuf>,
        /// Read-only inside a writable grant. Globs are allowed.
        pub protect: Vec<PathBuf>,
        /// Unreadable inside any grant. Globs are allowed.
        pub deny: Vec<PathBuf>,
        /// Opens inside any grant, but shows a one-line comment and cannot be changed. Globs are allowed.
        pub mask: Vec<PathBuf>,
        /// Private, empty, size-capped and gone after the run.
        pub scratch: Vec<PathBuf>,
        /// Device nodes, or directories of them.
        pub devices: Vec<PathBuf>,
        /// Unix sockets of the host that may be connected to.
        pub sockets: Vec<PathBuf>,
        /// Grants that are skipped where they do not exist.
        pub optional: OptionalGrants,
        /// Send writes to a layer that is thrown away when the run ends.
        pub discard_writes: Option<bool>,
        /// The run's own writable home: `fresh`, `project`, or a name that projects share.
        pub home: Option<HomeName>,
        /// Keep nothing of scratch, and leave a kept home as it is.
        pub ephemeral: Option<bool>,
        /// Show what is on `PATH`, what is public in `/etc`, and tools' settings without credentials.
        pub installed: Option<bool>,
        /// Texts that the home starts with, or that are shown in place of read-only files.
        pub files: BTreeMap<PathBuf, String>,
    }

    /// Grants that are skipped where they do not exist. Globs and a leading `$VARIABLE` are allowed.
    pub struct OptionalGrants {
        /// Readable and executable.
        pub read: Vec<PathBuf>,
        /// Readable, executable and writable.
        pub write: Vec<PathBuf>,
        /// Private, empty, size-capped and gone after the run.
        pub scratch: Vec<PathBuf>,
        /// Device nodes, or directories of them.
        pub devices: Vec<PathBuf>,
        /// Unix sockets of the host that may be connected to.
        pub sockets: Vec<PathBuf>,
    }

    /// Which programs may run.
    pub struct Exec {
        /// The only files that may be executed. Absent means anything readable.
        pub allow: Option<Vec<PathBuf>>,
        /// Files, and the SHA-256 digest that each must have.
        pub pins: BTreeMap<PathBuf, Digest>,
    }

    /// The command's environment. Everything else is dropped.
    pub struct Env {
        /// Names, or globs of names, to take from the caller.
        pub pass: Vec<String>,
        /// Variables to set.
        pub set: BTreeMap<String, String>,
        /// Variables that name a private directory on hosts where scratch cannot be mounted.
        pub scratch: Vec<String>,
    }

    /// What may be reached over TCP.
    pub struct Network {
        /// Names, `*.` wildcards, addresses and ranges, each with an optional `:PORT`. `*` is any public host.
        pub allow: Vec<HostRule>,
        /// Hosts that are refused whatever allows them, on every port unless one is given.
        pub deny: Vec<HostRule>,
        /// Requests such as `GET api.example.com/v1/**`. Their hosts are allowed, for these requests only.
        pub http: Vec<RequestRule>,
        /// Inspected hosts that may be sent what looks like a key, or is in a masked file.
        pub allow_keys: Vec<HostRule>,
        /// Variables of the run that hold a URL. Its host and port are allowed, even if private.
        pub allow_from_env: Vec<String>,
        /// Non-public ranges that allowed destinations may be in.
        pub private: Vec<Range>,
        /// Ports on the host's loopback that the run may reach.
        pub host_ports: Vec<NonZeroU16>,
        /// Ports of the run to offer on the host's 127.0.0.1.
        pub publish: Vec<NonZeroU16>,
    }

    /// A key that the gateway puts into requests, in place of the placeholder that the run has.
    #[serde(expecting = "a table with `hosts`; the value itself comes from a variable, a `file` or a `command`")]
    pub struct Secret {
        /// The hosts that it may be sent to, which this allows.
        pub hosts: Vec<HostRule>,
        /// Variables of the run that hold a URL. It may be sent there too, even if that is `http://`.
        pub hosts_from_env: Vec<String>,
        /// The file that holds it. With no `file` or `command`, it is the caller's variable of its name.
        pub file: Option<PathBuf>,
        /// A program that prints it, and its arguments. It is run on the host.
        pub command: Option<Vec<String>>,
        /// A query key in which it may be sent, as well as in headers.
        pub query: Option<String>,
        /// How old its value may be before the file is read, or the command run, again.
        pub refresh: Option<Span>,
        /// Run without it if its variable is not set.
        pub optional: Option<bool>,
    }

    /// Limits on the whole process tree.
    pub struct Limits {
        /// Wall-clock time.
        pub timeout: Option<Span>,
        /// Processor time.
        pub cpu: Option<Span>,
        /// Memory, with shared mappings and scratch.
        pub memory: Option<Size>,
        /// Processes and threads at one time.
        pub processes: Option<Count>,
        /// The size of any one file written.
        pub file_size: Option<Size>,
        /// Open descriptors in each process.
        pub open_files: Option<Count>,
        /// Standard output and standard error together.
        pub output: Option<Size>,
        /// All scratch paths together.
        pub scratch_size: Option<Size>,
        /// Connections out of the sandbox.
        pub connections: Option<Count>,
        /// HTTP requests to hosts that have a secret or a request rule.
        pub requests: Option<Count>,
    }

    /// Changes to the built-in list of system calls.
    pub struct Syscalls {
        /// Names of system calls to allow as well.
        pub allow: Vec<String>,
        /// Names of system calls to refuse.
        pub deny: Vec<String>,
    }

    /// The git repository of the working directory.
    pub struct Git {
        /// What a run may do with it.
        pub access: Option<GitAccess>,
        /// Whether `stockade run`, started in a tracked subdirectory, can read the rest of the checkout.
        pub checkout: Option<bool>,
        /// Whether a run that commits can have your SSH or GnuPG agent sign.
        pub sign: Option<bool>,
        /// The only refs that may be pushed to over HTTPS, and only forward. Absent means no such check.
        pub push: Option<Vec<RefPattern>>,
    }
}

/// What a run may do with the repository of its working directory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GitAccess {
    /// No more than the filesystem rules give.
    #[default]
    None,
    /// Read it, from a linked worktree or submodule too.
    Read,
    /// Also write objects, refs, the index and harmless settings.
    Commit,
}

impl Filesystem {
    fn lists_mut(&mut self) -> [&mut Vec<PathBuf>; 13] {
        let optional = &mut self.optional;
        [
            &mut self.read,
            &mut self.write,
            &mut self.protect,
            &mut self.deny,
            &mut self.mask,
            &mut self.scratch,
            &mut self.devices,
            &mut self.sockets,
            &mut optional.read,
            &mut optional.write,
            &mut optional.scratch,
            &mut optional.devices,
            &mut optional.sockets,
        ]
    }
}

impl Limits {
    /// The limits that are set, in milliseconds, bytes or units. Percentages are of `memory`.
    #[doc(hidden)]
    pub fn values(&self, memory: u64) -> impl Iterator<Item = (Limit, u64)> {
        let bytes = |size: Option<Size>| size.map(|size| size.bytes(memory));
        let count = |count: Option<Count>| count.map(|count| count.0);
        [
            (Limit::Timeout, self.timeout.map(Span::millis)),
            (Limit::Cpu, self.cpu.map(Span::millis)),
            (Limit::Memory, bytes(self.memory)),
            (Limit::Processes, count(self.processes)),
            (Limit::FileSize, bytes(self.file_size)),
            (Limit::OpenFiles, count(self.open_files)),
            (Limit::Output, bytes(self.output)),
            (Limit::ScratchSize, bytes(self.scratch_size)),
            (Limit::Connections, count(self.connections)),
            (Limit::Requests, count(self.requests)),
        ]
        .into_iter()
        .filter_map(|(limit, value)| Some((limit, value?)))
    }
}
