//! What namespaces would give is there without them too, and leads to nothing of the host's.

use crate::common::{self, Host, Ran, TIERS, World, locks};
use crate::needs;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

fn python(world: &World, program: &str) -> Ran {
    world.run(&[], &["python3", "-c", program])
}

#[test]
fn new_terminals_work_and_the_hosts_stay_closed() {
    needs!("python3");
    let hosts = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    unlockpt(&hosts).unwrap();
    let path = ptsname(&hosts, Vec::new()).unwrap().into_string().unwrap();
    for world in TIERS.map(World::on) {
        let program =
            "import pty; pty.spawn(['sh', '-c', 'test -t 0 && echo a terminal > /dev/tty'])";
        assert_eq!(python(&world, program).ok(), "a terminal\r");
        world.denies(&[], &["append", &path], world.by_tier("EROFS", "EACCES"));
    }
}

#[test]
fn there_can_be_only_so_many_terminals_at_once() {
    needs!("python3");
    let program = "import os
for _ in range(300): [os.close(it) for it in os.openpty()]
held = []
try:
    for _ in range(300): held.append(os.open('/dev/ptmx', os.O_RDWR | os.O_NOCTTY))
except OSError as error: print(error.strerror)";
    for world in TIERS.map(World::on) {
        assert_eq!(python(&world, program).ok(), "No space left on device");
    }
}

#[test]
fn interfaces_can_be_listed_and_other_sockets_cannot() {
    needs!("python3");
    for world in TIERS.map(World::on) {
        assert_eq!(python(&world, "import socket; print(socket.if_nameindex()[0][1])").ok(), "lo");
    }
    let diag = "import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4)";
    python(&World::on(Host::Docker), diag).failed_with("Permission denied");
    python(&World::new(), diag).ok();
}

const SHARED_MEMORY: &str = "import ctypes, errno, os, subprocess, sys
c = ctypes.CDLL(None, use_errno=True)
c.shmat.restype = ctypes.c_void_p
def error(): return errno.errorcode[ctypes.get_errno()]
";

#[test]
fn shared_memory_is_the_runs_own() {
    needs!("python3");
    let program = format!(
        "{SHARED_MEMORY}
at = c.shmat(c.shmget(77, 64, 0o3600), None, 0)
if os.fork() == 0:
    ctypes.memmove(c.shmat(c.shmget(77, 0, 0), None, 0), b'shared', 6)
    os._exit(0)
os.wait()
print(ctypes.string_at(at).decode(), c.shmget(77, 64, 0o3600), error())
print(c.shmctl(c.shmget(77, 0, 0), 0, None), c.shmget(77, 0, 0), error())"
    );
    for world in TIERS.map(World::on) {
        assert_eq!(python(&world, &program).ok(), "shared -1 EEXIST\n0 -1 ENOENT");
    }
}

#[test]
fn the_hosts_shared_memory_is_out_of_reach() {
    needs!("python3");
    let attach = format!(
        "{SHARED_MEMORY}print('ok' if c.shmat(int(sys.argv[1]), None, 0) != 2**64 - 1 else error())"
    );
    // Once it is marked for removal, it lasts only as long as this program.
    let host = format!(
        "{SHARED_MEMORY}
id = c.shmget(0, 64, 0o600); c.shmat(id, None, 0); c.shmctl(id, 0, None)
for before in [sys.argv[2], 'run', '--'], []: subprocess.run([*before, 'python3', '-c', sys.argv[1], str(id)])"
    );
    for world in TIERS.map(World::on) {
        let mut command = world.bare("python3");
        locks::pretend(world.host, command.args(["-c", &host, &attach, common::STOCKADE]));
        assert_eq!(Ran::of(&mut command).ok(), "EINVAL\nok");
    }
}

