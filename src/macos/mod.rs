//! Carrying out a plan on macOS. [`SandboxHandle`] is the supervisor's hold on one sandbox.
#![expect(unsafe_code)]

mod command;
mod limits;
mod mark;
mod monitor;
mod reaper;

use crate::home::{self, InUse};
use crate::job::{First, Job, Places};
use crate::report::Isolation;
use crate::sys::darwin;
use mark::Mark;
use monitor::Order;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, Termios, Winsize};
use std::fs::Permissions;
use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use stockade_jail::sys::lock;
use stockade_jail::{Reach, channel, sys};
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::plan::home::HomePlan;
use stockade_policy::plan::seatbelt::{self, Surroundings};
use stockade_policy::plan::{Setup, cannot_keep};
use stockade_policy::profile::Guarantee;
use stockade_policy::{Policy, cache};

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";
/// Not `$TMPDIR`, which on macOS is too long to leave room for the path of a unix socket.
const SCRATCH_PARENT: &str = "/private/tmp";

/// A sandbox that is built and waiting for commands. Dropping it ends all that runs in it.
#[derive(Debug)]
pub struct SandboxHandle {
    setup: Setup,
    surroundings: Surroundings,
    kept: Vec<Guarantee>,
    mark: Mark,
    /// The run's own home, if it has one.
    home: Option<PathBuf>,
    _home_in_use: Option<InUse>,
    /// Where long profiles are stored. No run can write there.
    profiles: PathBuf,
    /// The inner side of the private terminal.
    terminal: Option<OwnedFd>,
    reaper: Helper,
    /// By the id of each one's job. Absent once the sandbox has been killed.
    monitors: Mutex<Option<Vec<(u64, Helper)>>>,
    /// Monitors that have been told to end, and not yet reaped.
    dismissed: Mutex<Vec<(u64, Helper)>>,
    meter: Mutex<limits::Meter>,
    reaped: Once,
}

/// The ends of a new sandbox that others serve.
#[derive(Debug, Default)]
pub struct SandboxFds {
    pub proxy: Option<TcpListener>,
    pub terminal: Option<OwnedFd>,
}

/// Nothing of a Seatbelt sandbox can be made before its policy is known.
#[derive(Default)]
pub struct Prefork {}

impl Prefork {
    pub fn one(_: &[&[u8]]) -> Self {
        Self {}
    }

    pub fn many() -> Self {
        Self {}
    }

    pub fn close(&self) {}
}

/// A forked process, which finishes its work when `control` is closed.
#[derive(Debug)]
struct Helper {
    pid: i32,
    control: UnixStream,
}

impl Helper {
    fn dismiss(&self) {
        let _ = self.control.shutdown(Shutdown::Both);
    }
}

impl SandboxHandle {
    /// Builds a sandbox, and starts `first` in it.
    pub fn build(
        policy: &Policy,
        setup: &Setup,
        first: Option<First>,
        _: &Prefork,
    ) -> Result<(Self, SandboxFds)> {
        // What would be refused is refused before anything is made.
        seatbelt::profile(policy, setup, &Surroundings::default())?;
        if !mark::probe()? && !policy.waives(Guarantee::Limits) {
            let cause = "Seatbelt does not say which processes are the sandbox's";
            return Err(cannot_keep(Guarantee::Limits, cause, "use another release of macOS"));
        }
        let (mut handle, fds) = Self::start(policy, setup, first.as_ref().map(|it| it.job))
            .or_refuse(ErrorKind::Setup, "the sandbox could not be built")?;
        if let Some(scratch) = &handle.surroundings.scratch {
            let plan = HomePlan::of_links(policy, scratch);
            handle._home_in_use = home::furnish_without_mounts(policy, scratch, plan.as_ref())?;
            handle.home = plan.map(|plan| plan.dir);
        }
        if let Some(First { job, before_start }) = first {
            before_start(None)?;
            handle.spawn(policy, job)?;
        }
        Ok((handle, fds))
    }

