//! Building a sandbox in the strongest way that this host allows, which is found out by trying.

use super::{SandboxFds, SandboxHandle, exec, refusal};
use crate::job::First;
use rustix::termios::{self, OptionalActions};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Mutex;
use stockade_jail::{Failure, Jail, JailFds, Phase, Prefork, Stream, procfs};
use stockade_policy::Policy;
use stockade_policy::error::{Context, Error, ErrorKind, Result};
use stockade_policy::plan::linux::{Host, Plan};
use stockade_policy::plan::{Enforcer, Setup, cannot_keep};
use stockade_policy::profile::Guarantee;

/// Why one plan was not carried out.
enum Setback {
    /// The kernel refused a step, and another plan may do without it.
    Kernel(Failure),
    Refusal(Error),
}

impl SandboxHandle {
    /// Builds a sandbox, and starts `first` in it.
    pub fn build(
        policy: &Policy,
        setup: &Setup,
        mut first: Option<First>,
        prefork: &Prefork,
    ) -> Result<(Self, SandboxFds)> {
        let mut host = Host::current();
        loop {
            // This refuses a policy whose guarantees cannot be kept on `host`.
            let plan = Plan::new(policy, setup, &host, stockade_notify::rules)?;
            let published = publish(policy, &plan)?;
            match start(&plan, policy, setup, first.as_mut(), prefork) {
                Ok((jail, JailFds { listener, resolver, terminal })) => {
                    let handle = Self {
                        plan: plan.into(),
                        meter: Mutex::default(),
                        pinned_script: setup.pinned_script.clone(),
                        jail: jail.into(),
                    };
                    handle.calibrate(policy);
                    return Ok((handle, SandboxFds { listener, resolver, terminal, published }));
                }
                Err(Setback::Kernel(failure)) => learn_from(failure, &plan, &mut host)?,
                Err(Setback::Refusal(error)) => return Err(error),
            }
        }
    }
}

/// Notes what `failure` shows that `host` lacks. Fails if no other plan could help.
fn learn_from(failure: Failure, plan: &Plan, host: &mut Host) -> Result<()> {
    let cause = refusal::explain(failure, &plan.spec);
    if failure.phase == Phase::Cgroup {
        host.no_cgroup = true;
    } else if failure.phase == Phase::Seccomp && failure.errno == libc::EBUSY && !host.no_listener {
        host.no_listener = true;
    } else if host.has_namespaces() && cause.withholds_namespaces {
        host.no_namespaces = Some(cause.text);
        host.no_cgroup = false;
    } else {
        let message = format!("the sandbox could not be built: {}", cause.text);
        let source = io::Error::from_raw_os_error(failure.errno);
        return Err(ErrorKind::Setup.because(message).with_source(source));
    }
    Ok(())
}

/// Listens on each published port. In the host's network, the command's own listeners do that.
fn publish(policy: &Policy, plan: &Plan) -> Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for (port, origin) in policy.network.publish.iter().filter(|_| plan.spec.has_own_network()) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.get()));
        listeners.push(listener.or_refuse(ErrorKind::Setup, origin)?);
    }
    Ok(listeners)
}

fn start(
    plan: &Plan,
    policy: &Policy,
    setup: &Setup,
    first: Option<&mut First>,
    prefork: &Prefork,
) -> std::result::Result<(Jail, JailFds), Setback> {
    let is_sampled = policy.limits.keys().any(|&limit| plan.enforcer(limit) == Enforcer::Sampling);
    if is_sampled && !procfs::lists_children() {
        let cause = "/proc does not list this process's children";
        let fix = "mount /proc for this PID namespace, on a kernel with CONFIG_PROC_CHILDREN";
        return Err(Setback::Refusal(cannot_keep(Guarantee::Limits, cause, fix)));
    }
    let (first, mut before_start) = first.map(|it| (it.job, &mut it.before_start)).unzip();
    let mut prepare = |root: Option<&_>| {
        before_start.as_mut().map_or(Ok(()), |it| it(root)).map_err(Setback::Refusal)
    };
    let streams = first.iter().flat_map(|job| &job.streams).filter_map(Stream::descriptor);
    let mut jail =
        Jail::start(&plan.spec, &Vec::from_iter(streams), prefork).map_err(Setback::Kernel)?;
    let queue = |jail: &Jail| match first {
        Some(job) => exec(jail, plan, setup.pinned_script.as_ref(), policy, job),
        None => Ok(()),
    };
    // Init is busy mounting meanwhile.
    prepare(None)?;
    let has_stand_ins = jail.has_namespaces() && policy.stand_ins().next().is_some();
    // Queued now, so that init need not wait for it, unless something must be set up first.
    let queued = (!setup.has_terminal && !has_stand_ins).then(|| queue(&jail));
    let fds = jail.wait_until_ready().map_err(Setback::Kernel)?;
    if is_sampled && jail.init_files.is_none() {
        let cause = "the sandbox's processes cannot be measured";
        return Err(Setback::Refusal(ErrorKind::Setup.because(cause)));
    }
    if let Some(terminal) = &fds.terminal
        && let Some((modes, size)) = first.and_then(|job| job.terminal.as_ref())
    {
        termios::tcsetattr(terminal, OptionalActions::Now, modes)
            .and_then(|()| termios::tcsetwinsize(terminal, *size))
            .or_refuse(ErrorKind::Setup, "cannot set up the terminal")
            .map_err(Setback::Refusal)?;
    }
    if has_stand_ins {
        prepare(jail.tmpfs.as_ref())?;
    }
    queued.unwrap_or_else(|| queue(&jail)).map_err(Setback::Refusal)?;
    Ok((jail, fds))
}