#[test]
fn writes_work_where_memory_cannot_be_copied_between_processes() {
    let world = World::on(Host::Docker);
    world.file(".env", "A=1");
    world.file(".git/config", "");
    let script = "mkdir made && echo written > made/f && test -s .env && cat made/f";
    let (mut command, _) = world.command(&[], &["sh", "-c", script]);
    let copying = locks::always(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
    locks::fail(&mut command, libc::EPERM, copying);
    assert_eq!(Ran::of(&mut command).ok(), "written");
}

#[test]
fn a_kernel_that_refuses_a_flag_of_seccomp_is_found_out_by_trying() {
    let refusing = |flag, host| {
        let world = World::on(host);
        let (mut command, _) = world.command(&[], &["echo", "ran"]);
        locks::fail(&mut command, libc::EINVAL, vec![locks::with_flag(libc::SYS_seccomp, 1, flag)]);
        Ran::of(&mut command)
    };
    for host in TIERS {
        assert_eq!(refusing(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, host).ok(), "ran");
    }
    // As gVisor does.
    assert_eq!(refusing(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, Host::Native).ok(), "ran");
    let ran = refusing(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, Host::Docker);
    assert!(ran.code == Some(125) && ran.stderr.contains("gVisor"), "{ran:#?}");
}

#[test]
fn supervised_file_calls_give_what_the_kernel_does() {
    needs!("python3");
    for seed in (0..12).map(|seed: u32| seed.to_string()) {
        let argv = ["python3", "-c", include_str!("file_calls.py"), &seed, "400"];
        let outside = Ran::of(World::new().bare(argv[0]).args(&argv[1..]));
        // Beside the first, the supervisor makes every write. Beside the second, every open too.
        for hidden in [".git/config", ".env"] {
            let world = World::on(Host::Docker);
            world.file(hidden, "");
            let inside = world.run(&[], &argv);
            let mut lines = inside.ok().lines().zip(outside.ok().lines());
            assert_eq!(lines.find(|(ours, theirs)| ours != theirs), None, "{seed}, {hidden}");
        }
    }
}

#[test]
fn tmp_is_the_runs_own() {
    needs!("python3");
    for world in TIERS.map(World::on) {
        let hosts = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        let name = common::text(hosts.path());
        std::fs::write(name, "the host's").unwrap();
        world.denies(&[], &["read", name], "ENOENT");
        let script = format!(
            "echo mine > {name}; mkdir /tmp/d; mv {name} /tmp/d/f; ln -s /tmp/d/f /tmp/link; cat /tmp/link
            cp /bin/dash /tmp/d/sh; printf '#!/tmp/d/sh -e\\necho $1' > /tmp/script; chmod +x /tmp/script
            /tmp/script started; mkfifo /tmp/fifo; cat /tmp/fifo & echo piped > /tmp/fifo; wait
            python3 -c 'from socket import *; s = socket(1); s.bind(\"/tmp/s\"); s.listen(); socket(1).connect(\"/tmp/s\")'
            mkdir -p \"$PWD/a/b\" ~/a/b; (cd /; mkdir -p tmp/e/f); test -d a/b -a -d /tmp/e/f
            cd /tmp/d; ls; rm -r /tmp/d; test ! -e /tmp/d"
        );
        let ran = world.run(&[], &["sh", "-ec", &script]);
        assert_eq!(ran.ok(), "mine\nstarted\npiped\nf\nsh");
        assert_eq!(std::fs::read_to_string(name).unwrap(), "the host's");
    }
}

#[test]
fn signals_and_threads_do_not_upset_calls_in_tmp() {
    needs!("python3");
    let program = "import os, signal, threading
seen = []
signal.signal(signal.SIGALRM, lambda *_: seen.append(1)); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
def work(name):
    for _ in range(200): os.mkdir(name); os.stat(name); os.rmdir(name)
    done.append(name)
done = []
threads = [threading.Thread(target=work, args=[f'/tmp/{it}']) for it in 'ab']
[it.start() for it in threads]; work('/tmp/c'); [it.join() for it in threads]
signal.setitimer(signal.ITIMER_REAL, 0)
print(len(done), bool(seen), signal.pthread_sigmask(signal.SIG_BLOCK, []))";
    assert_eq!(python(&World::on(Host::Docker), program).ok(), "3 True set()");
}

#[test]
fn datagrams_pass_between_the_runs_own_sockets() {
    needs!("python3");
    let program = "import os, socket
a, b = (socket.socket(type=socket.SOCK_DGRAM) for _ in 'ab')
a.bind(('127.0.0.1', 0)); b.sendto(b'1', a.getsockname())
first, sender = a.recvfrom(9); a.sendmsg([b'2', b'3'], [], 0, sender)
b.connect(a.getsockname()); os.write(b.fileno(), b'4')
c, d = socket.socketpair(type=socket.SOCK_DGRAM); c.send(b'5'); c.send(b'6')
print(*(it.decode() for it in [first, b.recv(9), a.recv(9), d.recv(9)]))";
    for world in TIERS.map(World::on) {
        assert_eq!(python(&world, program).ok(), "1 23 4 5");
    }
}

#[test]
fn no_datagram_reaches_the_hosts_sockets() {
    needs!("python3");
    let hosts = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    hosts.set_nonblocking(true).unwrap();
    let program = format!(
        "import ctypes, errno, socket
s, to = socket.socket(type=socket.SOCK_DGRAM), ('127.0.0.1', {})
def attempt(send):
    try: send()
    except OSError as error: return errno.errorcode[error.errno]
    return 'sent'
s.connect(to); first = attempt(lambda: s.send(b'x'))
ctypes.CDLL(None).connect(s.dup().detach(), bytes(16), 16)
print(first, attempt(lambda: s.dup().sendto(b'x', to)))",
        hosts.local_addr().unwrap().port()
    );
    let world = World::on(Host::Docker);
    assert_eq!(python(&world, &program).ok(), "ECONNREFUSED EPIPE");
    assert!(hosts.recv(&mut [0; 8]).is_err());
    assert_eq!(Ran::of(world.bare("python3").args(["-c", &program])).ok(), "sent sent");
    assert!(hosts.recv(&mut [0; 8]).is_ok());
}

#[test]
fn a_directory_is_hidden_in_a_writable_grant_and_what_is_built_there_runs() {
    for world in TIERS.map(World::on) {
        world.file("private/deep/key", common::SECRET);
        let flags = ["--deny", "private"];
        world.denies(&flags, &["read", "private/deep/key"], "EACCES");
        world.denies(&flags, &["list", "private"], "EACCES");
        world.set_up("cp /bin/echo private/tool");
        let script = "mkdir new; cp /bin/echo new; new/echo built; private/tool leaked; echo $?";
        let ran = world.sh(&flags, script);
        assert_eq!(ran.ok(), world.by_tier("built\n126", "built\n137"));
        world.script("script", format!("#!{}/private/tool leaked", common::text(&world.project)));
        world.run(&flags, &["./script"]).refused(126, "may not run");
        assert!(world.run(&[], &["./script"]).ok().starts_with("leaked "));
    }
}

#[test]
fn a_socket_is_bound_beside_a_protected_path_and_not_in_it() {
    for world in TIERS.map(World::on) {
        world.file(".git/config", "");
        assert_eq!(world.probe(&[], &["serve", "./own.sock"]), "ok");
        world.denies(&[], &["serve", "./.git/own.sock"], world.by_tier("EROFS", "EACCES"));
    }
}

#[test]
fn extended_attributes_are_read_only_of_what_is_granted() {
    needs!("python3");
    for world in TIERS.map(World::on) {
        for name in ["open", "closed"] {
            let file = world.file(name, "");
            let flags = rustix::fs::XattrFlags::empty();
            rustix::fs::setxattr(file, "user.note", name.as_bytes(), flags).unwrap();
        }
        let program = "import os\nfor it in 'open', 'closed':
            try: print(os.getxattr(it, 'user.note').decode(), *os.listxattr(it))
            except OSError as error: print(error.errno)";
        let read = |flags| world.run(flags, &["python3", "-c", program]).ok().to_owned();
        assert_eq!(read(&[]), "open user.note\nclosed user.note");
        let refusal = world.by_tier("13", "95");
        assert_eq!(read(&["--deny", "closed"]), format!("open user.note\n{refusal}"));
    }
}
