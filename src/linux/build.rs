//! Building a sandbox in the strongest way that this host allows, which is found out by trying.

use super::{Held, SandboxFds, SandboxHandle, etc_copy, exec, refusal};
use crate::home;
use crate::job::First;
use rustix::termios::{self, OptionalActions};
use std::fs::DirBuilder;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Mutex;
use stockade_jail::{Failure, Jail, JailFds, Phase, Prefork, Stream, procfs};
use stockade_policy::Policy;
use stockade_policy::error::{Context, Error, ErrorKind, Result};
use stockade_policy::plan::linux::{Host, Plan};
use stockade_policy::plan::{Enforcer, Setup, cannot_keep};
use stockade_policy::profile::{Guarantee, Limit};

/// Why one plan was not carried out.
enum Setback {
    /// The kernel refused a step, and another plan may do without it.
    Kernel(Failure),
    /// The copy of `/etc` could not be made.
    NoEtcCopy,
    Refusal(Error),
}

impl SandboxHandle {
    /// Builds a sandbox, and starts `first` in it.
    pub fn build(
        policy: &Policy,
        setup: &Setup,
        first: Option<First>,
        prefork: &Prefork,
    ) -> Result<(Self, SandboxFds)> {
        Self::try_each_plan(policy, setup, first, prefork).map_err(explain_nesting)
    }

    fn try_each_plan(
        policy: &Policy,
        setup: &Setup,
        mut first: Option<First>,
        prefork: &Prefork,
    ) -> Result<(Self, SandboxFds)> {
        if policy.limit(Limit::Memory).is_some() {
            super::delegation::prepare();
        }
        let mut host = Host::current();
        // Another run may be using those links, which must not give way to mount points in vain.
        if policy.written_home().is_some_and(home::has_links) {
            let mut fresh = policy.clone();
            fresh.home.kept = None;
            let plan = Plan::new(&fresh, setup, &host, stockade_notify::rules)?;
            if let Err(Setback::Kernel(failure)) = start(&plan, &fresh, setup, None, prefork) {
                learn_from(failure, &plan, &mut host)?;
            }
        }
        loop {
            // This refuses a policy whose guarantees cannot be kept on `host`.
            let plan = Plan::new(policy, setup, &host, stockade_notify::rules)?;
            let published = publish(policy, &plan)?;
            match start(&plan, policy, setup, first.as_mut(), prefork) {
                Ok((jail, JailFds { listener, resolver, terminal }, held)) => {
                    let handle = Self {
                        plan: plan.into(),
                        meter: Mutex::default(),
                        pinned_script: setup.pinned_script.clone(),
                        _held: held,
                        jail: jail.into(),
                    };
                    handle.calibrate(policy);
                    return Ok((handle, SandboxFds { listener, resolver, terminal, published }));
                }
                Err(Setback::Kernel(failure)) => learn_from(failure, &plan, &mut host)?,
                Err(Setback::NoEtcCopy) => host.no_etc_copy = true,
                Err(Setback::Refusal(error)) => return Err(error),
            }
        }
    }
}

/// Inside another run, no waiver leads anywhere.
fn explain_nesting(error: Error) -> Error {
    if !matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Setup)
        || !crate::sys::is_inside_stockade()
    {
        return error;
    }
    ErrorKind::Unsupported
        .because("stockade cannot start inside another run: that one refuses namespaces, and holds the only seccomp listener that a process can have.")
        .with_fix("run the command directly, since the outer walls hold for it; to narrow them, give these flags to the outer run")
}

