//! Launching a command in a sandbox of its own, which is new or has been waiting in a pool.

use super::invocation::{Invocation, STREAMS};
use super::launched::{Launched, Restock};
use super::records::Records;
use crate::inspection::Inspector;
use crate::job::First;
use crate::leftovers::GrantedFiles;
use crate::options::{self, Resolved};
use crate::platform::{Prefork, SandboxHandle};
use crate::pool::Pool;
use crate::stage::Stage;
use crate::supervise::{Prepared, Run, Services, Streams};
use std::sync::Arc;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::plan::Setup;
use stockade_policy::{Access, Policy};

pub fn launch(
    invocation: &Invocation,
    stdio: Streams,
    prefork: Option<Prefork>,
    records: &mut Records,
) -> Result<Launched> {
    let options = &invocation.options;
    let prefork = match &options.pool {
        Some(pool) => pool.prefork(),
        None => prefork.unwrap_or_else(|| Prefork::one(&crate::sys::variables_in_memory())).into(),
    };
    invocation.begin(records)?;
    let Resolved { policy, base } = resolve(invocation, records)?;
    let mut prepared = invocation.prepare(&policy, policy.cwd.clone(), stdio, records)?;
    let mut setup = setup(invocation, &policy, &prepared, records.stage.as_mut())?;
    let inspector = Inspector::start(&policy, &mut setup)?;
    let setup = Arc::new(setup);

    let can_be_warm = !prepared.stdio.has_files && Pool::can_hold(&policy, &setup);
    let pool = options.pool.as_ref().filter(|_| can_be_warm);
    let mut guard = options.guard(&policy);
    let granted_files = GrantedFiles::open(&policy);
    let mut warm = pool.and_then(|pool| pool.take(&base, &setup));
    if let Some((handle, _)) = &warm {
        guard.prepare(handle.root())?;
        // It may have been killed while it waited.
        if handle.spawn(&policy, &prepared.job).is_err() {
            warm = None;
        }
    }
    let (handle, mut fds) = match warm {
        Some(warm) => warm,
        None => {
            let first = First { job: &prepared.job, before_start: &mut |root| guard.prepare(root) };
            SandboxHandle::build(&policy, &setup, Some(first), &prefork)?
        }
    };
    let instance = options.instance(policy.clone(), handle, guard, granted_files, inspector)?;
    let restock = pool.map(|pool| Restock { pool: pool.clone(), base, setup: setup.clone() });

    if let (Some(terminal), Some(private)) = (&mut prepared.terminal, fds.terminal.take()) {
        let routes = terminal.attach(private, &policy).or_refuse(ErrorKind::Setup, STREAMS)?;
        prepared.stdio.routes.extend(routes);
    }
    let services = Services::new(&instance, setup, fds)
        .or_refuse(ErrorKind::Setup, "cannot serve the sandbox")?;
    let pipes = std::mem::take(&mut prepared.stdio.pipes);
    let run = Run::start(instance, Some(services), prepared)?;
    let records = std::mem::take(records);
    Ok(Launched { run, pipes, scrubs_output: invocation.scrubs_output, restock, records })
}

/// The sandbox's policy, with the command's own directory, pin and variables. Opens its stage.
fn resolve(invocation: &Invocation, records: &mut Records) -> Result<Resolved> {
    let mut options = invocation.options.clone();
    if let Some(dir) = &options.stage {
        let stage = records.stage.insert(Stage::open_or_create(dir)?);
        options.request.reserved.push((stage.path().into(), Access::Deny, "the stage"));
    }
    if let Some(cwd) = &invocation.cwd {
        options.request.cwd = Some(cwd.clone());
    }
    options.request.pin = invocation.sha256.map(|digest| (invocation.argv[0].clone(), digest));
    options.rules.env.set.extend(invocation.env.clone());
    options.resolve_to_run()
}

fn setup(
    invocation: &Invocation,
    policy: &Policy,
    prepared: &Prepared,
    stage: Option<&mut Stage>,
) -> Result<Setup> {
    let mut setup = invocation.options.setup(policy);
    if setup.explain {
        setup.arguments = invocation.argv.clone();
    }
    if prepared.job.program.is_script {
        setup.pinned_script = prepared.job.program.path.file_name().map(Into::into);
    }
    setup.guarded_streams = prepared.stdio.guarded.clone();
    setup.has_terminal = prepared.terminal.is_some();
    setup.overlays = options::overlays(policy, stage)?;
    Ok(setup)
}
