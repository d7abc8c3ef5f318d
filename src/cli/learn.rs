//! `stockade learn`.

use super::policy_flags::PolicyFlags;
use super::print::{DOUBTFUL, GOOD, confirm, tell};
use super::run::{create_record, summarise};
use crate::Profile;
use crate::learn::{HEADER, Lessons};
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::{Reference, parse_toml, stack};
use stockade_policy::text::quoted;

const MAX_RUNS: usize = 50;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  stockade learn -o build.toml -- make\n\nExit status: 0 if the command worked with the profile written, 1 if not."
)]
pub struct Learn {
    /// Where to write the profile
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Grant what is refused and run again without asking: only for a program that you trust
    #[arg(long)]
    yes: bool,
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    argv: Vec<OsString>,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Learn {
    /// The policy that was given, as one profile that can be used from anywhere.
    fn base(&self) -> Result<Profile> {
        let mut extends = Vec::new();
        for given in &self.policy.profile {
            let is_path = Reference::is_path(&given.to_string_lossy());
            let given = if is_path {
                given.canonicalize().or_refuse(ErrorKind::Profile, quoted(given))?
            } else {
                given.clone()
            };
            if self.output.canonicalize().is_ok_and(|output| output == given) {
                return Err(
                    ErrorKind::Usage.because("the profile written cannot be one that it extends")
                );
            }
            extends.push(given.to_string_lossy().into_owned());
        }
        let layers =
            stack(&Vec::from_iter(self.policy.profile.iter().cloned().map(Reference::NameOrPath)))?;
        if layers.iter().any(|layer| layer.origin("", 0, "").is_from("workspace")) {
            extends.insert(0, "workspace".into());
        }
        let mut base = self.policy.rules();
        base.extends = Some(extends);
        Ok(base)
    }

    pub fn main(self) -> Result<u8> {
        let existing = std::fs::read(&self.output).unwrap_or_default();
        if !existing.is_empty() && !existing.starts_with(HEADER.as_bytes()) {
            return Err(ErrorKind::Usage.because(format!(
                "{} exists, and `learn` did not write it",
                quoted(&self.output)
            )));
        }
        let given = self.policy.interactive();
        let base = self.base()?;
        let policy = given.check()?.0;
        let command = Vec::from_iter(self.argv.iter().map(quoted)).join(" ");
        let save = |lessons: &Lessons| {
            let text = lessons.render(&base, &policy, &command);
            create_record(&self.output)?
                .write_all(text.as_bytes())
                .or_refuse(ErrorKind::Setup, quoted(&self.output))
                .map(|()| text)
        };
        let mut lessons = Lessons::default();
        let mut worked = false;
        for _ in 0..MAX_RUNS {
            // What runs is the very profile that has been written.
            let mut sandbox = given.clone();
            sandbox
                .clear_profiles()
                .layer("learned", parse_toml("learned", &save(&lessons)?)?)
                .keep_from_commands(&self.output);
            let mut command = sandbox.explain(true).command(&self.argv[0]);
            if let Some(digest) = self.policy.sha256 {
                command.sha256(digest);
            }
            let mut report = command.args(&self.argv[1..]).forward_signals().status();
            let before = lessons.clone();
            lessons.learn(&report, &policy);
            worked = report.success();
            let new: Vec<_> =
                lessons.0.iter().filter(|(grant, _)| !before.0.contains_key(grant)).collect();
            for ((key, value), reason) in &new {
                tell(DOUBTFUL, format_args!("grant {key} {}  ({reason})", quoted(value)));
            }
            if worked {
                lessons.narrow_hosts(&report);
            } else if new.is_empty() || report.signal == Some(libc::SIGINT) {
                report.denials.retain(|denial| denial.hint.is_none());
                summarise(&report);
            } else if self.yes || confirm("run again with these grants?", None) {
                continue;
            }
            break;
        }
        save(&lessons)?;
        let wrote = format!("wrote {}", quoted(&self.output));
        if worked {
            tell(GOOD, wrote);
        } else {
            tell(DOUBTFUL, wrote + "; the command has not yet been seen to work with it");
        }
        Ok((!worked).into())
    }
}