    fn start(
        policy: &Policy,
        setup: &Setup,
        first: Option<&Job>,
    ) -> io::Result<(Self, SandboxFds)> {
        let mark = Mark::new();
        let mut surroundings = Surroundings { mark: mark.name.clone(), ..Surroundings::default() };
        let mut fds = SandboxFds::default();
        let mut terminal = None;
        if seatbelt::needs_proxy(policy, setup) {
            let listener = fds.proxy.insert(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
            surroundings.proxy_port = Some(listener.local_addr()?.port());
        }
        if let Some(settings) = first.and_then(|job| job.terminal.as_ref()) {
            let (outer, inner, path) = open_terminal(settings)?;
            fds.terminal = Some(outer);
            terminal = Some(inner);
            surroundings.terminal = Some(path);
        }
        let scratch = seatbelt::needs_scratch(policy).then(make_scratch).transpose()?;
        surroundings.scratch = scratch.as_ref().map(|dir| dir.path().to_owned());
        let profiles = cache::directory().join(&mark.name);
        let made = Vec::from_iter(surroundings.scratch.iter().chain([&profiles]).cloned());
        let (control, lifeline) = UnixStream::pair()?;
        let mut buffer = Mark::buffer();
        // SAFETY: it takes no lock but malloc's.
        let pid = unsafe {
            crate::sys::fork::fork(|| reaper::main(&lifeline, &mark, &mut buffer, &made))
        }?;
        // From here on it is the reaper's to remove.
        let _ = scratch.map(tempfile::TempDir::keep);
        let handle = Self {
            setup: setup.clone(),
            surroundings,
            kept: seatbelt::kept(policy, setup),
            mark,
            home: None,
            _home_in_use: None,
            profiles,
            terminal,
            reaper: Helper { pid, control },
            monitors: Mutex::new(Some(Vec::new())),
            dismissed: Mutex::default(),
            meter: Mutex::default(),
            reaped: Once::new(),
        };
        Ok((handle, fds))
    }

    /// Asks for `job` to be started. What became of it arrives on its events socket.
    pub fn spawn(&self, policy: &Policy, job: &Job) -> Result<()> {
        let cannot = "cannot start the command";
        let (control, theirs) = UnixStream::pair().or_refuse(ErrorKind::Setup, cannot)?;
        rustix::net::sockopt::set_socket_nosigpipe(&control, true)
            .or_refuse(ErrorKind::Setup, cannot)?;
        let monitor = self.monitor(policy, job, theirs)?;
        let mut buffer = Mark::buffer();
        let mut monitors = lock(&self.monitors);
        let monitors =
            monitors.as_mut().ok_or_else(|| ErrorKind::Setup.because("the sandbox is gone"))?;
        monitors.retain(|(_, it)| matches!(sys::wait(it.pid, libc::WNOHANG), Ok(None)));
        // SAFETY: it takes no lock but malloc's.
        let pid = unsafe { crate::sys::fork::fork(|| monitor.main(&mut buffer)) }
            .or_refuse(ErrorKind::Setup, cannot)?;
        monitors.push((job.id, Helper { pid, control }));
        Ok(())
    }

    /// No Seatbelt sandbox is built ahead.
    pub fn has_plan_of(&self, _: &Policy, _: &Setup) -> bool {
        false
    }

    fn order(&self, id: u64, order: Order) {
        for (_, monitor) in lock(&self.monitors).iter().flatten().filter(|(job, _)| *job == id) {
            let _ = channel::send(&monitor.control, &order, &[], &[]);
        }
    }

    pub fn signal(&self, id: u64, signal: i32, reach: Reach) {
        self.order(id, Order::Signal { signal, reach });
    }

    pub fn resume(&self, id: u64, has_terminal: bool) {
        self.order(id, Order::Resume { has_terminal });
    }

    pub fn has_pid_namespace(&self) -> bool {
        false
    }

    /// Whether the sandbox gives `guarantee` when the policy asks for it.
    pub fn keeps(&self, guarantee: Guarantee) -> bool {
        self.kept.contains(&guarantee)
    }

    /// Ends everything in the sandbox.
    pub fn kill(&self) {
        let mut dismissed = lock(&self.dismissed);
        dismissed.extend(lock(&self.monitors).take().into_iter().flatten());
        for (_, monitor) in dismissed.iter() {
            monitor.dismiss();
        }
        self.reaper.dismiss();
    }

    /// Ends everything in the sandbox, and waits until nothing of it is left.
    pub fn close(&self) {
        self.reaped.call_once(|| {
            self.kill();
            let monitors = std::mem::take(&mut *lock(&self.dismissed));
            for helper in monitors.iter().map(|(_, monitor)| monitor).chain([&self.reaper]) {
                let _ = sys::wait(helper.pid, 0);
            }
        });
    }

    pub fn scratch_directory(&self) -> Option<&Path> {
        self.surroundings.scratch.as_deref()
    }

    pub fn scratch_places(&self, policy: &Policy) -> Places {
        self.scratch_directory().map(|dir| Places::in_directory(dir, policy)).unwrap_or_default()
    }

    /// Whether a command can be given, as a stream, a file of the host that it may not change.
    /// Seatbelt judges a change through a descriptor by the file's path.
    pub fn guards_any_stream(&self) -> bool {
        true
    }

    /// Nothing says what a process has written.
    pub fn activity(&self) -> Option<crate::sample::Activity> {
        Some(crate::sample::Activity::UNKNOWN)
    }

    pub fn has_processes(&self) -> bool {
        !self.members(0).is_empty()
    }

    pub fn has_open(&self, _: &std::fs::Metadata, _: bool) -> bool {
        false
    }

    /// Seatbelt has no mounts.
    pub fn root(&self) -> Option<&OwnedFd> {
        None
    }

    pub fn cover(&self, _: &Path, _: &stockade_policy::project::Cover) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn isolation(&self) -> Isolation {
        Isolation::Seatbelt
    }
}

impl Drop for SandboxHandle {
    fn drop(&mut self) {
        self.close();
    }
}

fn make_scratch() -> io::Result<tempfile::TempDir> {
    let private = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("stockade-").permissions(private).tempdir_in(SCRATCH_PARENT)
}

/// A new terminal's outer side, its inner side, and the path of that.
fn open_terminal((modes, size): &(Termios, Winsize)) -> io::Result<(OwnedFd, OwnedFd, PathBuf)> {
    let outer = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&outer, rustix::io::FdFlags::CLOEXEC)?;
    pty::grantpt(&outer)?;
    pty::unlockpt(&outer)?;
    let path = pty::ptsname(&outer, Vec::new())?.into_string().map_err(io::Error::other)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let inner = rustix::fs::open(&path, flags, Mode::empty())?;
    termios::tcsetattr(&inner, OptionalActions::Now, modes)?;
    termios::tcsetwinsize(&inner, *size)?;
    Ok((outer, inner, path.into()))
}
