//! Carrying out a plan on Linux. [`Enclosure`] is the supervisor's hold on one sandbox.

mod blueprint;
mod cgroup;
mod command;
mod forker;
mod foundation;
mod inbox;
mod init;
mod landlock;
mod meter;
mod mounts;
mod pause;
pub mod procfs;
mod protocol;
mod refusal;
pub mod unix_diag;
mod walls;
mod warden;

pub use foundation::HeadStart;
pub use walls::drop_capabilities;

use crate::error::{Context, ErrorKind, Result};
use crate::plan::linux::{Host, Plan};
use crate::plan::root::{PINNED_DESCRIPTOR, PINNED_SCRIPTS};
use crate::plan::{GATEWAY, Job, PROXY_PORT, Setup, Stream, cannot_keep};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use crate::report::{Enforcer, Isolation};
use crate::sample::Member;
use crate::sys::confine;
use crate::sys::wire::{self, Reach};
use blueprint::Blueprint;
use foundation::Foundation;
use procfs::InitFiles;
use protocol::{Failure, Handles, MAX_BODY, Order, Ready, Spawn, Stage};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process;
use rustix::termios::{self, OptionalActions};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::mem::take;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

/// A sandbox that is built and waiting for commands. Dropping it ends all that runs in it.
#[derive(Debug)]
pub struct Enclosure {
    blueprint: Blueprint,
    /// The root of the tmpfs. While this is open, so is the filesystem.
    scratch: Option<OwnedFd>,
    shared_memory: Option<File>,
    /// Absent if `/proc` cannot show the sandbox's processes.
    init_files: Option<InitFiles>,
    meter: Mutex<meter::Meter>,
    is_for_session: bool,
    pinned_script: Option<OsString>,
    // Last, so that init takes the tmpfs down, as it exits, while the rest is dropped.
    foundation: Foundation,
}

/// The ends of a new sandbox that others serve.
#[derive(Debug, Default)]
pub struct Outlets {
    /// Where its trapped calls arrive.
    pub listener: Option<OwnedFd>,
    /// Where its DNS queries arrive.
    pub resolver: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    /// The host's side of each published port.
    pub published: Vec<TcpListener>,
}

/// What this host offers, as far as can be told without trying.
pub fn host() -> Host {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
    Host {
        landlock: Some(confine::landlock_abi()).filter(|&abi| abi > 1).unwrap_or(0),
        release: (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)),
        is_root: process::getuid().is_root() || process::geteuid().is_root(),
        ..Host::default()
    }
}

impl Enclosure {
    /// Builds a sandbox in the strongest way that this host allows, and queues `first` for it.
    pub fn build(
        policy: &Policy,
        setup: &Setup,
        first: Option<&Job>,
        head_start: &HeadStart,
    ) -> Result<(Self, Outlets)> {
        let (mut host, mut may_use_cgroup) = (host(), true);
        loop {
            let blueprint = Blueprint::new(policy, setup, &host, may_use_cgroup, first)?;
            // In the host's network, the command's own listeners are already on its loopback.
            let ports = policy.network.publish.iter().filter(|_| blueprint.plan.has_own_network);
            let listen = |(port, origin): &(std::num::NonZeroU16, _)| {
                TcpListener::bind((Ipv4Addr::LOCALHOST, port.get()))
                    .or_refuse(ErrorKind::Setup, origin)
            };
            let published = ports.map(listen).collect::<Result<_>>()?;
            let (cause, failure) = match Self::on(head_start, blueprint, setup) {
                Ok(mut enclosure) => match enclosure.raise_walls(policy, setup, first)? {
                    Ok(outlets) => return Ok((enclosure, Outlets { published, ..outlets })),
                    Err(failure) => (refusal::explain(failure, Some(enclosure.plan())), failure),
                },
                Err(failure) => (refusal::explain(failure, None), failure),
            };
            let errno = Errno::from_raw_os_error(failure.errno);
            if failure.stage == Stage::Cgroup {
                may_use_cgroup = false;
            } else if failure.stage == Stage::Seccomp && errno == Errno::BUSY && !host.no_listener {
                host.no_listener = true;
            } else if host.has_namespaces() && cause.withholds_namespaces {
                (host.no_namespaces, may_use_cgroup) = (Some(cause.text), true);
            } else {
                return Err(ErrorKind::Setup
                    .because(format!("the sandbox could not be built: {}", cause.text)));
            }
        }
    }

    fn on(
        head_start: &HeadStart,
        blueprint: Blueprint,
        setup: &Setup,
    ) -> std::result::Result<Self, Failure> {
        Ok(Self {
            foundation: head_start.foundation(&blueprint.ground)?,
            blueprint,
            scratch: None,
            shared_memory: None,
            init_files: None,
            meter: Mutex::default(),
            is_for_session: setup.is_for_session,
            pinned_script: setup.pinned_script.clone(),
        })
    }

