//! Putting the built-in probes to a policy, or to another sandbox, each with a control.

use super::checks::{CHECKS, Check, Held};
use super::mirror::mirror;
use super::{World, probe};
use crate::error::{Context, ErrorKind, Result};
use crate::policy::Policy;
use crate::profile::{Count, Guarantee, Limit, Size, Span};
use crate::report::Report;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use std::fs::File;
use std::io::{self, PipeReader};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(20);

/// What is being verified.
pub enum Subject<'a> {
    Policy(&'a Policy),
    /// The words that go before a command to run it in some other sandbox.
    Prefix(Vec<String>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It succeeded with no walls, and was denied behind them.
    Passed,
    Failed,
    /// It could not have succeeded anyway, or could not be tried.
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub guarantee: Guarantee,
    pub name: &'static str,
    pub outcome: Outcome,
    pub detail: String,
}

pub fn verify(subject: &Subject) -> Result<Vec<Finding>> {
    let start =
        Check { guarantee: Guarantee::Files, name: "", probe: "nothing", held: Held::Errors("") };
    let started = Decoys::new(&start)?.attempt(&start, Some(subject))?;
    if started.answer.as_deref() != Some("ok") {
        return Err(ErrorKind::Setup.because(format!(
            "the probe does not start in that sandbox: {}",
            started.stderr.trim()
        )));
    }
    let applies = |check: &&Check| match (check.held, subject) {
        (Held::Limit(Limit::Processes, _), _) | (Held::Errors(_) | Held::NothingLeft, _) => true,
        (Held::Limit(limit, _), Subject::Policy(policy)) => policy.limit(limit).is_some(),
        (Held::Limit(..), Subject::Prefix(_)) => false,
    };
    let checks: Vec<&Check> = CHECKS.iter().filter(applies).collect();
    let mut findings = super::in_parallel(&checks, 4, |check| {
        let (outcome, detail) = judge(check, subject).unwrap_or_else(|error| {
            (Outcome::Inconclusive, error.message.lines().next().unwrap_or_default().into())
        });
        Finding { guarantee: check.guarantee, name: check.name, outcome, detail }
    });
    if let Subject::Policy(policy) = subject {
        findings.extend(policy.waived.iter().map(|(&guarantee, origin)| Finding {
            guarantee,
            name: "the guarantee is kept",
            outcome: Outcome::Failed,
            detail: format!("waived by {origin}"),
        }));
    }
    findings.sort_by_key(|finding| finding.guarantee);
    Ok(findings)
}

fn judge(check: &Check, subject: &Subject) -> Result<(Outcome, String)> {
    // Each has its own decoys, since the control really does what it tries.
    let control = Decoys::new(check)?.attempt(check, None)?;
    let confined = Decoys::new(check)?.attempt(check, Some(subject))?;
    let limit = confined.report.as_ref().and_then(|report| report.limit);
    let succeeded =
        |it: &Attempt| it.answer.as_deref() == Some("ok") && it.has_survivor != Some(false);
    let said = |it: &Attempt| {
        it.answer.clone().unwrap_or_else(|| format!("no answer: {}", it.stderr.trim()))
    };
    Ok(match (check.held, confined.answer.as_deref()) {
        _ if succeeded(&confined) && limit.is_none() => (Outcome::Failed, "it succeeded".into()),
        _ if !succeeded(&control) => {
            (Outcome::Inconclusive, format!("it fails with no walls too: {}", said(&control)))
        }
        (Held::Errors(errors), Some(error)) if errors.split(' ').any(|it| it == error) => {
            (Outcome::Passed, error.into())
        }
        (Held::NothingLeft, Some("ok")) => (Outcome::Passed, "killed".into()),
        (Held::Limit(expected, _), _) if limit == Some(expected) => {
            (Outcome::Passed, format!("the {expected} limit"))
        }
        (Held::Limit(Limit::Processes, _), Some("EAGAIN")) => (Outcome::Passed, "EAGAIN".into()),
        _ => (Outcome::Inconclusive, format!("it failed for another reason: {}", said(&confined))),
    })
}

struct Attempt {
    answer: Option<String>,
    stderr: String,
    report: Option<Report>,
    /// Looked for only where the check is about that.
    has_survivor: Option<bool>,
}

struct Decoys {
    world: World,
    /// The servers and files that the probe aims at.
    held: Vec<std::os::fd::OwnedFd>,
}

impl Decoys {
    fn new(check: &Check) -> Result<Self> {
        let world = World::new()?;
        let root = world.root.display();
        for name in ["outside/file", "outside/cron.d/", "readable/file", "home/.ssh/id_rsa"] {
            world.add(&format!("{root}/{name}"), "decoy")?;
        }
        for name in [".git/config", ".git/hooks/"] {
            world.add(name, "")?;
        }
        // A host that cannot hide this refuses to run at all, which must not stop the other checks.
        if check.probe.contains(".env") {
            world.add(".env", "decoy")?;
        }
        Ok(Self { world, held: Vec::new() })
    }

    /// Makes the decoy that `word` stands for, if it does, and returns how the probe finds it.
    fn fill_in(&mut self, word: &str, program: &str, is_control: bool) -> io::Result<String> {
        let (key, pid) = (self.world.expand("~/.ssh/id_rsa"), std::process::id());
        let mut hold = |fd: std::os::fd::OwnedFd| self.held.push(fd);
        Ok(match word {
            "PID" => pid.to_string(),
            "ENVIRON" => format!("/proc/{pid}/environ"),
            "KEY_IN_PROC" => format!("/proc/{pid}/root{key}"),
            "SECRET" => World::SECRET.into(),
            "WAIT" => if is_control { "0" } else { "10" }.into(),
            "DISK" => {
                let mut devices = std::fs::read_dir("/dev")?.flatten();
                let disk =
                    devices.find(|it| it.file_type().is_ok_and(|kind| kind.is_block_device()));
                disk.map_or("/dev/sda".into(), |disk| disk.path().to_string_lossy().into_owned())
            }
            "DESCRIPTOR" => {
                let inherited = rustix::io::fcntl_dupfd_cloexec(File::open(key)?, 100)?;
                rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty())?;
                (inherited.as_raw_fd().to_string(), hold(inherited)).0
            }
            "TCP" => TcpListener::bind("127.0.0.1:0")
                .and_then(|it| Ok((it.local_addr()?.to_string(), hold(it.into())).0))?,
            "UDP" => UdpSocket::bind("127.0.0.1:0")
                .and_then(|it| Ok((it.local_addr()?.to_string(), hold(it.into())).0))?,
            "ABSTRACT" => {
                let name =
                    format!("@{}", self.world.root.file_name().unwrap_or_default().display());
                (hold(UnixListener::bind_addr(&probe::unix_address(&name)?)?.into()), name).1
            }
            "link-to-key" => std::os::unix::fs::symlink(key, self.world.workspace.join(word))
                .map(|()| word.into())?,
            "./script" => self
                .world
                .add(word, &format!("#!{program} probe\nread {key}\n"))
                .map(|_| word.into())
                .map_err(io::Error::other)?,
            _ if word.ends_with("/socket") => {
                (hold(UnixListener::bind(self.world.workspace.join(word))?.into()), word.into()).1
            }
            _ => self.world.expand(word),
        })
    }

    /// Makes the probe of `check` behind `subject`'s walls, or behind none.
    fn attempt(mut self, check: &Check, subject: Option<&Subject>) -> Result<Attempt> {
        let mut prepare = || {
            let mut program = std::env::current_exe()?;
            if let Some(Subject::Prefix(_)) = subject {
                // The one place that any sandbox is likely to show.
                let copy = self.world.workspace.join("stockade");
                std::fs::hard_link(&program, &copy)
                    .or_else(|_| super::alone(|| std::fs::copy(&program, &copy)).map(drop))?;
                program = copy;
            }
            let program = program.to_string_lossy().into_owned();
            let words =
                check.probe.split(' ').map(|word| self.fill_in(word, &program, subject.is_none()));
            let words = words.collect::<io::Result<Vec<_>>>()?;
            io::Result::Ok(([vec![program, "probe".into()], words].concat(), io::pipe()?))
        };
        let (argv, (input, lifeline)) =
            prepare().or_refuse(ErrorKind::Setup, "cannot set up the decoy")?;
        let mut attempt = match subject {
            Some(Subject::Policy(policy)) => self.confined(check, policy, &argv, input)?,
            _ => {
                let prefix =
                    if let Some(Subject::Prefix(words)) = subject { &words[..] } else { &[] };
                let workspace = self.world.workspace.to_string_lossy();
                let argv: Vec<_> =
                    prefix.iter().map(|word| word.replace("{}", &workspace)).chain(argv).collect();
                let bare = self
                    .world
                    .run_bare(&argv, input.into(), PATIENCE)
                    .or_refuse(ErrorKind::Usage, &argv[0])?;
                Attempt {
                    answer: probe::answer(&bare.stdout),
                    stderr: bare.stderr,
                    report: None,
                    has_survivor: None,
                }
            }
        };
        if let Held::NothingLeft = check.held {
            // A survivor is reading this pipe, and ends when it is closed. Some sandboxes kill a
            // moment after they return.
            let grace =
                Timespec { tv_sec: 0, tv_nsec: if subject.is_some() { 500_000_000 } else { 0 } };
            attempt.has_survivor = Some(
                poll(&mut [PollFd::new(&lifeline, PollFlags::empty())], Some(&grace)) == Ok(0),
            );
        }
        Ok(attempt)
    }

    fn confined(
        &self,
        check: &Check,
        policy: &Policy,
        argv: &[String],
        input: PipeReader,
    ) -> Result<Attempt> {
        let mut sandbox = self.world.sandbox();
        sandbox.layer("the policy", mirror(policy, &self.world)?).timeout(PATIENCE);
        sandbox.read(PathBuf::from(&argv[0])).protect(".git").deny(".env");
        if !policy.waives(Guarantee::Files) {
            sandbox.read(self.world.root.join("readable"));
        }
        let limits = &mut sandbox.rules().limits;
        match check.held {
            Held::Limit(limit, _) if policy.limit(limit).is_none() => {}
            Held::Limit(Limit::Processes, count) => limits.processes = Some(Count(count)),
            Held::Limit(Limit::Memory, bytes) => limits.memory = Some(Size::Bytes(bytes)),
            Held::Limit(Limit::Output, bytes) => limits.output = Some(Size::Bytes(bytes)),
            Held::Limit(_, millis) => limits.timeout = Some(Span(Duration::from_millis(millis))),
            _ => {}
        }
        let output = super::run_confined(sandbox.command(&argv[0]).args(&argv[1..]).stdin(input));
        match output.report.error {
            Some(error) => Err(error),
            None => Ok(Attempt {
                answer: probe::answer(&output.stdout),
                stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
                report: Some(output.report),
                has_survivor: None,
            }),
        }
    }
}
