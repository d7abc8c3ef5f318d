//! `stockade verify` and `stockade test`.

use super::policy_flags::PolicyFlags;
use super::print::{self, BAD, DOUBTFUL, FAINT, GOOD, paint, plain};
use super::run::create_record;
use crate::suite::verify::{Outcome, Subject, verify};
use crate::suite::{cases, junit, run_all};
use serde_json::json;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::text::quoted;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stockade verify -p ci.toml\n  stockade verify --against 'bwrap --unshare-all --dev-bind / / --'\n\nExit status: 0 if nothing failed, 1 if something did."
)]
pub struct Verify {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Put the probes to another sandbox: the words that go before a command, with {} for the workspace
    #[arg(long, value_name = "CMD", conflicts_with = "PolicyFlags")]
    against: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Verify {
    pub fn main(self) -> Result<u8> {
        let findings = match &self.against {
            Some(prefix) => {
                let words = shlex::split(prefix).filter(|words| !words.is_empty());
                let words = words.ok_or_else(|| {
                    ErrorKind::Usage.because("--against is empty or has an open quote")
                })?;
                verify(&Subject::Prefix(words))?
            }
            None => verify(&Subject::Policy(&self.policy.sandbox()))?,
        };
        let [passed, failed, inconclusive] =
            [Outcome::Passed, Outcome::Failed, Outcome::Inconclusive]
                .map(|outcome| findings.iter().filter(|it| it.outcome == outcome).count());
        if self.json {
            print::json(
                &json!({ "passed": passed, "failed": failed, "inconclusive": inconclusive, "checks": findings }),
            );
        } else {
            for finding in &findings {
                let outcome = match finding.outcome {
                    Outcome::Passed => paint(GOOD, "passed      "),
                    Outcome::Failed => paint(BAD, "FAILED      "),
                    Outcome::Inconclusive => paint(DOUBTFUL, "inconclusive"),
                };
                print::line(format_args!(
                    "{outcome} {:9} {:42} {}",
                    finding.guarantee,
                    finding.name,
                    paint(FAINT, &finding.detail)
                ));
            }
            print::line(format_args!(
                "{passed} passed, {failed} failed, {inconclusive} inconclusive"
            ));
        }
        Ok((failed > 0).into())
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  stockade test examples/suite.toml --junit results.xml\n\nExit status: 0 if every case passed, 1 if not."
)]
pub struct Test {
    #[arg(value_name = "SUITE", required = true)]
    suites: Vec<PathBuf>,
    /// Run only the cases with this text in their names
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// How many cases to run at once [default: the number of processors]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write JUnit XML to this file
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

impl Test {
    pub fn main(self) -> Result<u8> {
        let loaded =
            self.suites.iter().map(|path| cases::load(path)).collect::<Result<Vec<_>>>()?;
        let wanted = self.filter.as_deref().unwrap_or_default();
        let chosen: Vec<_> =
            loaded.into_iter().flatten().filter(|case| case.name.contains(wanted)).collect();
        if chosen.is_empty() {
            return Err(
                ErrorKind::Usage.because(format!("no case has {} in its name", quoted(wanted)))
            );
        }
        let xml = self.junit.as_deref().map(create_record).transpose()?;
        let jobs =
            self.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let results = run_all(&chosen, jobs, |case| match &case.failure {
            _ if self.json => {}
            None => print::line(format_args!("{} {}", paint(GOOD, "passed"), plain(&case.name))),
            Some(why) => print::line(format_args!(
                "{} {}\n       {}",
                paint(BAD, "FAILED"),
                plain(&case.name),
                plain(why)
            )),
        })?;
        let failed = results.iter().filter(|case| !case.passed).count();
        let passed = results.len() - failed;
        if self.json {
            print::json(&json!({ "passed": passed, "failed": failed, "cases": results }));
        } else {
            print::line(format_args!("{passed} passed, {failed} failed"));
        }
        if let Some(mut file) = xml {
            file.write_all(junit::render(&results).as_bytes())
                .or_refuse(ErrorKind::Setup, "cannot write the JUnit file")?;
        }
        Ok((failed > 0).into())
    }
}
