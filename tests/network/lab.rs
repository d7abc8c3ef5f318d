//! A network with no way out. The test runs again in user, mount and network namespaces of its own,
//! where it is "the host". A second network namespace, one cable away, holds the servers.
#![allow(unsafe_code)]

use crate::common::{self, Host, Ran, SYSTEM_PATH, World};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE};
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// The host's own address.
pub const OWN: &str = "198.51.100.1";
/// Where names lead unless a test says otherwise. The name server is here too.
pub const SERVER: &str = "198.51.100.10";
/// Documentation addresses are not public, so the servers' have to be opened.
const OPEN_SERVERS: &str = "--allow-private 198.51.100.8/29 --allow-private 2001:db8::10/127";
const INSIDE: &str = "STOCKADE_TEST_LAB";

/// A kind of host, and the function of client.py that asks for a connection there.
pub type Way = (Host, &'static str);
pub const DIRECT: Way = (Host::Native, "direct");
/// Every way to reach a name.
pub const WAYS: [Way; 4] =
    [DIRECT, (Host::Native, "proxied"), (Host::Docker, "proxied"), (Host::Ubuntu, "proxied")];
pub const HOSTS: [Host; 3] = [Host::Native, Host::Docker, Host::Ubuntu];

/// The test's `Lab`. Outside it, this runs the test again inside, and returns.
#[macro_export]
macro_rules! lab {
    ($($program:expr),*) => {{
        use $crate::common;
        $crate::needs!("ip", "python3" $(, $program)*);
        let Some(lab) = $crate::lab::Lab::enter() else { return };
        lab
    }};
}

#[derive(Default)]
struct Zone {
    /// The answers that a name has in turn. Its last one stays.
    answers: HashMap<String, Vec<Vec<IpAddr>>>,
    asked: Vec<String>,
}

pub struct Lab {
    far: File,
    zone: Arc<Mutex<Zone>>,
    children: Mutex<Vec<Child>>,
    _etc: tempfile::TempDir,
}

impl Lab {
    pub fn enter() -> Option<Self> {
        if std::env::var_os(INSIDE).is_some() {
            return Some(Self::build());
        }
        let mut can_mount = Command::new("ip");
        let can_mount = isolated(can_mount.env("PATH", SYSTEM_PATH).arg("link")).output().is_ok();
        if common::available(can_mount, "user namespaces") {
            let mut again = Command::new(std::env::current_exe().unwrap());
            again.args(["--exact", std::thread::current().name().unwrap()]).env(INSIDE, "1");
            let ran = Ran::of(isolated(&mut again));
            let passed = ran.stdout.contains("ok. 1 passed");
            assert!(passed, "{:?}\n{}{}", ran.code, ran.stdout, ran.stderr);
        }
        None
    }

    fn build() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap();
        assert!(interfaces.is_empty(), "{INSIDE} is set in a network that is not the test's own");
        let far = std::thread::spawn(|| {
            // SAFETY: the table of descriptors stays shared.
            unsafe { thread::unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            ip(&format!("link add name far type veth peer name near netns {}", std::process::id()));
            configure("far", "198.51.100.10/24 198.51.100.11/24 10.9.0.10/24 2001:db8::10/64");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let far = far.join().unwrap();
        configure("near", "198.51.100.1/24 10.9.0.1/24 2001:db8::1/64");
        let lab = Self { far, zone: Arc::default(), children: Mutex::default(), _etc: mount_etc() };
        // From here on, programs start with no more privilege than the user has.
        thread::clear_ambient_capability_set().unwrap();
        let (socket, zone) = (lab.far(|| UdpSocket::bind((SERVER, 53)).unwrap()), lab.zone.clone());
        std::thread::spawn(move || serve_names(&socket, &zone));
        lab
    }

    /// Runs `action` on the servers' machine.
    pub fn far<T: Send>(&self, action: impl FnOnce() -> T + Send) -> T {
        let enter = || thread::move_into_link_name_space(self.far.as_fd(), None).unwrap();
        std::thread::scope(|scope| scope.spawn(|| (enter(), action()).1).join().unwrap())
    }

    /// Listens on `port` of all the servers' addresses.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.far(|| TcpListener::bind(("::", port)).unwrap())
    }

    /// Serves `directory` over HTTP and HTTPS, with the certificate `ca.pem` in it.
    pub fn serve_web(&self, world: &World, directory: &Path) {
        world.set_up(&format!(
            "cd {} && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes \
             -subj /CN=test -addext 'subjectAltName=DNS:*.example.com' -keyout key.pem -out ca.pem",
            directory.display()
        ));
        for port in [80, 443] {
            let mut server = world.bare("python3");
            server.args(["-c", include_str!("web.py")]).current_dir(directory);
            server.stdin(OwnedFd::from(self.listen(port)));
            self.keep(server.stdout(Stdio::null()).stderr(Stdio::null()));
        }
    }

    /// Starts `server`, which ends with the lab.
    pub fn keep(&self, server: &mut Command) {
        self.children.lock().unwrap().push(server.spawn().unwrap());
    }

    /// Gives `name` these answers in turn, each a list of addresses.
    pub fn name(&self, name: &str, answers: &[&str]) {
        let parse = |answer: &&str| answer.split(' ').map(|it| it.parse().unwrap()).collect();
        self.zone.lock().unwrap().answers.insert(name.into(), answers.iter().map(parse).collect());
    }

    /// The names that the name server was asked for since the last call, once for each query.
    pub fn take_queries(&self) -> Vec<String> {
        std::mem::take(&mut self.zone.lock().unwrap().asked)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for child in self.children.get_mut().unwrap() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// Starts `command` in new namespaces, under the user's own ids and with every capability there.
fn isolated(command: &mut Command) -> &mut Command {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let maps = [
        (c"/proc/self/setgroups", "deny".to_owned()),
        (c"/proc/self/uid_map", format!("{user} {user} 1")),
        (c"/proc/self/gid_map", format!("{group} {group} 1")),
    ];
    let isolate = move || {
        let namespaces = UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET;
        // SAFETY: the child has one thread. The alarm ends a test that hangs.
        unsafe { (libc::alarm(180), thread::unshare_unsafe(namespaces)?) };
        for (path, text) in &maps {
            let file = rustix::fs::open(*path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes())?;
        }
        use mount::MountPropagationFlags as Propagation;
        mount::mount_change(c"/", Propagation::PRIVATE | Propagation::REC)?;
        let held = thread::capabilities(None)?;
        thread::set_capabilities(None, CapabilitySets { inheritable: held.permitted, ..held })?;
        [
            CapabilitySet::SYS_ADMIN,
            CapabilitySet::NET_ADMIN,
            CapabilitySet::NET_BIND_SERVICE,
            CapabilitySet::SYS_PTRACE,
        ]
        .into_iter()
        .try_for_each(|it| Ok(thread::configure_capability_in_ambient_set(it, true)?))
    };
    // SAFETY: `isolate` only makes system calls.
    unsafe { command.pre_exec(isolate) }
}

fn ip(arguments: &str) {
    Ran::of(Command::new("ip").env("PATH", SYSTEM_PATH).args(arguments.split(' '))).ok();
}

fn configure(device: &str, addresses: &str) {
    for address in addresses.split(' ') {
        let at_once = if address.contains(':') { " nodad" } else { "" };
        ip(&format!("address add {address} dev {device}{at_once}"));
    }
    [device, "lo"].into_iter().for_each(|device| ip(&format!("link set dev {device} up")));
}

/// Points the host's resolver at the lab's. resolv.conf is a symlink, as it is under systemd.
fn mount_etc() -> tempfile::TempDir {
    let etc = tempfile::tempdir().unwrap();
    for (name, contents) in [
        ("resolv.conf", format!("nameserver {SERVER}\n")),
        ("hosts", "127.0.0.1 localhost\n".into()),
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ] {
        let (file, link) = (etc.path().join(name), etc.path().join(format!("link-{name}")));
        common::write(&file, contents);
        std::os::unix::fs::symlink(&file, &link).unwrap();
        let source = if name == "resolv.conf" { link } else { file };
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
        let source = mount::open_tree(CWD, source, flags).unwrap();
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        mount::move_mount(source, "", CWD, format!("/etc/{name}"), flags).unwrap();
    }
    // It would look names up from outside.
    if Path::new("/var/run/nscd").exists() {
        mount::mount("none", "/var/run/nscd", "tmpfs", MountFlags::empty(), None).unwrap();
    }
    etc
}

fn serve_names(socket: &UdpSocket, zone: &Mutex<Zone>) {
    let mut query = [0; 1500];
    while let Ok((length, client)) = socket.recv_from(&mut query) {
        let query = Packet::parse(&query[..length]).unwrap();
        let (question, mut reply) = (&query.questions[0], Packet::new_reply(query.id()));
        let (name, wants_v4) = (question.qname.to_string(), question.qtype == QTYPE::TYPE(TYPE::A));
        let mut zone = zone.lock().unwrap();
        let addresses = match zone.answers.get_mut(&name) {
            Some(answers) if wants_v4 && answers.len() > 1 => answers.remove(0),
            Some(answers) => answers[0].clone(),
            None => vec![SERVER.parse().unwrap()],
        };
        zone.asked.push(name);
        reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        for address in addresses.into_iter().filter(|it| it.is_ipv4() == wants_v4) {
            let data = match address {
                IpAddr::V4(address) => RData::A(address.into()),
                IpAddr::V6(address) => RData::AAAA(address.into()),
            };
            reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, 0, data));
        }
        socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
    }
}

/// Gives each connection to `handle`, on a thread of its own. Returns the count of connections.
pub fn serve(
    listener: TcpListener,
    handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> Arc<AtomicUsize> {
    rustix::net::listen(&listener, 4096).unwrap();
    let accepted = Arc::new(AtomicUsize::new(0));
    let count = accepted.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            count.fetch_add(1, SeqCst);
            let handle = handle.clone();
            std::thread::spawn(move || handle(stream));
        }
    });
    accepted
}