    fn raise_walls(
        &mut self,
        policy: &Policy,
        setup: &Setup,
        first: Option<&Job>,
    ) -> Result<std::result::Result<Outlets, Failure>> {
        const SILENT: &str = "the sandbox did not come up";
        let (ruleset, walls) = (self.blueprint.ruleset.take(), take(&mut self.blueprint.walls));
        let ruleset = ruleset.as_ref().map(|it| it.fd.as_fd());
        // This is absent if `/proc` is that of another PID namespace, whose numbers are not ours.
        let own_stat = File::open(format!("/proc/self/task/{}/stat", std::process::id())).ok();
        if self.enforcers(policy).any(|it| it == Enforcer::Sampling)
            && (own_stat.is_none() || !Path::new("/proc/thread-self/children").exists())
        {
            let cause = "/proc does not list this process's children";
            let cure = "mount /proc for this PID namespace, on a kernel with CONFIG_PROC_CHILDREN";
            return Err(cannot_keep(Guarantee::Limits, cause, cure));
        }
        let own_stat = own_stat.as_ref().map(AsFd::as_fd);
        match wire::send(&*self.control(), &walls.len(), &[ruleset, own_stat], &walls) {
            // Init has failed, and its reply says why.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(errno) => return Err(io::Error::from(errno)).or_refuse(ErrorKind::Setup, SILENT),
        }
        let queue = |this: &Self| first.map_or(Ok(()), |job| this.spawn(policy, job));
        // Queued now, so that init need not wait for it, unless its terminal must be set up first.
        let queued = setup.terminal.is_none().then(|| queue(self));
        let reply = wire::receive::<Ready>(&*self.control());
        let (ready, fds) = reply.map_err(io::Error::from).or_refuse(ErrorKind::Setup, SILENT)?;
        let Handles { listener, resolver, terminal, scratch, shared_memory, stat, children } =
            Handles::from_descriptors(fds);
        if let (Some(_), Some(stat), Some(children)) = (own_stat, stat, children) {
            if let Some(lifeline) =
                self.foundation.lifeline.as_ref().filter(|_| !self.has_pid_namespace())
            {
                let _ = wire::send(lifeline, &(), &[own_stat, Some(children.as_fd())], &[]);
            }
            self.init_files = Some(InitFiles { stat: stat.into(), children: children.into() });
            self.calibrate(policy);
        } else if ready.is_ok() && self.enforcers(policy).any(|it| it == Enforcer::Sampling) {
            return Err(ErrorKind::Setup.because("the sandbox's processes cannot be measured"));
        }
        if let Some((terminal, (modes, size))) = terminal.as_ref().zip(setup.terminal.as_ref()) {
            termios::tcsetattr(terminal, OptionalActions::Now, modes)
                .and_then(|()| termios::tcsetwinsize(terminal, *size))
                .map_err(io::Error::from)
                .or_refuse(ErrorKind::Setup, "cannot set up the terminal")?;
        }
        if ready.is_ok() {
            queued.unwrap_or_else(|| queue(self))?;
        }
        (self.scratch, self.shared_memory) = (scratch, shared_memory.map(File::from));
        Ok(ready.map(|()| Outlets { listener, resolver, terminal, published: Vec::new() }))
    }

    fn enforcers(&self, policy: &Policy) -> impl Iterator<Item = Enforcer> {
        policy.limits.keys().map(|&limit| self.enforcer(limit))
    }

