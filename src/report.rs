//! How a run ended. The command line, the library, the server and its clients all give this.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use stockade_gateway::Connection;
use stockade_policy::error::Error;
use stockade_policy::plan::Enforcer;
use stockade_policy::profile::{Guarantee, Limit};
use stockade_policy::{Denial, HttpRequest, Program};

macro_rules! records {
    ($($record:item)*) => {$(
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(test, derive(schemars::JsonSchema))]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        $record
    )*};
}

records! {
    /// The outcome of a run, refusals included.
    #[derive(Default)]
    #[must_use = "a refusal or a failure shows only in the report"]
    pub struct Report {
        /// The version of this format.
        pub version: u32,
        /// How the run ended.
        pub status: Status,
        /// The command's own exit code, if it exited.
        pub exit_code: Option<u8>,
        /// The number of the signal that ended the command, if one did.
        pub signal: Option<i32>,
        /// The limit that was exceeded.
        pub limit: Option<Limit>,
        /// Why the program never started.
        pub error: Option<Error>,
        /// What was run.
        pub program: ProgramRecord,
        /// What the run used.
        pub usage: Usage,
        /// What the walls were made of.
        pub isolation: Option<Isolation>,
        /// The guarantees that held.
        pub enforced: Vec<Guarantee>,
        /// The guarantees that the policy does without.
        pub waived: Vec<Guarantee>,
        /// Each limit that was set, and how it was held.
        pub limits: BTreeMap<Limit, LimitRecord>,
        /// What was refused, the most telling first.
        pub denials: Vec<Denial>,
        /// Whether refused files and system calls were watched for. The network always is.
        pub files_watched: bool,
        /// Connections out of the sandbox, by destination.
        pub connections: Vec<Connection>,
        /// HTTP requests to the hosts that have a secret or a request rule.
        #[serde(default)]
        pub requests: Vec<HttpRequest>,
        /// The paths that a staged run's layer changes.
        pub changes: Option<Vec<String>>,
        /// What the run left that the host would act on unasked. Each has been renamed, with
        /// `.stockade-held` added to its name.
        #[serde(default)]
        pub held: Vec<String>,
        /// The directory that holds what the run left in scratch, each file below its path in the run.
        #[serde(default)]
        pub leftovers: Option<String>,
        /// Why the run has failed whatever the command says, as when a guarantee stopped holding.
        #[serde(default)]
        pub failure: Option<String>,
        /// How many processes did not end in the time that they were given, and were killed.
        #[serde(default)]
        pub killed: u64,
        /// Data that stockade was relaying could not be delivered. The command did not see that.
        pub lost_output: bool,
        /// Other things that a person should know.
        pub notes: Vec<String>,
    }

    /// How a run ended.
    #[derive(Copy, Default, Eq)]
    pub enum Status {
        /// The command exited by itself.
        Exited,
        /// A signal ended it.
        Signaled,
        /// The run exceeded a limit.
        Limit,
        /// The program never started.
        #[default]
        Refused,
    }

    /// The program that a run started with.
    #[derive(Default)]
    pub struct ProgramRecord {
        /// Its absolute path, or for some refusals the name that was given.
        pub path: String,
        /// Hexadecimal. Known when the program was pinned or the run audited.
        pub sha256: Option<String>,
    }

    /// The time and memory that a run used.
    #[derive(Default)]
    pub struct Usage {
        /// How long the command's own process lived.
        pub wall_ms: f64,
        /// The processor time of all of the run's processes.
        pub cpu_ms: f64,
        /// The largest resident size of any one process.
        pub max_rss_kb: u64,
        /// The most memory in use at one time, as `limits.memory` counts it. Null without that limit.
        pub peak_memory_kb: Option<u64>,
    }

    /// What the walls were made of.
    #[derive(Copy, Eq)]
    pub enum Isolation {
        /// Namespaces, with Landlock and seccomp behind them.
        Namespaces,
        /// Landlock, seccomp and the supervisor.
        Landlock,
        /// macOS's Seatbelt.
        Seatbelt,
    }

    /// One limit of a run.
    pub struct LimitRecord {
        /// In milliseconds, bytes or units.
        pub value: u64,
        /// What held it.
        pub enforced_by: Enforcer,
    }
}

/// A finished command's report and output.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[must_use = "a refusal or a failure shows only in its report"]
pub struct Output {
    /// How the command ended.
    pub report: Report,
    /// What it wrote to its standard output, if that was captured.
    pub stdout: Vec<u8>,
    /// The same for its standard error.
    pub stderr: Vec<u8>,
}

impl From<Box<Report>> for Output {
    fn from(refusal: Box<Report>) -> Self {
        Self { report: *refusal, stdout: Vec::new(), stderr: Vec::new() }
    }
}

impl Report {
    /// The version of the format that this library writes.
    pub const VERSION: u32 = 1;

    /// The report of a run that never started.
    pub fn refused(error: Error) -> Self {
        let denials = error.denials().to_vec();
        Self { version: Self::VERSION, denials, error: Some(error), ..Self::default() }
    }

    /// Whether the command exited with 0, within its limits.
    pub fn success(&self) -> bool {
        self.exit_status() == 0
    }

    /// The status that `stockade run` exits with.
    pub fn exit_status(&self) -> u8 {
        const KILLED: u8 = 128 + libc::SIGKILL as u8;
        match (&self.error, self.limit, self.signal, self.exit_code) {
            (Some(error), ..) => error.kind.exit_status(),
            (_, Some(Limit::Timeout), ..) => 124,
            (_, Some(Limit::FileSize), Some(libc::SIGXFSZ), _) => 128 + libc::SIGXFSZ as u8,
            (
                _,
                Some(Limit::FileSize | Limit::Connections | Limit::Requests),
                None,
                Some(code @ 1..),
            ) => code,
            // However the command took being told to end.
            (_, Some(_), ..) => KILLED,
            (_, _, Some(signal), _) => 128 + signal as u8,
            (.., None) => KILLED,
            (.., Some(0)) if self.lost_output || self.failure.is_some() => 125,
            (.., Some(code)) => code,
        }
    }
}

impl From<&Program> for ProgramRecord {
    fn from(program: &Program) -> Self {
        let sha256 = program.checked.map(|(digest, _)| hex::encode(digest.0));
        Self { path: program.path.to_string_lossy().into_owned(), sha256 }
    }
}
