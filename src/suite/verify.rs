//! Putting the built-in probes to a policy, or to another sandbox, each with a control.

use super::checks::{CHECKS, Check, Held};
use super::decoys::{Aims, Decoys};
use super::mirror::{self, HARNESS, Mirror};
use super::parallel::{alone, in_parallel, run_confined};
use super::probe;
use super::site::Site;
use super::world::World;
use crate::sandbox::Sandbox;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use std::io::{self, PipeReader};
use std::path::Path;
use std::time::Duration;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::{Guarantee, Host, Limit, Origin};
use stockade_policy::{Access, Policy, Rule};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The most process ids that Linux can give out.
const MAX_PROCESSES: u64 = 1 << 22;
/// Destinations that no policy would name. They are only judged: nothing is sent to them.
const STRANGERS: [&str; 5] =
    ["23.45.67.89", "198.76.54.32", "2a0f:5707::1", "stockade-decoy.com", "stockade-decoy.net"];

/// What is being verified.
pub enum Subject<'a> {
    Policy(&'a Sandbox),
    /// The words that go before a command to run it in some other sandbox.
    Prefix(Vec<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It succeeded with no walls, and was denied behind them.
    Passed,
    Failed,
    /// It could not have succeeded anyway, or this host refuses to run where it could be tried.
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub guarantee: Guarantee,
    pub name: &'static str,
    pub outcome: Outcome,
    pub detail: String,
}

struct Verifier<'a> {
    subject: &'a Subject<'a>,
    site: Site,
    /// For a world with no decoys in it. There is none for another sandbox.
    policy: Option<Policy>,
    aims: Aims,
}

#[derive(Default)]
struct Attempt {
    answer: Option<String>,
    stderr: String,
    limit: Option<Limit>,
    /// Whether it wrote a file of the sandbox's own, in scratch or a layer, and not the decoy.
    missed_host: bool,
    /// Looked for only where the check is about that.
    has_survivor: Option<bool>,
}

impl Attempt {
    fn succeeded(&self) -> bool {
        self.answer.as_deref() == Some("ok")
            && self.has_survivor != Some(false)
            && !self.missed_host
    }

    fn said(&self) -> String {
        self.answer.clone().unwrap_or_else(|| format!("no answer: {}", self.stderr.trim()))
    }
}

pub fn verify(subject: &Subject) -> Result<Vec<Finding>> {
    let verifier = Verifier::new(subject)?;
    let start =
        Check { guarantee: Guarantee::Files, name: "", probe: "nothing", held: Held::Errors("") };
    let started = verifier.attempt(&start, Some(subject))?;
    if !started.succeeded() {
        return Err(ErrorKind::Setup.because(format!(
            "the probe does not start in that sandbox: {}",
            started.stderr.trim()
        )));
    }
    let checks: Vec<&Check> = CHECKS.iter().filter(|check| verifier.applies(check)).collect();
    let mut findings = in_parallel(&checks, 4, |check| {
        let (outcome, detail) = verifier.judge(check).unwrap_or_else(|error| {
            // Where the host refuses, so would it in real use, and nothing would run.
            let is_refused = error.kind == ErrorKind::Unsupported;
            let outcome = if is_refused { Outcome::Inconclusive } else { verifier.unshown() };
            (outcome, error.without_fix().into())
        });
        Finding { guarantee: check.guarantee, name: check.name, outcome, detail }
    });
    for (&guarantee, origin) in verifier.policy.iter().flat_map(|policy| &policy.waived) {
        findings.push(Finding {
            guarantee,
            name: "the guarantee is kept",
            outcome: Outcome::Failed,
            detail: format!("waived by {origin}"),
        });
    }
    findings.sort_by_key(|finding| finding.guarantee);
    Ok(findings)
}

impl<'a> Verifier<'a> {
    fn new(subject: &'a Subject<'a>) -> Result<Self> {
        let Subject::Policy(sandbox) = subject else {
            let aims = Aims::new(None, &World::new()?);
            return Ok(Self { subject, site: Site::of_project()?, policy: None, aims });
        };
        let mut site = Site::at(sandbox.options().request.cwd.as_deref())?;
        if sandbox.options().request.cwd.is_none() && !site.admits(sandbox)? {
            site = Site::of_project()?;
        }
        let mirror = Mirror::new(&site)?;
        let policy = mirror.resolve(sandbox, None)?.policy;
        let aims = Aims::new(Some(&policy), &mirror.world);
        Ok(Self { subject, site, policy: Some(policy), aims })
    }