/// Speaks first, with the address at which it was reached, and then echoes.
pub fn greet(mut stream: TcpStream) -> io::Result<()> {
    let address = stream.local_addr()?.ip().to_canonical();
    stream.write_all(format!("{address}\n").as_bytes())?;
    io::copy(&mut &stream, &mut &stream).map(drop)
}

/// A world whose workspace holds client.py.
pub fn world(host: Host) -> World {
    let world = World::on(host);
    world.file("client.py", include_str!("client.py"));
    world
}

/// `flags`, and those that open the servers' addresses.
pub fn flags(flags: &str) -> Vec<&str> {
    OPEN_SERVERS.split(' ').chain(flags.split_whitespace()).collect()
}

/// A Python program that has client.py's names, and `connect` for the given way.
pub fn program(connect: &str, code: &str) -> String {
    format!("from client import *\nconnect = {connect}\n{code}")
}

pub fn python((host, connect): Way, policy: &str, code: &str) -> Ran {
    world(host).run(&flags(policy), &["python3", "-c", &program(connect, code)])
}

/// A run whose Python program has called `pause()`.
pub struct Paused {
    child: Child,
    printed: String,
    files: [PathBuf; 2],
}

impl Paused {
    pub fn start(world: &World, policy: &str, program: &str) -> Self {
        let (mut command, report) = world.command(&flags(policy), &["python3", "-c", program]);
        let errors = report.with_extension("stderr");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&errors).unwrap());
        let (mut child, mut printed) = (command.spawn().unwrap(), Vec::new());
        BufReader::new(child.stdout.as_mut().unwrap()).read_until(0, &mut printed).unwrap();
        assert_eq!(printed.pop(), Some(0), "{}", world.read(&errors));
        Self { child, printed: String::from_utf8(printed).unwrap(), files: [errors, report] }
    }

    /// A number from the supervisor's `/proc/PID/status`.
    pub fn supervisor(&self, key: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_whitespace().skip_while(|it| *it != key).nth(1).unwrap().parse().unwrap()
    }

    pub fn resume(&mut self) {
        self.child.stdin = None;
    }

    /// Its `stdout` is what it printed before the pause.
    pub fn finish(self) -> Ran {
        let ([errors, report], output) = (self.files, self.child.wait_with_output().unwrap());
        let stderr = std::fs::read_to_string(errors).unwrap();
        Ran { stdout: self.printed, stderr, ..output.into() }.with_report(&report)
    }
}

/// Code that prints, for each target, the server's greeting or the error.
pub fn greetings(targets: &str) -> String {
    format!("print(*(attempt(connect, it) for it in {targets:?}.split()))")
}

pub fn reach(way: Way, policy: &str, targets: &str) -> Ran {
    python(way, policy, &greetings(targets))
}

pub fn unconfined(code: &str) -> String {
    let world = world(Host::Native);
    Ran::of(world.bare("python3").args(["-c", &program("direct", code)])).ok().to_owned()
}

/// What a client sees of a failure: `errno`, or the proxy's `status`.
pub fn either<'a>((_, connect): Way, errno: &'a str, status: &'a str) -> &'a str {
    if connect == "direct" { errno } else { status }
}

pub fn refusal(way: Way) -> &'static str {
    either(way, "ENETUNREACH", "403")
}

/// The `key` of the denial of `target`.
#[track_caller]
pub fn denial<'a>(ran: &'a Ran, target: &str, key: &str) -> &'a str {
    let found = ran.report["denials"].as_array().unwrap().iter().find(|it| it["target"] == target);
    found.and_then(|it| it[key].as_str()).unwrap_or_else(|| panic!("{key} of {target}: {ran:#?}"))
}
