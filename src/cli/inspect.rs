//! The commands that look at a policy without running anything: `check`, `why`, `doctor`, `pin`, `profiles`.

use super::policy_flags::PolicyFlags;
use super::print::{self, BAD, DOUBTFUL, FAINT, GOOD, paint, plain, tell};
use crate::{Operation, Sandbox};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::{Host, built_in_profiles, read_text, user_profiles};
use stockade_policy::text::{nearest, quoted};

#[derive(clap::Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the profile that macOS would be given
    #[arg(long, value_name = "seatbelt", value_parser = ["seatbelt"], hide_possible_values = true, conflicts_with = "json")]
    emit: Option<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Check {
    pub fn main(self) -> Result<u8> {
        let policy = self.policy.interactive().check()?;
        if self.emit.is_some() {
            print::line(plain(stockade_policy::plan::seatbelt::emit(&policy.0)?.trim_end()));
            return Ok(0);
        }
        let lines = policy.lines();
        let warnings = policy.warnings();
        if self.json {
            let cwd = policy.working_directory().to_string_lossy();
            print::json(
                &serde_json::json!({ "cwd": cwd, "digest": policy.digest(), "rules": lines, "warnings": warnings }),
            );
            return Ok(0);
        }
        for line in lines {
            let value = line.value.escape_debug().to_string();
            print::line(format_args!(
                "{:9} {value:44} {}",
                line.kind,
                paint(FAINT, format_args!("# {}", line.origin))
            ));
        }
        for warning in &warnings {
            tell(DOUBTFUL, format_args!("warning: {warning}"));
        }
        Ok(0)
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Asked {
    Read,
    Write,
    Exec,
    Connect,
    Request,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  stockade why read ~/.ssh/id_rsa\n  stockade why -p ci.toml connect api.example.com:443\n  stockade why -p ci.toml request 'POST https://api.example.com/v1/chat'\n\nExit status: 0 if allowed, 1 if denied."
)]
pub struct Why {
    /// Print JSON
    #[arg(long)]
    json: bool,
    operation: Asked,
    /// A path; for exec also a program's name, for connect also HOST[:PORT], and for request 'METHOD URL'
    target: OsString,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Why {
    pub fn main(self) -> Result<u8> {
        let policy = self.policy.interactive().as_enforced_here()?;
        let target = Path::new(&self.target);
        let text = self.target.to_string_lossy();
        let of_path = |operation, path: &Path| {
            policy.judge_path(operation, path).or_refuse(ErrorKind::Usage, quoted(path))
        };
        let verdict = match self.operation {
            Asked::Read => of_path(Operation::Read, target)?,
            Asked::Write => of_path(Operation::Write, target)?,
            Asked::Exec if text.contains('/') => of_path(Operation::Exec, target)?,
            Asked::Exec => of_path(
                Operation::Exec,
                &stockade_policy::exec::find(&self.target, &policy.0.cwd, &policy.0.env)?,
            )?,
            Asked::Connect if text.contains('/') && !text.contains("://") => {
                of_path(Operation::Connect, target)?
            }
            Asked::Connect => {
                let (host, port) =
                    Host::with_port(&text, 443).map_err(|cause| ErrorKind::Usage.because(cause))?;
                policy.judge_connection(&host, port)
            }
            Asked::Request => {
                let (method, url) = text.trim().split_once(' ').unwrap_or(("GET", &text));
                policy.judge_request(&method.to_uppercase(), url.trim())?
            }
        };
        if self.json {
            print::json(&verdict);
        } else {
            let answer =
                if verdict.allowed { paint(GOOD, "allowed") } else { paint(BAD, "denied") };
            print::line(format_args!(
                "{answer} {} (rule: {})",
                quoted(&verdict.target),
                plain(&verdict.rule)
            ));
            if let Some(hint) = &verdict.hint {
                print::line(format_args!("allow it with {hint}"));
            }
        }
        Ok((!verdict.allowed).into())
    }
}

pub fn doctor(json: bool) -> Result<u8> {
    let diagnosis = crate::doctor::diagnose()?;
    if json {
        print::json(&diagnosis);
    } else {
        for finding in diagnosis.guarantees.iter().chain(&diagnosis.features) {
            let mark = if finding.available { paint(GOOD, "yes") } else { paint(BAD, "no ") };
            let mut detail = finding.detail.clone();
            if let Some(fix) = &finding.fix {
                detail += &format!("\nfix: {fix}");
            }
            print::line(format_args!(
                "{mark} {:11} {}",
                finding.name,
                plain(detail.replace('\n', "\n                "))
            ));
        }
    }
    Ok(diagnosis.guarantees.iter().any(|finding| !finding.available).into())
}

pub fn pin(programs: &[OsString]) -> Result<u8> {
    let mut bare = Sandbox::new();
    bare.rules().extends = Some(Vec::new());
    bare.rules().env.pass = vec!["PATH".into()];
    let policy = bare.check()?;
    let pins = programs.iter().map(|name| policy.pin(name)).collect::<Result<BTreeMap<_, _>>>()?;
    let fragment = toml::to_string(&BTreeMap::from([("exec", BTreeMap::from([("pins", pins)]))]));
    print::line(plain(
        fragment.or_refuse(ErrorKind::Usage, "a profile cannot hold that path")?.trim_end(),
    ));
    Ok(0)
}

pub fn profiles(wanted: Option<&str>) -> Result<u8> {
    let built_in =
        built_in_profiles().iter().map(|(name, text)| (name.to_string(), text.to_string()));
    let own = user_profiles()
        .into_iter()
        .map(|(name, path)| (name, read_text(&path).unwrap_or_default()));
    let all: Vec<_> = built_in.chain(own).collect();
    let Some(wanted) = wanted else {
        for (name, text) in &all {
            let comment: Vec<_> = text.lines().map_while(|line| line.strip_prefix("# ")).collect();
            let comment = comment.join(" ");
            let first_sentence = comment.split_inclusive(". ").next().unwrap_or("").trim();
            print::line(plain(format_args!("{name:12} {first_sentence}")));
        }
        return Ok(0);
    };
    let (_, text) = all.iter().find(|(name, _)| name == wanted).ok_or_else(|| {
        let meant = nearest(wanted, all.iter().map(|(name, _)| &**name)).unwrap_or_default();
        ErrorKind::Usage
            .because(format!("no profile is called {}; did you mean `{meant}`?", quoted(wanted)))
    })?;
    for line in text.lines() {
        print::line(plain(line));
    }
    Ok(0)
}
