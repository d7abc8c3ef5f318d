//! What is done for a command wherever it runs: finding its program, and setting up its streams.

use super::records::Records;
use crate::audit::Audit;
use crate::job::Job;
use crate::leftovers::Wanted;
use crate::options::Options;
use crate::scrub::Scrubber;
use crate::supervise::{self, Instance, Prepared, StdioSetup, Streams, Terminal};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::profile::Digest;
use stockade_policy::text::quoted;
use stockade_policy::{Policy, Program};

pub(super) const STREAMS: &str = "cannot connect the standard streams";

/// What a [`Command`](crate::Command) has been told.
#[derive(Default)]
pub struct Invocation {
    pub options: Options,
    pub session: Option<Instance>,
    pub argv: Vec<OsString>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
    pub sha256: Option<Digest>,
    pub labels: BTreeMap<String, String>,
    pub scrubs_output: bool,
    pub forwards_signals: bool,
}

impl Invocation {
    /// Opens the audit log first, so that every later refusal is in it.
    pub(super) fn begin(&self, records: &mut Records) -> Result<()> {
        if let Some(path) = &self.options.audit {
            records.audit = Some(Audit::new(path, &self.labels, &self.argv)?);
        }
        let in_argv = self.argv.iter().any(|it| it.as_encoded_bytes().contains(&0));
        let in_env =
            self.env.iter().any(|(name, value)| name.contains('\0') || value.contains('\0'));
        if in_argv || in_env {
            return Err(ErrorKind::Usage.because("an argument or a variable has a NUL in it"));
        }
        Ok(())
    }

    /// Makes the command ready to be given to a sandbox for `policy`, and logs its start.
    pub(super) fn prepare(
        &self,
        policy: &Policy,
        cwd: PathBuf,
        stdio: Streams,
        records: &mut Records,
    ) -> Result<Prepared> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        crate::inspection::refuse_values_in(&self.argv, policy)?;
        let is_in_session = self.session.is_some();
        // Outside a session, the command's variables are a layer of its policy.
        let env = if is_in_session { self.env.clone() } else { BTreeMap::new() };
        let scrubber = &*records.scrubber.insert(Scrubber::of(policy, &env));
        let program = self.find_program(policy, &cwd, records.audit.is_some())?;
        let (mut stdio, streams) =
            StdioSetup::new(stdio, policy, self.scrubs_output.then_some(scrubber), is_in_session)
                .or_refuse(ErrorKind::Usage, STREAMS)?;
        let mut terminal =
            Terminal::new(std::mem::take(&mut stdio.terminal), self.forwards_signals)
                .or_refuse(ErrorKind::Setup, STREAMS)?;
        let settings = terminal.as_mut().map(Terminal::settings).transpose();
        let (events, theirs) = UnixStream::pair().or_refuse(ErrorKind::Setup, STREAMS)?;
        for (number, stream) in &streams.others {
            stockade_jail::channel::send(&events, number, &[stream.descriptor()], &[])
                .or_refuse(ErrorKind::Setup, STREAMS)?;
        }
        if let Some(audit) = &mut records.audit {
            audit.start(policy, &program, &cwd, scrubber)?;
        }
        let job = Job {
            id: NEXT_ID.fetch_add(1, Relaxed),
            program,
            argv: self.argv.clone(),
            cwd,
            env,
            streams: streams.standard,
            others: streams.others,
            events: theirs.into(),
            terminal: settings.or_refuse(ErrorKind::Setup, STREAMS)?,
            is_foreground: terminal
                .as_ref()
                .is_some_and(|it| it.is_commands() && it.is_in_foreground()),
        };
        let signals = self.forwards_signals.then(supervise::catch_signals).transpose()?;
        let keeps_leftovers =
            self.options.keeps_leftovers && !policy.is_ephemeral && !policy.discards_writes;
        let leftovers =
            keeps_leftovers.then(|| Wanted { argv: self.argv.clone(), began: SystemTime::now() });
        Ok(Prepared { job, events, stdio, terminal, signals, leftovers })
    }

    fn find_program(&self, policy: &Policy, cwd: &Path, is_audited: bool) -> Result<Program> {
        let has_own_files = self.session.is_some() || policy.is_staged;
        let needs_digest = is_audited || self.sha256.is_some();
        let found = policy.program(&self.argv[0], cwd, has_own_files, needs_digest)?;
        if let Some(wanted) = self.sha256
            && found.checked.is_none_or(|(digest, _)| digest != wanted)
        {
            let cause = format!("{} is not {wanted}", quoted(&found.path));
            return Err(ErrorKind::DigestMismatch.because(cause));
        }
        Ok(found)
    }
}
