//! `stockade run`.

use super::descriptors;
use super::policy_flags::PolicyFlags;
use super::print::{BAD, DOUBTFUL, FAINT, confirm, tell};
use crate::platform::Prefork;
use crate::{Denial, Limit, Report, Status};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::is_often_probed;
use stockade_policy::text::{json, quoted};

const MOST_TOLD: usize = 10;

const EXAMPLES: &str = "\
Examples:
  stockade run -- python3 script.py
  stockade run --read ~/datasets --timeout 30s -- node analyse.js
  stockade run --allow-host api.example.com -- curl https://api.example.com/
  stockade run -p git -- git commit -am 'Fix the build'
  stockade run --explain -- make

Exit status: the command's own; 128+N for signal N; 124 for the timeout; 125 if stockade refused;
126 if the program may not or cannot run; 127 if it was not found.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct RunArgs {
    /// Write the JSON report to this file
    #[arg(long, value_name = "FILE", conflicts_with = "report_fd")]
    report: Option<PathBuf>,
    /// Write the JSON report to this open descriptor
    #[arg(long, value_name = "N")]
    report_fd: Option<i32>,
    /// List refused files and system calls, each with the flag that would allow it
    #[arg(long)]
    explain: bool,
    /// Send every write to a layer in DIR, for `stockade changes` to review
    #[arg(long, value_name = "DIR")]
    stage: Option<PathBuf>,
    /// Append a JSON line to this file as the run starts and ends
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Add a label to the audit records
    #[arg(long, value_name = "NAME=VALUE", requires = "audit", value_parser = label)]
    label: Vec<(String, String)>,
    /// Take secrets out of the command's output
    #[arg(long)]
    scrub: bool,
    /// Pass this open descriptor too. Those that an argument names, as <(command) does, need no flag
    #[arg(long, value_name = "N")]
    keep_fd: Vec<i32>,
    /// Ask on the terminal about hosts that only the ceiling allows
    #[arg(long, requires = "ceiling")]
    ask: bool,
    /// The program and its arguments, passed on as they are
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    #[command(flatten)]
    policy: PolicyFlags,
}

fn label(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("write it as NAME=VALUE")
}

/// Opens a file that stockade writes a record to.
pub fn create_record(path: &Path) -> Result<File> {
    let file = crate::record_file::create(path);
    file.or_refuse(ErrorKind::Usage, format_args!("cannot write {}", quoted(path)))
}

impl RunArgs {
    pub fn main(self, prefork: Option<Prefork>) -> Result<u8> {
        let (mut sandbox, told) = self.policy.for_run();
        let destination = match (&self.report, self.report_fd) {
            (Some(path), _) => Some(create_record(path)?),
            (_, Some(fd)) => {
                let copy = crate::sys::duplicate_given(fd).map_err(std::io::Error::from);
                Some(copy.or_refuse(ErrorKind::Usage, format_args!("--report-fd {fd}"))?.into())
            }
            _ => None,
        };
        if let Some(file) = &destination
            && file.metadata().is_ok_and(|it| it.is_file())
        {
            let by_descriptor = std::fs::read_link(stockade_jail::sys::path_of(file));
            if let Some(path) = by_descriptor.ok().or(self.report)
                && path.exists()
            {
                sandbox.keep_from_commands(path);
            }
        }
        sandbox
            .explain(self.explain)
            .keep_leftovers(true)
            .on_denial(|denial| tell(DOUBTFUL, denial));
        if let Some(dir) = &self.stage {
            sandbox.stage(dir);
        }
        if let Some(file) = &self.audit {
            sandbox.audit(file);
        }
        if self.ask {
            sandbox.approve_with(|target| {
                confirm(
                    format_args!("let the command connect to {target}?"),
                    Some(crate::serve::APPROVAL_TIMEOUT),
                )
            });
        }
        let mut command = sandbox.command(&self.argv[0]);
        if let Some(prefork) = prefork {
            command.prefork(prefork);
        }
        if let Some(digest) = self.policy.sha256 {
            command.sha256(digest);
        }
        for (name, value) in &self.label {
            command.label(name, value);
        }
        command.args(&self.argv[1..]).scrub_output(self.scrub).forward_signals();
        descriptors::keep(&mut command, &self.keep_fd)?;
        // Under a ceiling, whoever chose the arguments is not trusted with what this process has open.
        if self.policy.ceiling.is_empty() {
            descriptors::keep_named(&mut command, &self.argv[1..]);
            descriptors::keep_jobserver(&mut command);
        }
        let mut report = match command.launch_inheriting() {
            Ok(launched) => {
                // For the gateway's connections. Only now, so that the command does not inherit it.
                crate::sys::raise_descriptor_limit();
                launched.wait().report
            }
            Err(refusal) => *refusal,
        };
        summarise(&report);
        if !self.explain && may_have_met_a_wall(&report) {
            tell(FAINT, "the command failed; to see whether a wall was the cause, add --explain");
        }
        report.notes.extend(told);
        if let Some(mut file) = destination {
            file.write_all((json(&report) + "\n").as_bytes())
                .or_refuse(ErrorKind::Setup, "cannot write the report")?;
        }
        crate::sys::signals::pass_on_interrupt(report.signal == Some(libc::SIGINT));
        Ok(report.exit_status())
    }
}

