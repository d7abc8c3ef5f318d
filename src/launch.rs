//! The way from a [`Command`](crate::Command) to a running process, and from there to its report.

use crate::audit::Audit;
use crate::command::{Handle, Output};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::plan::{Job, Setup};
use crate::platform::{Enclosure, HeadStart, Outlets};
use crate::policy::{Access, Operation, Policy, exec};
use crate::pool::Pool;
use crate::profile::Digest;
use crate::report::{Denial, Report};
use crate::sandbox::Sandbox;
use crate::scrub::Scrubber;
use crate::stage::Stage;
use crate::supervise::{Ended, Instance, Pipes, Remains, Run, Services, Stdio, Terminal, Wiring};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const STREAMS: &str = "cannot connect the standard streams";

#[derive(Default)]
pub struct Invocation {
    pub sandbox: Sandbox,
    pub session: Option<Instance>,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub sha256: Option<Digest>,
    pub labels: BTreeMap<String, String>,
    pub scrubs_output: bool,
    pub forwards_signals: bool,
    /// For the next launch, if its caller has begun a sandbox already.
    pub head_start: Option<HeadStart>,
}

/// What is needed once a run has ended or been refused.
#[derive(Default)]
struct Records {
    audit: Option<Audit>,
    stage: Option<Stage>,
    scrubber: Scrubber,
    /// Whether `scrubber` has been made from a policy.
    has_policy: bool,
    /// The program's own denial, if that is why it was refused.
    denial: Option<Denial>,
}

pub struct Launched {
    run: Run,
    pub pipes: Pipes,
    owns_sandbox: bool,
    scrubs_output: bool,
    restock: Option<(Pool, Arc<Setup>)>,
    records: Records,
}

impl Invocation {
    /// Starts the command. A refusal comes as its report.
    pub fn launch(&mut self, stdio: [Stdio; 3]) -> std::result::Result<Launched, Box<Report>> {
        let head_start = match &self.sandbox.pool {
            Some(pool) => pool.head_start(),
            None if self.session.is_some() => Arc::default(),
            None => self.head_start.take().unwrap_or_else(HeadStart::for_one).into(),
        };
        let mut records = Records::default();
        self.try_launch(stdio, &head_start, &mut records)
            .map_err(|error| self.refusal(error, records).into())
    }

    fn refusal(&self, error: Error, mut records: Records) -> Report {
        let mut report = Report::refused(error);
        report.program.path = self.argv[0].to_string_lossy().into_owned();
        report.denials.extend(records.denial.take());
        records.stage = None;
        if !records.has_policy {
            records.scrubber = match &self.session {
                Some(session) => Scrubber::of(&session.policy, &self.env),
                None => self.sandbox.scrubber_before_policy(&self.env),
            };
        }
        records.close(&mut report);
        report
    }

