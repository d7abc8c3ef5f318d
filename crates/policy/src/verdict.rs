//! A policy's answer about one action, and the record of one that was refused.

use crate::text::quoted;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fmt::{self, Display};

/// Something that a command tries to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// Opening a file or listing a directory.
    Read,
    /// Making, changing or removing a file.
    Write,
    /// Executing a file.
    Exec,
    /// Connecting to a host or a unix socket.
    Connect,
    /// Making a system call.
    Syscall,
    /// Making an HTTP request to an inspected host.
    Request,
}

impl Operation {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        ["read", "write", "exec", "connect", "syscall", "request"][self as usize]
    }
}

/// A flag of the command line that allows something.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[doc(hidden)]
pub enum Flag {
    Profile,
    Home,
    Read,
    Write,
    Device,
    SocketPath,
    AllowExec,
    AllowHost,
    AllowHttp,
    AllowKeys,
    AllowPrivate,
    HostPort,
    AllowSyscall,
}

impl Flag {
    /// How it is written, and the key that says the same in a profile.
    pub fn name_and_key(self) -> (&'static str, &'static str) {
        match self {
            Self::Profile => ("-p", "extends"),
            Self::Home => ("--home", "filesystem.home"),
            Self::Read => ("--read", "filesystem.read"),
            Self::Write => ("--write", "filesystem.write"),
            Self::Device => ("--device", "filesystem.devices"),
            Self::SocketPath => ("--socket-path", "filesystem.sockets"),
            Self::AllowExec => ("--allow-exec", "exec.allow"),
            Self::AllowHost => ("--allow-host", "network.allow"),
            Self::AllowHttp => ("--allow-http", "network.http"),
            Self::AllowKeys => ("--allow-keys", "network.allow_keys"),
            Self::AllowPrivate => ("--allow-private", "network.private"),
            Self::HostPort => ("--host-port", "network.host_ports"),
            Self::AllowSyscall => ("--allow-syscall", "syscalls.allow"),
        }
    }

    pub fn with(self, value: impl Into<OsString>) -> Suggestion {
        Suggestion { flag: self, value: value.into() }
    }
}

/// One rule that would help to allow what was refused.
#[derive(Debug, Clone, PartialEq, Eq)]
#[doc(hidden)]
pub struct Suggestion {
    pub flag: Flag,
    pub value: OsString,
}

impl Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.flag.name_and_key().0, quoted(&self.value))
    }
}

/// A policy's answer to one question.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[must_use]
pub struct Verdict {
    /// Whether the command may do it.
    pub allowed: bool,
    /// The real path, or the host and port.
    pub target: String,
    /// The rule that decided, or `default`.
    pub rule: String,
    /// The smallest flag that would allow it, quoted for a shell. Never given for a denied path.
    pub hint: Option<String>,
    #[doc(hidden)]
    #[serde(skip)]
    pub suggestions: Vec<Suggestion>,
}

#[doc(hidden)]
impl Verdict {
    pub fn allowed(target: String, rule: impl Display) -> Self {
        Self { allowed: true, ..Self::denied(target, rule, None) }
    }

    pub fn denied(
        target: String,
        rule: impl Display,
        suggestions: impl IntoIterator<Item = Suggestion>,
    ) -> Self {
        let suggestions = Vec::from_iter(suggestions);
        let flags = Vec::from_iter(suggestions.iter().map(Suggestion::to_string));
        let hint = (!flags.is_empty()).then(|| flags.join(" "));
        Self { allowed: false, target, rule: rule.to_string(), hint, suggestions }
    }
}

/// One thing that was refused.
#[derive(Debug, Clone, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Denial {
    /// What the command tried to do.
    pub operation: Operation,
    /// The real path, the host and port, the method and URL, or the name of the system call.
    pub target: String,
    /// The rule that refused it, or `default`.
    pub rule: String,
    /// The smallest flag that would allow it, quoted for a shell.
    pub hint: Option<String>,
    /// The command only looked for it, as runtimes do for files that they can do without.
    pub probe: bool,
    /// What `hint` says. It is not part of a stored report.
    #[doc(hidden)]
    #[serde(skip)]
    pub suggestions: Vec<Suggestion>,
    /// The command was given a stand-in. Nor is this.
    #[doc(hidden)]
    #[serde(skip)]
    pub is_mask: bool,
}

#[doc(hidden)]
impl Denial {
    pub fn new(operation: Operation, verdict: Verdict) -> Self {
        let Verdict { target, rule, hint, suggestions, .. } = verdict;
        Self { operation, target, rule, hint, probe: false, suggestions, is_mask: false }
    }

    pub fn as_probe(self, probe: bool) -> Self {
        Self { probe, ..self }
    }

    /// Whether a listener hears of it as it happens.
    pub fn is_told_at_once(&self) -> bool {
        self.is_mask || self.is_destination() || self.operation == Operation::Request
    }

    /// Whether it is about a host and port, rather than a file or a system call.
    pub fn is_destination(&self) -> bool {
        self.operation == Operation::Connect && !self.target.starts_with('/')
    }
}

/// A denial is equal to itself once it has been stored and read again.
impl PartialEq for Denial {
    fn eq(&self, other: &Self) -> bool {
        (self.operation, &self.target, &self.rule, &self.hint, self.probe)
            == (other.operation, &other.target, &other.rule, &other.hint, other.probe)
    }
}

impl Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = quoted(&self.target);
        if let Some(hint) = self.hint.as_ref().filter(|_| self.is_mask) {
            return write!(
                f,
                "{target} is masked, so the command read a stand-in; show it with {hint}"
            );
        }
        write!(f, "denied {} {target} (rule: {})", self.operation.name(), self.rule)?;
        match &self.hint {
            Some(hint) => write!(f, "; allow it with {hint}"),
            None => Ok(()),
        }
    }
}