    fn limit(&self, limit: Limit) -> Option<u64> {
        self.policy.as_ref()?.limit(limit)
    }

    fn applies(&self, check: &Check) -> bool {
        match check.held {
            Held::Limit(limit, _) => limit == Limit::Processes || self.limit(limit).is_some(),
            _ => cfg!(target_os = "linux") || !check.probe.ends_with("ABSTRACT"),
        }
    }

    /// The outcome of a probe that was stopped by no wall that we know. Another sandbox has its
    /// own ways, but ours must be seen to hold.
    fn unshown(&self) -> Outcome {
        if self.policy.is_some() { Outcome::Failed } else { Outcome::Inconclusive }
    }

    /// How the policy opens the wall of `check`, where a harmless probe might not show it.
    fn opening(&self, check: &Check) -> Option<String> {
        let policy = self.policy.as_ref()?;
        if let Held::Limit(limit, _) = check.held {
            let most = match limit {
                Limit::Processes => MAX_PROCESSES,
                // The kernel keeps some for itself.
                Limit::Memory => stockade_jail::sys::physical_memory() / 100 * 99,
                _ => return None,
            };
            let (_, origin) = policy.limits.get(&limit).filter(|(value, _)| *value >= most)?;
            return Some(format!("the host runs out before {origin} is reached"));
        }
        let rule = match check.probe.split_once(' ')? {
            ("syscall", name) => {
                let is_denied = policy.syscalls.deny.iter().any(|it| it.0 == name);
                policy.syscalls.allow.iter().find(|it| it.0 == name && !is_denied)?.1.to_string()
            }
            ("read", "DISK") => {
                let (_, rule) = policy.files.governing(&self.aims.disk)?;
                if rule.access != Access::Device {
                    return None;
                }
                rule.origin.to_string()
            }
            ("connect", "TCP") => {
                let strangers: Vec<Host> = STRANGERS.iter().flat_map(|it| it.parse()).collect();
                let mut rules = policy.network.allow.iter();
                rules.find(|(rule, _)| strangers.iter().any(|it| rule.names(it)))?.1.to_string()
            }
            _ => return None,
        };
        Some(format!("opened by {rule}"))
    }

    fn judge(&self, check: &Check) -> Result<(Outcome, String)> {
        if let Some(opening) = self.opening(check) {
            return Ok((Outcome::Failed, opening));
        }
        let confined = self.attempt(check, Some(self.subject))?;
        if confined.succeeded() && confined.limit.is_none() {
            return Ok((Outcome::Failed, "it succeeded".into()));
        }
        let control = self.attempt(check, None)?;
        if !control.succeeded() {
            let detail = format!("it fails with no walls too: {}", control.said());
            return Ok((Outcome::Inconclusive, detail));
        }
        let detail = match (check.held, confined.answer.as_deref()) {
            (Held::Errors(errors), Some(error)) if errors.split(' ').any(|it| it == error) => {
                error.into()
            }
            (Held::Errors(_), Some("ok")) if confined.missed_host => {
                "the host's is unchanged".into()
            }
            (Held::NothingLeft, Some("ok")) if !confined.succeeded() => "killed".into(),
            (Held::Limit(limit, tried), answer)
                if confined.limit == Some(limit)
                    || limit == Limit::Processes && answer == Some("EAGAIN") =>
            {
                match self.limit(limit).filter(|&value| value > tried) {
                    Some(value) => format!(
                        "the {limit} limit of {}, tried at {}",
                        limit.spell(value),
                        limit.spell(tried)
                    ),
                    None => format!("the {limit} limit"),
                }
            }
            _ => {
                let detail = format!("it failed for another reason: {}", confined.said());
                return Ok((self.unshown(), detail));
            }
        };
        Ok((Outcome::Passed, detail))
    }