    fn try_launch(
        &self,
        stdio: [Stdio; 3],
        head_start: &HeadStart,
        records: &mut Records,
    ) -> Result<Launched> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let policy = self.resolve(records)?;
        records.has_policy = true;
        let cwd = self
            .cwd
            .as_ref()
            .filter(|_| self.session.is_some())
            .map_or(policy.cwd.clone(), |dir| policy.cwd.join(dir));
        // In a session a refusal wastes no sandbox, so the program is examined only to explain one.
        let unexamined = (self.session.is_some() && !self.needs_digest(records))
            .then(|| policy.program_left_to_walls(&self.argv[0], &cwd))
            .flatten();
        let to_explain = unexamined.is_some().then(|| (policy.clone(), cwd.clone()));
        let program = unexamined.map_or_else(|| self.find_program(&policy, &cwd, records), Ok)?;
        let scrubber = self.scrubs_output.then_some(&records.scrubber);
        let (mut wiring, streams) = Wiring::new(stdio, &policy, scrubber, self.session.is_some())
            .or_refuse(ErrorKind::Usage, STREAMS)?;
        let terminal = Terminal::new(std::mem::take(&mut wiring.terminal), self.forwards_signals)
            .or_refuse(ErrorKind::Setup, STREAMS)?;
        let (events, theirs) =
            std::os::unix::net::UnixStream::pair().or_refuse(ErrorKind::Setup, STREAMS)?;
        records
            .audit
            .iter_mut()
            .try_for_each(|audit| audit.start(&policy, &program, &cwd, &records.scrubber))?;
        let job = Job {
            id: NEXT_ID.fetch_add(1, Relaxed),
            program,
            argv: self.argv.clone(),
            cwd,
            env: if self.session.is_some() { self.env.clone() } else { BTreeMap::new() },
            streams,
            events: theirs.into(),
            has_terminal: terminal
                .as_ref()
                .is_some_and(|it| it.wants_keys && it.is_in_foreground()),
        };
        let (pipes, mut restock) = (std::mem::take(&mut wiring.pipes), None);
        let signals = self.forwards_signals.then(Run::catch_signals).transpose()?;
        let (instance, services, terminal) = match &self.session {
            Some(session)
                if terminal.is_some()
                    || !wiring.guarded.is_empty() && !session.enclosure.guards_any_stream() =>
            {
                return Err(ErrorKind::Usage
                    .because("in a session, a terminal or a device must come through a pipe"));
            }
            Some(session) => {
                session.enclosure.spawn(&policy, &job).map(|()| (session.clone(), None, None))?
            }
            None => {
                let setup =
                    Arc::new(self.setup(&policy, &job, &wiring, terminal.as_ref(), records)?);
                let pool = self
                    .sandbox
                    .pool
                    .as_ref()
                    .filter(|_| !wiring.has_files && Pool::can_hold(&policy, &setup));
                restock = pool.map(|pool| (pool.clone(), setup.clone()));
                let warm = pool
                    .and_then(|pool| pool.take(&policy, &setup))
                    .filter(|(warm, _)| warm.spawn(&policy, &job).is_ok());
                let build = || Enclosure::build(&policy, &setup, Some(&job), head_start);
                let built = warm.map_or_else(build, Ok)?;
                self.serve_sandbox(policy, setup, built, &mut wiring, terminal)?
            }
        };
        let run = Run::start(instance, services, (job, events), wiring, terminal, signals);
        let run = run.map_err(|error| {
            let explain =
                |(policy, cwd): (Arc<_>, PathBuf)| self.find_program(&policy, &cwd, records).err();
            to_explain.and_then(explain).unwrap_or(error)
        })?;
        let (owns_sandbox, scrubs_output) = (self.session.is_none(), self.scrubs_output);
        Ok(Launched {
            run,
            pipes,
            owns_sandbox,
            scrubs_output,
            restock,
            records: std::mem::take(records),
        })
    }

    fn resolve(&self, records: &mut Records) -> Result<Arc<Policy>> {
        let mut sandbox = self.sandbox.clone();
        records.audit = sandbox
            .audit
            .as_deref()
            .map(|path| Audit::new(path, &self.labels, &self.argv))
            .transpose()?;
        let variables =
            self.env.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        if self
            .argv
            .iter()
            .map(|it| it.as_encoded_bytes())
            .chain(variables)
            .any(|text| text.contains(&0))
        {
            return Err(ErrorKind::Usage.because("an argument or a variable has a NUL in it"));
        }
        if let Some(session) = &self.session {
            records.scrubber = Scrubber::of(&session.policy, &self.env);
            session.policy.admit_session_variables(&self.env)?;
            return Ok(session.policy.clone());
        }
        records.stage = sandbox.stage.as_deref().map(Stage::open_or_create).transpose()?;
        sandbox.request.reserved.extend(
            records.stage.as_ref().map(|stage| (stage.path().into(), Access::Deny, "the stage")),
        );
        sandbox.request.cwd = self.cwd.clone().or(sandbox.request.cwd);
        sandbox.request.pin = self.sha256.map(|digest| (self.argv[0].clone(), digest));
        sandbox.rules.env.set.extend(self.env.clone());
        let policy = sandbox.resolve_to_run()?;
        records.scrubber = Scrubber::of(&policy, &BTreeMap::new());
        Ok(policy)
    }

    fn needs_digest(&self, records: &Records) -> bool {
        records.audit.is_some() || self.sha256.is_some()
    }

    fn find_program(
        &self,
        policy: &Policy,
        cwd: &std::path::Path,
        records: &mut Records,
    ) -> Result<crate::policy::Program> {
        let (name, is_in_session) = (&self.argv[0], self.session.is_some());
        let found = policy
            .program(name, cwd, is_in_session || policy.is_staged, self.needs_digest(records))
            .inspect_err(|error| {
                let path = exec::find(name, cwd, &policy.env)
                    .ok()
                    .filter(|_| error.kind == ErrorKind::NotAllowed);
                records.denial = path
                    .and_then(|path| policy.judge_path(Operation::Exec, &path).ok())
                    .map(|it| Denial::new(Operation::Exec, it));
            })?;
        match self.sha256.filter(|&wanted| found.checked.is_none_or(|(digest, _)| digest != wanted))
        {
            Some(wanted) => Err(ErrorKind::DigestMismatch
                .because(format!("{} is not {wanted}", crate::text::quoted(&found.path)))),
            None => Ok(found),
        }
    }

    fn setup(
        &self,
        policy: &Policy,
        job: &Job,
        wiring: &Wiring,
        terminal: Option<&Terminal>,
        records: &mut Records,
    ) -> Result<Setup> {
        Ok(Setup {
            arguments: if self.sandbox.explain { self.argv.clone() } else { Vec::new() },
            pinned_script: job
                .program
                .path
                .file_name()
                .filter(|_| job.program.is_script)
                .map(Into::into),
            guarded_streams: wiring.guarded.clone(),
            terminal: terminal
                .map(Terminal::settings)
                .transpose()
                .or_refuse(ErrorKind::Setup, STREAMS)?,
            layers: self.sandbox.layers(policy, records.stage.as_mut())?,
            ..self.sandbox.setup(policy)
        })
    }

    fn serve_sandbox(
        &self,
        policy: Arc<Policy>,
        setup: Arc<Setup>,
        (enclosure, mut outlets): (Enclosure, Outlets),
        wiring: &mut Wiring,
        mut terminal: Option<Terminal>,
    ) -> Result<(Instance, Option<Services>, Option<Terminal>)> {
        if let Some((terminal, private)) = terminal.as_mut().zip(outlets.terminal.take()) {
            wiring.routes.extend(terminal.attach(private).or_refuse(ErrorKind::Setup, STREAMS)?);
        }
        let instance = self.sandbox.instance(policy, enclosure);
        let services = Services::new(&instance, setup, outlets)
            .or_refuse(ErrorKind::Setup, "cannot serve the sandbox")?;
        Ok((instance, Some(services), terminal))
    }
}