    fn control(&self) -> std::sync::MutexGuard<'_, UnixStream> {
        crate::sync::lock(&self.foundation.control)
    }

    fn order(
        &self,
        order: Order,
        fds: &[Option<BorrowedFd>],
        body: &[u8],
    ) -> rustix::io::Result<()> {
        wire::send(&*self.control(), &order, fds, body)
    }

    /// Asks for `job` to be started. What became of it arrives on its events socket.
    pub fn spawn(&self, policy: &Policy, job: &Job) -> Result<()> {
        let (program, plan) = (&job.program, self.plan());
        let path = match (program.is_pinned, program.is_script, &self.pinned_script) {
            (false, ..) => program.path.clone(),
            (true, false, _) => "".into(),
            (true, true, Some(name)) if plan.root.is_some() => Path::new(PINNED_SCRIPTS).join(name),
            (true, true, _) => format!("/proc/self/fd/{PINNED_DESCRIPTOR}").into(),
        };
        let has_proxy = plan.has_gateway && plan.traps.connect;
        let proxy = has_proxy.then_some(((GATEWAY, PROXY_PORT).into(), plan.traps.ip));
        let mut body = Vec::with_capacity(4096);
        let paths = [&program.path, &path, &job.cwd].map(|path| path.as_os_str());
        for string in paths.into_iter().chain(job.argv.iter().map(|it| &**it)) {
            [string.as_bytes(), b"\0"].into_iter().for_each(|part| body.extend(part));
        }
        for (name, value) in job.environment(policy, self.scratch_directory(), proxy) {
            [name.as_bytes(), b"=", value.as_bytes(), b"\0"]
                .into_iter()
                .for_each(|it| body.extend(it));
        }
        if body.len() > MAX_BODY {
            return Err(policy.exec_failure(program, Errno::TOOBIG.into()));
        }
        let spawn = Spawn {
            id: job.id,
            body_length: body.len(),
            argument_count: job.argv.len(),
            identity: program.checked.map(|(_, node)| (node.device, node.inode, node.stamp)),
            keeps_descriptor: program.is_script,
            on_terminal: job.streams.each_ref().map(|stream| matches!(stream, Stream::Terminal)),
            has_terminal: job.has_terminal,
        };
        let [input, output, errors] = job.streams.each_ref().map(Stream::descriptor);
        self.order(Order::Spawn(spawn), &[Some(job.events.as_fd()), input, output, errors], &body)
            .map_err(io::Error::from)
            .or_refuse(ErrorKind::Setup, "the sandbox is gone")
    }

    pub fn signal(&self, id: u64, signal: i32, reach: Reach) {
        let _ = self.order(Order::Signal { id, signal, reach }, &[], &[]);
    }

    pub fn resume(&self, id: u64, has_terminal: bool) {
        let _ = self.order(Order::Resume { id, has_terminal }, &[], &[]);
    }

    /// A new socket in the sandbox's network.
    pub fn socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        protocol: u32,
    ) -> io::Result<OwnedFd> {
        if !self.plan().has_own_network {
            let protocol = std::num::NonZeroU32::new(protocol).map(rustix::net::Protocol::from_raw);
            return Ok(rustix::net::socket_with(
                family,
                kind,
                rustix::net::SocketFlags::CLOEXEC,
                protocol,
            )?);
        }
        let (reply, theirs) = UnixStream::pair()?;
        self.order(
            Order::Socket { family: family.as_raw(), kind: kind.as_raw(), protocol },
            &[Some(theirs.as_fd())],
            &[],
        )?;
        drop(theirs);
        let ((), [socket, ..]) = wire::receive(reply)?;
        Ok(socket.ok_or(Errno::AFNOSUPPORT)?)
    }

    /// A connection to `port` on the sandbox's loopback.
    pub fn connect_inside(&self, port: u16) -> io::Result<TcpStream> {
        let connect = |family, address: IpAddr| {
            let socket = self.socket(family, SocketType::STREAM, 0)?;
            // A server that has stopped accepting must not hold up the end of the run.
            sockopt::set_socket_timeout(
                &socket,
                sockopt::Timeout::Send,
                Some(Duration::from_secs(3)),
            )?;
            rustix::net::connect(&socket, &SocketAddr::new(address, port))?;
            sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, None)?;
            io::Result::Ok(socket.into())
        };
        connect(AddressFamily::INET, Ipv4Addr::LOCALHOST.into())
            .or_else(|_| connect(AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()))
    }

    /// Whether one signal from init reaches every process, and the kernel ends them with init.
    pub fn has_pid_namespace(&self) -> bool {
        self.host().has_namespaces()
    }

    /// Whether the sandbox gives `guarantee` when the policy asks for it.
    pub fn keeps(&self, _: Guarantee) -> bool {
        true
    }

    /// Ends everything in the sandbox, whatever its init is doing.
    pub fn kill(&self) {
        self.foundation.kill();
    }

    /// Ends everything in the sandbox, and waits until nothing of it is left.
    pub fn close(&self) {
        self.foundation.close();
    }

    pub fn init_files(&self) -> Option<&InitFiles> {
        self.init_files.as_ref()
    }

    /// The sandbox's live processes. `command` is a process id as the sandbox numbers it.
    pub fn members(&self, command: i32) -> Vec<Member> {
        let Some(Ok(Some(tree))) = self.init_files.as_ref().map(InitFiles::tree) else {
            return Vec::new();
        };
        let visible = tree.members.iter().filter(|it| it.is_alive()).map(|process| Member {
            pid: process.pid,
            // Init began a session, so no other group has an outside process in it.
            group: Some(process.group).filter(|&group| group > 1 && group != tree.init.pid),
            is_in_commands_group: process.inner_group() == command,
            name: process.name.clone(),
            cpu_us: crate::sys::process::cpu_us(process.pid).unwrap_or(0),
        });
        let hidden =
            tree.hidden.iter().map(|&pid| Member { pid, name: "?".into(), ..Member::default() });
        visible.chain(hidden).collect()
    }

    pub fn plan(&self) -> &Plan {
        &self.blueprint.plan
    }

    pub fn host(&self) -> &Host {
        &self.blueprint.host
    }

    pub fn scratch_directory(&self) -> Option<&Path> {
        self.blueprint.scratch_directory()
    }

    /// Whether a command can be given, as a stream, a file of the host that it may not change.
    pub fn guards_any_stream(&self) -> bool {
        !self.host().has_namespaces()
    }

    pub fn isolation(&self) -> Isolation {
        if self.host().has_namespaces() { Isolation::Namespaces } else { Isolation::Landlock }
    }

    pub fn enforcer(&self, limit: Limit) -> Enforcer {
        self.blueprint.enforcer(limit)
    }
}
