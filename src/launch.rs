//! The way from a [`Command`](crate::Command) to a running process.

use crate::command::{Handle, Output};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::plan::{Job, Setup};
use crate::platform::Enclosure;
use crate::policy::Policy;
use crate::profile::Digest;
use crate::report::Report;
use crate::sandbox::Sandbox;
use crate::supervise::{Ended, Instance, Pipes, Run, Services, Stdio, Terminal, Wiring};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Default)]
pub struct Invocation {
    pub sandbox: Sandbox,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub sha256: Option<Digest>,
    pub forwards_signals: bool,
}

pub struct Launched {
    run: Run,
    pub pipes: Pipes,
}

const STREAMS: &str = "cannot connect the standard streams";

impl Invocation {
    fn resolve(&self) -> Result<Policy> {
        let mut sandbox = self.sandbox.clone();
        sandbox.request.cwd = self.cwd.clone().or(sandbox.request.cwd);
        sandbox.request.pin = self.sha256.map(|digest| (self.argv[0].clone(), digest));
        sandbox.rules.env.set.extend(self.env.clone());
        sandbox.resolve()
    }

    pub fn launch(&self, stdio: [Stdio; 3]) -> Result<Launched> {
        if self.argv.iter().any(|argument| argument.as_encoded_bytes().contains(&0)) {
            return Err(ErrorKind::Usage.because("an argument has a NUL in it"));
        }
        let policy = Arc::new(self.resolve()?);
        let program = policy.program(&self.argv[0], &policy.cwd, false, false)?;
        let (mut wiring, streams) =
            Wiring::new(stdio, &policy).or_refuse(ErrorKind::Usage, STREAMS)?;
        let terminal = Terminal::new(std::mem::take(&mut wiring.terminal), self.forwards_signals);
        let mut terminal = terminal.or_refuse(ErrorKind::Setup, STREAMS)?;
        let setup = Arc::new(Setup {
            arguments: if self.sandbox.explain { self.argv.clone() } else { Vec::new() },
            pinned_script: program.path.file_name().filter(|_| program.is_script).map(Into::into),
            guarded_streams: std::mem::take(&mut wiring.guarded),
            terminal: terminal
                .as_ref()
                .map(Terminal::settings)
                .transpose()
                .or_refuse(ErrorKind::Setup, STREAMS)?,
            ..self.sandbox.setup(&policy)
        });
        let (events, theirs) = UnixStream::pair().or_refuse(ErrorKind::Setup, STREAMS)?;
        let job = Job {
            id: 0,
            program,
            argv: self.argv.clone(),
            cwd: policy.cwd.clone(),
            env: BTreeMap::new(),
            streams,
            events: theirs.into(),
            is_last: true,
            has_terminal: terminal
                .as_ref()
                .is_some_and(|it| it.wants_keys && it.is_in_foreground()),
        };
        let signals = self.forwards_signals.then(Run::catch_signals).transpose()?;
        let (enclosure, mut outlets) = Enclosure::build(&policy, &setup, Some(&job))?;
        if let Some((terminal, private)) = terminal.as_mut().zip(outlets.terminal.take()) {
            wiring.relays.extend(terminal.attach(private).or_refuse(ErrorKind::Setup, STREAMS)?);
        }
        let Sandbox { listener, approver, .. } = &self.sandbox;
        let instance =
            Instance::new(policy, enclosure, setup.explain, listener.clone(), approver.clone());
        let services = Services::new(&instance, setup, outlets)
            .or_refuse(ErrorKind::Setup, "cannot serve the sandbox")?;
        let pipes = std::mem::take(&mut wiring.pipes);
        Ok(Launched {
            run: Run::start(instance, Some(services), (job, events), wiring, terminal, signals)?,
            pipes,
        })
    }

    pub fn refused(&self, error: Error) -> Output {
        let mut report = Report::refused(error);
        report.program.path = self.argv[0].to_string_lossy().into_owned();
        Output { report, stdout: Vec::new(), stderr: Vec::new() }
    }
}

impl Launched {
    pub fn handle(&self) -> Handle {
        Handle { instance: self.run.instance.clone(), id: self.run.id, owns_sandbox: true }
    }

    pub fn wait(self) -> Output {
        drop(self.pipes);
        let Ended { report, outputs: [stdout, stderr] } = self.run.wait();
        Output { report, stdout, stderr }
    }
}
