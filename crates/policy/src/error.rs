//! Why stockade refused to run a command.

use crate::verdict::Denial;
use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};
use std::sync::Arc;

/// The result of anything that can refuse.
pub type Result<T> = std::result::Result<T, Error>;

/// A refusal. The program was never started.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Error {
    /// The cause, for programs.
    pub kind: ErrorKind,
    /// The cause and its fix, for people.
    pub message: String,
    #[serde(skip)]
    details: Box<Details>,
}

/// The parts that a message was made from. They are not part of a stored report.
#[derive(Debug, Clone, Default)]
struct Details {
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    /// The message without its fix, and the fix.
    cause_and_fix: Option<(String, String)>,
    guarantee: Option<&'static str>,
    denials: Vec<Denial>,
}

/// The kinds of refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
    /// A refusal of this kind.
    #[doc(hidden)]
    pub fn because(self, message: impl Display) -> Error {
        Error { kind: self, message: message.to_string(), details: Box::default() }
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

impl Error {
    /// What the policy refused, if that is why the program did not start.
    pub fn denials(&self) -> &[Denial] {
        &self.details.denials
    }
}

#[doc(hidden)]
impl Error {
    pub fn with_denials(mut self, denials: impl IntoIterator<Item = Denial>) -> Self {
        self.details.denials = denials.into_iter().collect();
        self
    }

    pub fn with_fix(mut self, fix: impl Display) -> Self {
        self.details.cause_and_fix = Some((self.message.clone(), fix.to_string()));
        self.message += &format!("\nTo fix it, {fix}");
        self
    }

    pub fn with_source(
        mut self,
        source: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        self.details.source = Some(source.into().into());
        self
    }

    pub(crate) fn about(mut self, guarantee: &'static str) -> Self {
        self.details.guarantee = Some(guarantee);
        self
    }

    /// The message without its fix.
    pub fn without_fix(&self) -> &str {
        self.details.cause_and_fix.as_ref().map_or(&self.message, |(cause, _)| cause)
    }

    pub fn fix(&self) -> Option<&str> {
        self.details.cause_and_fix.as_ref().map(|(_, fix)| fix.as_str())
    }

    /// The name of the guarantee that the host cannot keep.
    pub fn guarantee(&self) -> Option<&'static str> {
        self.details.guarantee
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.details.source.as_deref().map(|source| source as _)
    }
}

/// An error is equal to itself once it has been stored and read again.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

/// Turns a lower-level failure into a refusal that says what was being done.
pub trait Context<T> {
    /// On failure, a refusal of `kind` that reads "`doing`: the failure".
    fn or_refuse(self, kind: ErrorKind, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> Context<T>
    for std::result::Result<T, E>
{
    fn or_refuse(self, kind: ErrorKind, doing: impl Display) -> Result<T> {
        self.map_err(|source| {
            let source = source.into();
            kind.because(format_args!("{doing}: {source}")).with_source(source)
        })
    }
}
