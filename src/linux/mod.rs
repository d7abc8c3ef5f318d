//! Carrying out a plan on Linux. [`Enclosure`] is the supervisor's hold on one sandbox.

mod blueprint;
mod cgroup;
mod command;
mod init;
mod landlock;
mod limits;
pub mod meter;
mod mounts;
mod protocol;
mod refusal;
mod walls;
mod warden;

pub use walls::drop_capabilities;

use crate::error::{Context, ErrorKind, Result};
use crate::plan::linux::{Host, Plan};
use crate::plan::root::{PINNED_DESCRIPTOR, PINNED_SCRIPTS};
use crate::plan::{GATEWAY, Job, PROXY_PORT, Setup, Stream};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use crate::report::{Enforcer, Isolation};
use crate::sys::wire::{self, Reach};
use crate::sys::{clone, confine};
use blueprint::Blueprint;
use protocol::{At, Failure, MAX_BODY, Order, Ready, Spawn, Stage};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{self, PidfdFlags, Signal};
use std::ffi::OsString;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, Once};
use std::time::Duration;

/// A sandbox that is built and waiting for commands. Dropping it ends all that runs in it.
#[derive(Debug)]
pub struct Enclosure {
    blueprint: Blueprint,
    /// Init, or the warden above it.
    process: clone::Process,
    control: Mutex<UnixStream>,
    /// The warden's, if there is one.
    lifeline: Option<UnixStream>,
    /// The root of the tmpfs. While this is open, so is the filesystem.
    scratch: Option<OwnedFd>,
    shared_memory: Option<File>,
    cpu: Mutex<meter::CpuMeter>,
    pinned_script: Option<OsString>,
    reaped: Once,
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
    pub fn build(policy: &Policy, setup: &Setup, first: Option<&Job>) -> Result<(Self, Outlets)> {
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
            let (cause, failure) = match Self::start(blueprint, setup) {
                Ok(mut enclosure) => match enclosure.await_ready(policy, first)? {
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

    fn start(blueprint: Blueprint, setup: &Setup) -> std::result::Result<Self, Failure> {
        let pair = || {
            UnixStream::pair()
                .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
                .at(Stage::Process)
        };
        let (control, theirs) = pair()?;
        let supervisor =
            process::pidfd_open(process::getpid(), PidfdFlags::empty()).at(Stage::Process)?;
        let (theirs, supervisor) = (theirs.as_fd(), supervisor.as_fd());
        let (process, lifeline) = if blueprint.needs_warden() {
            let (lifeline, wardens) = pair()?;
            let warden = || warden::main(&blueprint, theirs, supervisor, wardens.as_fd());
            (clone::fork(0, None, warden).at(Stage::Process)?, Some(lifeline))
        } else {
            let init = || init::main(&blueprint, theirs, supervisor);
            (clone::fork(blueprint.namespaces(), None, init).at(Stage::Namespaces)?, None)
        };
        Ok(Self {
            blueprint,
            process,
            control: control.into(),
            lifeline,
            scratch: None,
            shared_memory: None,
            cpu: Mutex::default(),
            pinned_script: setup.pinned_script.clone(),
            reaped: Once::new(),
        })
    }

    fn await_ready(
        &mut self,
        policy: &Policy,
        first: Option<&Job>,
    ) -> Result<std::result::Result<Outlets, Failure>> {
        // Queued now, so that init need not wait for it. If init has failed, its reply says why.
        let queued = first.map_or(Ok(()), |job| self.spawn(policy, job));
        let reply = wire::receive::<Ready>(&*self.control());
        let (ready, [listener, resolver, terminal, scratch, shared_memory]) = reply
            .map_err(std::io::Error::from)
            .or_refuse(ErrorKind::Setup, "the sandbox did not come up")?;
        if ready.is_ok() {
            queued?;
        }
        (self.scratch, self.shared_memory) = (scratch, shared_memory.map(File::from));
        Ok(ready.map(|()| Outlets { listener, resolver, terminal, published: Vec::new() }))
    }

    fn control(&self) -> std::sync::MutexGuard<'_, UnixStream> {
        crate::journal::lock(&self.control)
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
            body.extend([string.as_bytes(), b"\0"].into_iter().flatten());
        }
        for (name, value) in job.environment(policy, self.scratch_directory(), proxy) {
            body.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].into_iter().flatten());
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
            is_last: job.is_last,
        };
        let [input, output, errors] = job.streams.each_ref().map(Stream::descriptor);
        self.order(Order::Spawn(spawn), &[Some(job.events.as_fd()), input, output, errors], &body)
            .map_err(std::io::Error::from)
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
    ) -> std::io::Result<OwnedFd> {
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
    pub fn connect_inside(&self, port: u16) -> std::io::Result<TcpStream> {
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
            std::io::Result::Ok(socket.into())
        };
        connect(AddressFamily::INET, Ipv4Addr::LOCALHOST.into())
            .or_else(|_| connect(AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()))
    }

    /// Whether init leaves nothing running when it says that the last command has ended.
    pub fn ends_with_last_command(&self) -> bool {
        self.host().has_namespaces()
    }

    /// Whether the sandbox gives `guarantee` when the policy asks for it.
    pub fn keeps(&self, _: Guarantee) -> bool {
        true
    }

    /// Ends everything in the sandbox, whatever its init is doing.
    pub fn kill(&self) {
        match &self.lifeline {
            Some(lifeline) => _ = lifeline.shutdown(Shutdown::Both),
            None => _ = process::pidfd_send_signal(&self.process.pidfd, Signal::KILL),
        }
    }

    /// Ends everything in the sandbox, and waits until nothing of it is left.
    pub fn close(&self) {
        self.reaped.call_once(|| {
            self.kill();
            let _ = self.process.wait();
        });
    }

    /// The process that all of the sandbox's descend from.
    pub fn top(&self) -> i32 {
        self.process.pid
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

impl Drop for Enclosure {
    fn drop(&mut self) {
        self.close();
    }
}
