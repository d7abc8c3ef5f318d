//! How a run ended. The command line, the library, the server and its clients all give this.

use crate::error::Error;
use crate::policy::{Operation, Program, Verdict};
use crate::profile::{Guarantee, Limit};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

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
    pub struct Report {
        /// The version of this format.
        pub version: u32,
        pub status: Status,
        /// The command's own exit code, if it exited.
        pub exit_code: Option<u8>,
        /// The number of the signal that ended the command, if one did.
        pub signal: Option<i32>,
        /// The limit that was passed.
        pub limit: Option<Limit>,
        /// Why the program never started.
        pub error: Option<Error>,
        pub program: ProgramRecord,
        pub usage: Usage,
        /// What the walls were made of.
        pub isolation: Option<Isolation>,
        pub enforced: Vec<Guarantee>,
        pub waived: Vec<Guarantee>,
        /// Each limit that was set, and how it was held.
        pub limits: BTreeMap<Limit, LimitRecord>,
        /// What was refused, the most telling first.
        pub denials: Vec<Denial>,
        /// Whether refused files and system calls were watched for. The network always is.
        pub files_watched: bool,
        /// Connections out of the sandbox, by destination.
        pub connections: Vec<Connection>,
        /// The paths that a staged run's layer changes.
        pub changes: Option<Vec<String>>,
        /// How many processes did not end in the time that they were given, and were killed.
        #[serde(default)]
        pub killed: u64,
        /// Data that stockade was relaying could not be delivered. The command did not see that.
        pub lost_output: bool,
        /// Other things that a person should know.
        pub notes: Vec<String>,
    }

    #[derive(Copy, Default, Eq)]
    pub enum Status {
        /// The command exited by itself.
        Exited,
        /// A signal ended it.
        Signaled,
        /// The run passed a limit.
        Limit,
        /// The program never started.
        #[default]
        Refused,
    }

    #[derive(Default)]
    pub struct ProgramRecord {
        pub path: String,
        /// Hexadecimal. Known when the program was pinned or the run audited.
        pub sha256: Option<String>,
    }

    #[derive(Default)]
    pub struct Usage {
        pub wall_ms: f64,
        pub cpu_ms: f64,
        /// The largest resident size of any one process.
        pub max_rss_kb: u64,
        /// The most memory in use at one time, as `limits.memory` counts it. Null without that limit.
        pub peak_memory_kb: Option<u64>,
    }

    #[derive(Copy, Eq)]
    pub enum Isolation {
        /// Namespaces, with Landlock and seccomp behind them.
        Namespaces,
        /// Landlock, seccomp and the supervisor.
        Landlock,
        /// macOS's Seatbelt.
        Seatbelt,
    }

    pub struct LimitRecord {
        /// In milliseconds, bytes or units.
        pub value: u64,
        pub enforced_by: Enforcer,
    }

    #[derive(Copy, Eq)]
    pub enum Enforcer {
        /// Counted exactly by stockade.
        Supervisor,
        /// Measured by stockade at intervals, so it can be overshot for a moment.
        Sampling,
        Cgroup,
        Rlimit,
        PidMax,
        Tmpfs,
    }

    /// One thing that was refused.
    #[derive(Eq)]
    pub struct Denial {
        pub operation: Operation,
        pub target: String,
        /// The rule that refused it, or `default`.
        pub rule: String,
        /// The smallest flag that would allow it, quoted for a shell.
        pub hint: Option<String>,
        /// The command only looked for it, as runtimes do for files that they can do without.
        pub probe: bool,
    }

    #[derive(Default, Eq)]
    pub struct Connection {
        /// The host and port, as the command named them.
        pub target: String,
        pub count: u64,
        pub bytes_sent: u64,
        pub bytes_received: u64,
    }
}

impl Report {
    pub const VERSION: u32 = 1;

    /// The report of a run that never started.
    pub fn refused(error: Error) -> Self {
        Self { version: Self::VERSION, error: Some(error), ..Self::default() }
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
            (_, Some(Limit::FileSize | Limit::Connections), None, Some(code @ 1..)) => code,
            // However the command took being told to end.
            (_, Some(_), ..) => KILLED,
            (_, _, Some(signal), _) => 128 + signal as u8,
            (.., None) => KILLED,
            (.., Some(0)) if self.lost_output => 125,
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

impl Denial {
    pub(crate) fn new(operation: Operation, verdict: Verdict) -> Self {
        Self {
            operation,
            target: verdict.target,
            rule: verdict.rule,
            hint: verdict.hint,
            probe: false,
        }
    }
}

impl std::fmt::Display for Denial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let target = crate::text::quoted(&self.target);
        write!(f, "denied {} {target} (rule: {})", self.operation.name(), self.rule)?;
        self.hint.iter().try_for_each(|hint| write!(f, "; allow it with {hint}"))
    }
}