fn may_have_met_a_wall(report: &Report) -> bool {
    let is_stopped = |signal| {
        [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGPIPE, libc::SIGKILL].contains(&signal)
    };
    let signal = report.signal.or(report.exit_code.map(|code| i32::from(code) - 128));
    cfg!(target_os = "linux")
        && matches!(report.status, Status::Exited | Status::Signaled)
        && report.exit_code != Some(0)
        && !signal.is_some_and(is_stopped)
        && report.denials.iter().all(|denial| denial.operation != crate::Operation::Request)
}

/// Tells a person what went wrong. Of a clean run it says nothing.
pub fn summarise(report: &Report) {
    if let Some(error) = &report.error {
        return tell(BAD, error);
    }
    tell_denials(report);
    for note in &report.notes {
        tell(DOUBTFUL, note);
    }
    if let Some(limit) = report.limit {
        tell_limit(report, limit);
    }
}

fn tell_denials(report: &Report) {
    // Refused destinations and masks were told as they happened.
    let untold = report.denials.iter().filter(|denial| !denial.is_told_at_once());
    let (probes, denials): (Vec<_>, Vec<_>) = untold.partition(|denial| denial.probe);
    // One flag is one cause, however many files it is for.
    let mut causes: Vec<(&Denial, usize)> = Vec::new();
    for denial in &denials {
        let cause =
            |it: &Denial| it.hint.clone().unwrap_or(format!("{:?} {}", it.operation, it.rule));
        let is_same = |known: &Denial| {
            cause(known) == cause(denial) && (known.hint.is_some() || known.rule != "default")
        };
        match causes.iter_mut().find(|(known, _)| is_same(known)) {
            Some((_, more)) => *more += 1,
            None => causes.push((denial, 0)),
        }
    }
    for (denial, more) in causes.iter().take(MOST_TOLD) {
        match more {
            0 => tell(DOUBTFUL, denial),
            _ => tell(DOUBTFUL, format_args!("{denial} (and {more} more like it)")),
        }
    }
    if causes.len() > MOST_TOLD {
        tell(
            DOUBTFUL,
            format_args!("and {} more; --report FILE lists them", causes.len() - MOST_TOLD),
        );
    }
    if denials.is_empty() && !report.success() {
        let unusual = probes
            .iter()
            .filter(|it| it.hint.is_some() && !is_often_probed(it.operation, &it.target));
        for probe in unusual.take(3) {
            tell(DOUBTFUL, format_args!("perhaps harmless: {probe}"));
        }
    }
}

fn tell_limit(report: &Report, limit: Limit) {
    let Some(record) = report.limits.get(&limit) else { return };
    let how = record.enforced_by.describe();
    let is_bytes = limit == Limit::Memory && record.value < 1 << 20;
    let unit = if is_bytes { "; a size with no unit is in bytes" } else { "" };
    let killed = match report.killed {
        0 => String::new(),
        1 => "; 1 process had to be killed".into(),
        count => format!("; {count} processes had to be killed"),
    };
    tell(
        BAD,
        format_args!(
            "the run exceeded its {limit} limit of {} (held by {how}){unit}{killed}",
            limit.spell(record.value)
        ),
    );
}
