//! A Linux sandbox as the supervisor holds it: a jail, the plan that it was built from, and meters.

mod activity;
mod build;
mod delegation;
mod etc_copy;
mod meter;
mod refusal;

pub use stockade_jail::Prefork;

use crate::home::InUse;
use crate::job::{Job, Places};
use crate::report::Isolation;
use crate::sample::Member;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketType};
use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stockade_jail::PINNED_DESCRIPTOR;
use stockade_jail::procfs::InitFiles;
use stockade_jail::{ExecBy, FileIdentity, GATEWAY, Jail, Reach};
use stockade_policy::Policy;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::plan::linux::{Intercept, PINNED_SCRIPTS, Plan};
use stockade_policy::plan::{Enforcer, PROXY_PORT, Setup};
use stockade_policy::profile::{Guarantee, Limit};

/// A sandbox that is built and waiting for commands. Dropping it ends all that runs in it.
#[derive(Debug)]
pub struct SandboxHandle {
    pub plan: Arc<Plan>,
    meter: Mutex<meter::Meter>,
    pinned_script: Option<OsString>,
    _held: Held,
    // Last, so that init takes the tmpfs down, as it exits, while the rest is dropped.
    pub jail: Arc<Jail>,
}

/// Locks on what a sandbox uses of stockade's own directories.
#[derive(Debug, Default)]
struct Held {
    _etc: Option<std::fs::File>,
    _home: Option<InUse>,
}

/// The descriptors of a new sandbox that the supervisor must serve.
#[derive(Debug)]
pub struct SandboxFds {
    /// Where its seccomp notifications arrive.
    pub listener: Option<OwnedFd>,
    /// Where its DNS queries arrive.
    pub resolver: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    /// The host's side of each published port.
    pub published: Vec<TcpListener>,
}

/// Asks `jail` to start `job`. `pinned_script` is the name that its root has a link for.
fn exec(
    jail: &Jail,
    plan: &Plan,
    pinned_script: Option<&OsString>,
    policy: &Policy,
    job: &Job,
) -> Result<()> {
    let program = &job.program;
    let link = match pinned_script {
        Some(name) if jail.has_namespaces() => Path::new(PINNED_SCRIPTS).join(name),
        _ => PathBuf::from(format!("/proc/self/fd/{PINNED_DESCRIPTOR}")),
    };
    let exec_by = match (program.is_pinned, program.is_script) {
        (false, _) => ExecBy::Path,
        (true, false) => ExecBy::Descriptor,
        (true, true) => ExecBy::LinkToDescriptor(&link),
    };
    let has_proxy = plan.has_gateway && plan.intercept.contains(Intercept::CONNECT);
    let is_only_way = plan.intercept.contains(Intercept::IP);
    let proxy = has_proxy.then_some(((GATEWAY, PROXY_PORT).into(), is_only_way));
    let mut env = job.environment(policy, plan.scratch_directory(), plan.moved_home(), proxy);
    if let Some(dir) = &plan.trust_directory {
        crate::inspection::variables(&mut env, dir, &policy.inspection);
    }
    let command = stockade_jail::Command {
        id: job.id,
        program: &job.program_path(policy, plan.moved_home()),
        identity: program.checked.map(|(_, node)| FileIdentity {
            device: node.device,
            inode: node.inode,
            ctime_ns: node.stamp,
        }),
        exec_by,
        argv: &job.argv,
        env: &env,
        cwd: &job.cwd,
        streams: &job.streams,
        others: &job.others,
        events: job.events.as_fd(),
        has_terminal: job.is_foreground,
    };
    match jail.exec(&command) {
        Err(errno @ (Errno::TOOBIG | Errno::INVAL)) => {
            Err(policy.exec_failure(program, errno.into()))
        }
        sent => sent.map_err(io::Error::from).or_refuse(ErrorKind::Setup, "the sandbox is gone"),
    }
}

impl SandboxHandle {
    /// Asks for `job` to be started. What became of it arrives on its events socket.
    pub fn spawn(&self, policy: &Policy, job: &Job) -> Result<()> {
        exec(&self.jail, &self.plan, self.pinned_script.as_ref(), policy, job)
    }