impl Records {
    fn close(self, report: &mut Report) {
        if let Some(mut stage) = self.stage {
            match stage.changed_paths() {
                Ok(changes) => report.changes = Some(changes),
                Err(error) => report.notes.push(error.message),
            }
            report.notes.extend(stage.take_notes());
        }
        self.scrubber.report(report);
        if let Some(Err(error)) = self.audit.map(|audit| audit.end(report, &self.scrubber)) {
            report.notes.push(error.message);
        }
    }
}

impl Launched {
    pub fn handle(&self) -> Handle {
        Handle {
            instance: self.run.instance.clone(),
            id: self.run.id,
            owns_sandbox: self.owns_sandbox,
        }
    }

    /// Waits for the end. What is returned besides can be dropped once the output has been
    /// handed on: that waits for the sandbox to be gone, and has another built.
    pub fn finish(self) -> (Output, Aftermath) {
        drop(self.pipes);
        let instance = self.run.instance.clone();
        let Ended { mut report, mut outputs, remains } = self.run.wait();
        if self.records.stage.is_some() {
            // The layer is read only once it is no longer mounted.
            instance.enclosure.close();
        }
        if instance.policy.is_staged && report.exit_code.is_some_and(|code| code != 0) {
            report.notes.extend(crate::stage::note_on_owners(&instance.policy));
        }
        if self.scrubs_output {
            outputs = outputs.map(|bytes| self.records.scrubber.bytes(&bytes));
        }
        self.records.close(&mut report);
        let is_poolable = instance.enclosure.isolation() == crate::Isolation::Namespaces;
        let [stdout, stderr] = outputs;
        (
            Output { report, stdout, stderr },
            Aftermath {
                _remains: remains,
                restock: self.restock.filter(|_| is_poolable).map(|restock| (restock, instance)),
            },
        )
    }

    pub fn wait(self) -> Output {
        self.finish().0
    }
}

pub struct Aftermath {
    _remains: Remains,
    restock: Option<((Pool, Arc<Setup>), Instance)>,
}

impl Drop for Aftermath {
    fn drop(&mut self) {
        if let Some(((pool, setup), Instance { policy, enclosure, .. })) = self.restock.take() {
            pool.restock(policy, setup, Some(enclosure));
        }
    }
}
