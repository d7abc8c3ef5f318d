//! Watching over a running command: its streams, terminal, signals and limits, and its report.

mod escapes;
mod handover;
mod input;
mod instance;
mod job_control;
mod output;
mod output_file;
mod run;
mod services;
mod shutdown;
mod start;
mod streams;
mod terminal;
mod transfer;
mod type_ahead;
mod verdict;

pub use instance::Instance;
pub use job_control::catch_signals;
pub use run::{Ended, IS_ASKING, Run, SpentFds};
pub use services::Services;
pub use start::Prepared;
pub(crate) use streams::Source;
pub use streams::{Intent, Pipes, Stdio, StdioSetup, Streams};
pub use terminal::Terminal;
