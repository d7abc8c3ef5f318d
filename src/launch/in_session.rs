//! Launching a command in a sandbox that a session already has.

use super::invocation::Invocation;
use super::launched::Launched;
use super::records::Records;
use crate::supervise::{Instance, Run, Streams};
use stockade_policy::error::{ErrorKind, Result};

pub fn launch(
    invocation: &Invocation,
    session: &Instance,
    stdio: Streams,
    records: &mut Records,
) -> Result<Launched> {
    invocation.begin(records)?;
    if let Some(ending) = session.ending.get() {
        return Err(ErrorKind::Usage.because(format!("the session {ending}")));
    }
    let policy = &session.policy;
    policy.admit_session_variables(&invocation.env)?;
    let cwd = invocation.cwd.as_ref().map_or(policy.cwd.clone(), |dir| policy.cwd.join(dir));
    let mut prepared = invocation.prepare(policy, cwd, stdio, records)?;
    // The walls were built before the streams were known.
    let is_unguarded = !prepared.stdio.guarded.is_empty() && !session.handle.guards_any_stream();
    if prepared.terminal.is_some() || is_unguarded {
        let cause = "in a session, a terminal or a device must come through a pipe";
        return Err(ErrorKind::Usage.because(cause));
    }
    let pipes = std::mem::take(&mut prepared.stdio.pipes);
    session.guard.begin_command();
    let spawned = session.handle.spawn(policy, &prepared.job);
    let run = spawned.and_then(|()| Run::start(session.clone(), None, prepared));
    let run = run.inspect_err(|_| session.guard.end_command())?;
    let records = std::mem::take(records);
    Ok(Launched { run, pipes, scrubs_output: invocation.scrubs_output, restock: None, records })
}
