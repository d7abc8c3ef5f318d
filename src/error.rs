//! Why stockade refused to run a command.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};

/// The result of anything that can refuse.
pub type Result<T> = std::result::Result<T, Error>;

/// A refusal. The program was never started.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Error {
    /// The cause, for programs.
    pub kind: ErrorKind,
    /// The cause and its fix, for people.
    pub message: String,
}

/// The kinds of refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments make no sense.
    Usage,
    /// A profile or suite cannot be read.
    Profile,
    /// A rule cannot be applied to this host's files.
    Policy,
    /// The request is wider than its ceiling.
    Ceiling,
    /// This host cannot keep a guarantee.
    Unsupported,
    /// A step of building the sandbox failed.
    Setup,
    /// The audit log cannot be written.
    Audit,
    /// A stage cannot be used.
    Stage,
    /// There is no such program.
    NotFound,
    /// The policy does not let the program run.
    NotAllowed,
    /// The kernel would not execute the program.
    NotRunnable,
    /// A pinned file has other contents.
    DigestMismatch,
}

impl ErrorKind {
    pub(crate) fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string() }
    }

    /// The exit status that stands for this refusal, as with env(1).
    pub fn exit_status(self) -> u8 {
        match self {
            Self::NotFound => 127,
            Self::NotAllowed | Self::NotRunnable | Self::DigestMismatch => 126,
            _ => 125,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a lower-level failure into a refusal that says what was being done.
pub(crate) trait Context<T> {
    fn or_refuse(self, kind: ErrorKind, doing: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn or_refuse(self, kind: ErrorKind, doing: impl Display) -> Result<T> {
        self.map_err(|cause| kind.because(format_args!("{doing}: {cause}")))
    }
}