/// Notes what `failure` shows that `host` lacks. Fails if no other plan could help.
fn learn_from(failure: Failure, plan: &Plan, host: &mut Host) -> Result<()> {
    let cause = refusal::explain(failure, &plan.spec);
    let is_about_listener = failure.phase == Phase::Seccomp && !host.no_listener;
    let is_invalid = failure.errno == libc::EINVAL;
    let sets_pid_max = plan.spec.namespaces.as_ref().is_some_and(|it| it.process_ids.is_some());
    if failure.phase == Phase::Cgroup {
        host.no_cgroup = true;
    } else if is_about_listener && is_invalid && !host.no_killable_wait {
        host.no_killable_wait = true;
    } else if is_about_listener && (is_invalid || failure.errno == libc::EBUSY) {
        host.no_listener = true;
    } else if sets_pid_max && is_invalid && matches!(failure.phase, Phase::Mount(_)) {
        host.no_pid_max = true;
    } else if host.has_namespaces() && cause.withholds_namespaces {
        host.no_namespaces = Some(cause.text);
        host.no_cgroup = false;
    } else if matches!(failure.phase, Phase::Mount(_)) && plan.etc.is_some() {
        host.no_etc_copy = true;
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

fn write_trust_files(dir: &Path, setup: &Setup) -> std::result::Result<(), Setback> {
    let write = || {
        DirBuilder::new().mode(0o700).create(dir)?;
        setup
            .trust_files
            .iter()
            .try_for_each(|(name, contents)| std::fs::write(dir.join(name), contents))
    };
    write()
        .or_refuse(ErrorKind::Setup, "cannot write the run's certificates")
        .map_err(Setback::Refusal)
}

/// A directory that is removed when this is dropped.
struct Passing<'a>(&'a Path);

impl Drop for Passing<'_> {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(self.0);
    }
}

fn start(
    plan: &Plan,
    policy: &Policy,
    setup: &Setup,
    first: Option<&mut First>,
    prefork: &Prefork,
) -> std::result::Result<(Jail, JailFds, Held), Setback> {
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
    let mut held = Held::default();
    if let Some(copy) = &plan.etc {
        let may_write = policy.caller.cache.write.is_some();
        held._etc = Some(etc_copy::open_or_make(copy, may_write).map_err(|_| Setback::NoEtcCopy)?);
    }
    if let Some((kept, fixtures)) =
        policy.written_home().zip(plan.home.as_ref()).filter(|_| plan.host.has_namespaces())
    {
        held._home = Some(home::furnish_kept(kept, fixtures, false).map_err(Setback::Refusal)?);
    }
    let streams =
        first.iter().flat_map(|job| job.streams.iter().chain(job.others.iter().map(|it| &it.1)));
    let streams = streams.filter_map(Stream::descriptor);
    let trust_source = plan.trust_source.as_deref().map(Passing);
    if let Some(Passing(dir)) = &trust_source {
        write_trust_files(dir, setup)?;
    }
    let secrets = crate::inspection::secret_memory(policy);
    let mut jail = Jail::start(&plan.spec, &Vec::from_iter(streams), prefork, &secrets)
        .map_err(Setback::Kernel)?;
    let queue = |jail: &Jail| match first {
        Some(job) => exec(jail, plan, setup.pinned_script.as_ref(), policy, job),
        None => Ok(()),
    };
    // Init is busy mounting meanwhile.
    prepare(None)?;
    let has_stand_ins = jail.has_namespaces() && policy.stand_ins().next().is_some();
    // Queued now, so that init need not wait for it, unless something must be set up first.
    let needs_set_up = setup.has_terminal || has_stand_ins || plan.scratch_directory().is_some();
    let queued = (!needs_set_up).then(|| queue(&jail));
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
    if let Some(scratch) = plan.scratch_directory() {
        held._home = home::furnish_without_mounts(policy, scratch, plan.home.as_ref())
            .map_err(Setback::Refusal)?;
        if let Some(dir) = &plan.trust_directory {
            write_trust_files(dir, setup)?;
        }
    }
    if has_stand_ins {
        prepare(jail.tmpfs.as_ref())?;
    }
    queued.unwrap_or_else(|| queue(&jail)).map_err(Setback::Refusal)?;
    Ok((jail, fds, held))
}