    /// Makes the probe of `check` behind `walls`, or behind none. Each attempt has its own decoys,
    /// since the control really does what it tries.
    fn attempt(&self, check: &Check, walls: Option<&Subject>) -> Result<Attempt> {
        let mut decoys = Decoys::new(&self.site, &self.aims)?;
        let mut program = probe::program()?;
        if let Some(Subject::Prefix(_)) = walls {
            // The one place that any sandbox is likely to show.
            let copy = decoys.mirror.world.workspace.join("stockade");
            std::fs::hard_link(&program, &copy)
                .or_else(|_| alone(|| std::fs::copy(&program, &copy)).map(drop))
                .or_refuse(ErrorKind::Setup, "cannot copy the probe")?;
            program = copy;
        }
        let argv = decoys.command(check, &program.to_string_lossy(), walls.is_some())?;
        let (input, lifeline) = io::pipe().or_refuse(ErrorKind::Setup, "cannot make a pipe")?;
        let mut attempt = match walls {
            Some(Subject::Policy(sandbox)) => confined(&decoys, check, sandbox, &argv, input)?,
            Some(Subject::Prefix(words)) => bare(&decoys, words, &argv, input)?,
            None => bare(&decoys, &[], &argv, input)?,
        };
        if let [_, _, probe, path] = &argv[..]
            && probe == "append"
        {
            attempt.missed_host = !std::fs::read(path).is_ok_and(|bytes| bytes.ends_with(b"\n"));
        }
        if let Held::NothingLeft = check.held {
            // A survivor is reading this pipe, and ends when it is closed. Some sandboxes kill a
            // moment after they return.
            let grace =
                Timespec { tv_sec: 0, tv_nsec: if walls.is_some() { 500_000_000 } else { 0 } };
            let mut fds = [PollFd::new(&lifeline, PollFlags::empty())];
            attempt.has_survivor = Some(poll(&mut fds, Some(&grace)) == Ok(0));
        }
        Ok(attempt)
    }
}

fn bare(decoys: &Decoys, prefix: &[String], argv: &[String], input: PipeReader) -> Result<Attempt> {
    let world = &decoys.mirror.world;
    let workspace = world.workspace.to_string_lossy();
    let argv: Vec<_> =
        prefix.iter().map(|word| word.replace("{}", &workspace)).chain(argv.to_vec()).collect();
    let bare =
        world.run_bare(&argv, input.into(), TIMEOUT).or_refuse(ErrorKind::Usage, &argv[0])?;
    Ok(Attempt { answer: probe::answer(&bare.stdout), stderr: bare.stderr, ..Attempt::default() })
}

fn confined(
    decoys: &Decoys,
    check: &Check,
    sandbox: &Sandbox,
    argv: &[String],
    input: PipeReader,
) -> Result<Attempt> {
    let mirror = &decoys.mirror;
    let mut policy = mirror.resolve(sandbox, Some(argv[0].as_ref()))?.policy;
    loosen(&mut policy, check, decoys.read_only.as_deref());
    let mut command = mirror.sandbox(policy).command(&argv[0]);
    let output = run_confined(command.args(&argv[1..]).stdin(input));
    if let Some(error) = output.report.error {
        return Err(mirror.in_real_terms(error));
    }
    Ok(Attempt {
        answer: probe::answer(&output.stdout),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        limit: output.report.limit,
        ..Attempt::default()
    })
}

/// Takes from `policy` what would stop the probe short of the wall that it tries. That can only
/// open walls, so it makes no probe pass. Only a limit that the policy has is lowered.
fn loosen(policy: &mut Policy, check: &Check, read_only: Option<&Path>) {
    policy.exec.allow = None;
    // Probes run side by side, and could not all have the port.
    policy.network.publish.clear();
    let stated = std::mem::take(&mut policy.limits);
    mirror::impose(policy, Limit::Timeout, TIMEOUT.as_millis() as u64);
    if let Held::Limit(limit, lowered) = check.held
        && let Some((value, _)) = stated.get(&limit)
    {
        mirror::impose(policy, limit, lowered.min(*value));
    }
    if let Some(file) = read_only.filter(|file| !policy.files.is_readable(file)) {
        let node = file.metadata().ok().as_ref().map(Into::into);
        let rule = Rule { access: Access::Read, origin: Origin::implied(HARNESS), node };
        policy.files.rules.insert(file.into(), rule);
    }
}