    /// Whether a sandbox for `policy` would be built from the same plan as this one was.
    pub fn has_plan_of(&self, policy: &Policy, setup: &Setup) -> bool {
        let plan = Plan::new(policy, setup, &self.plan.host, stockade_notify::rules);
        plan.is_ok_and(|plan| plan == *self.plan)
    }

    pub fn signal(&self, id: u64, signal: i32, reach: Reach) {
        self.jail.signal(id, signal, reach);
    }

    pub fn resume(&self, id: u64, has_terminal: bool) {
        self.jail.resume(id, has_terminal);
    }

    /// A connection to `port` on the sandbox's loopback.
    pub fn connect_inside(&self, port: u16) -> io::Result<TcpStream> {
        let connect = |family, address: IpAddr| {
            let socket = self.jail.socket(family, SocketType::STREAM, 0)?;
            // A server that has stopped accepting must not hold up the end of the run.
            set_socket_timeout(&socket, Timeout::Send, Some(Duration::from_secs(3)))?;
            rustix::net::connect(&socket, &SocketAddr::new(address, port))?;
            set_socket_timeout(&socket, Timeout::Send, None)?;
            io::Result::Ok(socket.into())
        };
        connect(AddressFamily::INET, Ipv4Addr::LOCALHOST.into())
            .or_else(|_| connect(AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()))
    }

    /// Whether one signal from init reaches every process, and the kernel ends them with init.
    pub fn has_pid_namespace(&self) -> bool {
        self.jail.has_namespaces()
    }

    /// Whether the sandbox gives `guarantee` when the policy asks for it.
    pub fn keeps(&self, _: Guarantee) -> bool {
        true
    }

    /// Ends everything in the sandbox, whatever its init is doing.
    pub fn kill(&self) {
        self.jail.kill();
    }

    /// Ends everything in the sandbox, and waits until nothing of it is left.
    pub fn close(&self) {
        self.jail.close();
    }

    /// The sandbox's live processes. `command` is a process id as the sandbox numbers it.
    pub fn members(&self, command: i32) -> Vec<Member> {
        let Some(Ok(Some(tree))) = self.jail.init_files.as_ref().map(InitFiles::tree) else {
            return Vec::new();
        };
        let visible = tree.members.iter().filter(|it| it.is_alive()).map(|process| Member {
            pid: process.pid,
            // Init began a session, so no other group has an outside process in it.
            group: Some(process.group).filter(|&group| group > 1 && group != tree.init.pid),
            is_in_commands_group: process.inner_group() == command,
            escapes_job_control: process.escapes_job_control,
            name: process.name.clone(),
            cpu_us: crate::sys::process::cpu_us(process.pid).unwrap_or(0),
        });
        let hidden =
            tree.hidden.iter().map(|&pid| Member { pid, name: "?".into(), ..Member::default() });
        visible.chain(hidden).collect()
    }

    pub fn scratch_directory(&self) -> Option<&Path> {
        self.plan.scratch_directory()
    }

    pub fn scratch_places(&self, policy: &Policy) -> Places {
        let Some(tmpfs) = &self.jail.tmpfs else {
            return self
                .scratch_directory()
                .map(|dir| Places::in_directory(dir, policy))
                .unwrap_or_default();
        };
        let open = |path: &Path, resolve| {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let resolve = resolve | ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
            rustix::fs::openat2(tmpfs, path, flags, Mode::empty(), resolve).ok()
        };
        let mut dirs = Vec::new();
        // Init may be taking the mounts down. Until it has, they hide where the files really are.
        for (path, backing) in &self.plan.scratch {
            let mounted = open(path, ResolveFlags::empty());
            dirs.extend(
                open(backing, ResolveFlags::NO_XDEV).or(mounted).map(|dir| (path.clone(), dir)),
            );
        }
        Places { dirs, has_mounts: true }
    }

    /// Whether a command can be given, as a stream, a file of the host that it may not change.
    pub fn guards_any_stream(&self) -> bool {
        !self.jail.has_namespaces()
    }

    pub fn isolation(&self) -> Isolation {
        if self.jail.has_namespaces() { Isolation::Namespaces } else { Isolation::Landlock }
    }

    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        self.plan.enforcer(limit)
    }
}
