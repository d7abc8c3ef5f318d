//! A descriptor given as a standard stream carries its data, and gives the command nothing more.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, SECRET, TIERS, World};
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::{Command, Stdio};

/// `script` in Python: confined, and then as a control.
fn both(world: &World, script: &str) -> [Command; 2] {
    let mut control = world.bare("python3");
    control.args(["-c", script]);
    [world.command(&[], &["python3", "-c", script]).0, control]
}

fn connection() -> (OwnedFd, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let given = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (given.into(), listener.accept().unwrap().0)
}

/// Prints how a raw `connect` of the descriptor ends, after it has been disconnected.
fn redial(fd: u8, port: u16) -> String {
    format!(
        "import ctypes, errno, os, struct\n\
         c = ctypes.CDLL(None, use_errno=True); c.connect({fd}, bytes(16), 16)\n\
         address = struct.pack('<H', 2) + struct.pack('>H4B8x', {port}, 127, 0, 0, 1)\n\
         failed = c.connect({fd}, address, 16)\n\
         open('said', 'w').write(errno.errorcode[ctypes.get_errno()] if failed else 'ok')"
    )
}

#[test]
fn a_tcp_socket_reaches_only_its_own_peer() {
    needs!("python3");
    let decoy = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = decoy.local_addr().unwrap().port();
    for world in TIERS.map(World::on) {
        for (fd, error) in [(0, "EINVAL"), (1, "ENOTSOCK"), (2, "ENOTSOCK")] {
            let error = world.by_tier(error, "ECONNREFUSED");
            for (mut command, expected) in
                both(&world, &redial(fd, port)).into_iter().zip([error, "ok"])
            {
                let (given, _peer) = connection();
                match fd {
                    0 => command.stdin(given),
                    1 => command.stdout(given),
                    _ => command.stderr(given),
                };
                assert!(command.status().unwrap().success());
                assert_eq!(world.read("said"), expected, "{fd} on {:?}", world.host);
            }
        }
    }
}

#[test]
fn a_command_serves_its_peer_as_under_inetd() {
    needs!("python3");
    let script = "import socket, sys\n\
                  s = socket.socket(fileno=0); s.sendall(b'hello ')\n\
                  data = s.makefile('rb').read(); print(len(data), flush=True); s.shutdown(socket.SHUT_WR)";
    for world in TIERS.map(World::on) {
        let (given, mut peer) = connection();
        let [mut command, _] = both(&world, script);
        let mut child = command.stdin(given.try_clone().unwrap()).stdout(given).spawn().unwrap();
        peer.write_all(&vec![b'x'; 3 << 20]).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
        assert_eq!(std::io::read_to_string(peer).unwrap(), "hello 3145728\n");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_datagram_socket_reaches_only_its_own_peer() {
    needs!("python3");
    for world in TIERS.map(World::on) {
        let [given, peer, decoy] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        given.connect(peer.local_addr().unwrap()).unwrap();
        decoy.set_nonblocking(true).unwrap();
        let script = format!(
            "import ctypes, os, struct\n\
             os.write(0, os.read(0, 99) + os.read(0, 99))\n\
             address = struct.pack('<H', 2) + struct.pack('>H4B8x', {}, 127, 0, 0, 1)\n\
             ctypes.CDLL(None).sendto(0, b'out', 3, 0, address, 16)",
            decoy.local_addr().unwrap().port()
        );
        for (mut command, reaches) in both(&world, &script).into_iter().zip([false, true]) {
            for datagram in [&b"one"[..], b"two"] {
                peer.send_to(datagram, given.local_addr().unwrap()).unwrap();
            }
            Ran::of(command.stdin(OwnedFd::from(given.try_clone().unwrap()))).ok();
            let mut reply = [0; 99];
            let length = peer.recv(&mut reply).unwrap();
            assert!(reply[..length].starts_with(b"onetwo"));
            assert_eq!(decoy.recv(&mut reply).is_ok(), reaches);
            assert!(reaches || peer.recv(&mut reply).unwrap() == 3);
        }
    }
}

#[test]
fn what_would_lead_out_of_the_sandbox_is_refused() {
    use rustix::fs::{Mode, OFlags};
    use rustix::net::{AddressFamily, SocketType, socket};
    use rustix::process::{PidfdFlags, getpid, pidfd_open};
    for world in TIERS.map(World::on) {
        for (given, cause) in [
            (OwnedFd::from(TcpListener::bind("127.0.0.1:0").unwrap()), "no peer"),
            (UdpSocket::bind("127.0.0.1:0").unwrap().into(), "no peer"),
            (UnixDatagram::unbound().unwrap().into(), "no peer"),
            (socket(AddressFamily::INET, SocketType::STREAM, None).unwrap(), "no peer"),
            (socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap(), "no peer"),
            (socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap(), "no peer"),
            (rustix::fs::open(&world.key, OFlags::PATH, Mode::empty()).unwrap(), "O_PATH"),
            (pidfd_open(getpid(), PidfdFlags::empty()).unwrap(), "standard streams"),
            (File::open("/proc/self/ns/net").unwrap().into(), "a namespace"),
        ] {
            Ran::of(world.command(&[], &["true"]).0.stdin(given)).refused(125, cause);
        }
    }
}

#[test]
fn a_script_that_is_piped_to_a_shell_cannot_be_added_to() {
    for world in TIERS.map(World::on) {
        let inject = "sh -c 'echo \"touch ../injected\" > /proc/self/fd/0'";
        for (prefix, is_injected) in [(&*format!("{} run --", common::STOCKADE), false), ("", true)]
        {
            let mut shell = world.bare("sh");
            common::locks::pretend(world.host, &mut shell);
            let mut shell = shell.stdin(Stdio::piped()).spawn().unwrap();
            writeln!(shell.stdin.take().unwrap(), "{prefix} {inject}").unwrap();
            shell.wait().unwrap();
            assert_eq!(world.home.join("injected").exists(), is_injected);
        }
    }
}

#[test]
fn what_others_wrote_to_its_output_cannot_be_read_back() {
    for world in TIERS.map(World::on) {
        let script = format!("echo own; head -c {} /proc/self/fd/3 3>&1 > stolen", "own".len());
        let script = format!("exec 3>&1; {script} || true");
        let mut control = world.bare("sh");
        control.args(["-c", &script]);
        // Inside, the relay may have taken its own output first, and then there is nothing to read.
        let confined = world.command(&["--timeout", "1s"], &["sh", "-c", &script]).0;
        for (mut command, steals) in [(confined, false), (control, true)] {
            let (_reader, mut writer) = std::io::pipe().unwrap();
            writer.write_all(SECRET.as_bytes()).unwrap();
            command.stdout(writer).stderr(Stdio::null()).status().unwrap();
            assert_eq!(world.read("stolen") == SECRET[..3], steals);
        }
    }
}

#[test]
fn a_named_pipe_keeps_its_mode() {
    for world in TIERS.map(World::on) {
        world.set_up("mkfifo -m 600 ../../outside/fifo");
        let path = world.outside.join("fifo");
        let mut control = world.bare("chmod");
        control.args(["666", "/proc/self/fd/0"]);
        let confined = world.command(&[], &["chmod", "666", "/proc/self/fd/0"]).0;
        for (mut command, mode) in [(confined, 0o600), (control, 0o666)] {
            Ran::of(command.stdin(File::options().read(true).write(true).open(&path).unwrap()))
                .ok();
            assert_eq!(path.metadata().unwrap().mode() & 0o777, mode);
        }
    }
}

#[test]
fn a_log_that_is_appended_to_cannot_be_emptied() {
    for world in TIERS.map(World::on) {
        let script = "echo new > /proc/self/fd/1";
        let mut control = world.bare("sh");
        control.args(["-c", script]);
        let confined = world.command(&[], &["sh", "-c", script]).0;
        for (mut command, expected) in [(confined, "old\nnew\n"), (control, "new\n")] {
            let log = world.file("../../outside/log", "old\n");
            Ran::of(command.stdout(File::options().append(true).open(&log).unwrap())).ok();
            assert_eq!(world.read(&log), expected);
        }
    }
}

#[test]
fn a_relayed_file_is_still_held_to_its_size_limit() {
    for world in TIERS.map(World::on) {
        let log = world.file("../../outside/log", "old\n");
        world.file("size.toml", "limits.file_size = '1K'");
        let (mut command, report) = world.command(&["-p", "size.toml"], &["seq", "9999"]);
        let ran = Ran::of(command.stdout(File::options().append(true).open(&log).unwrap()));
        assert_eq!(ran.with_report(&report).report["limit"], "file_size");
        assert_eq!(world.read(&log).len(), 1024);
    }
}

#[test]
fn a_new_file_is_handed_over_with_no_copy_and_keeps_its_metadata() {
    needs!("python3");
    let script = "import os\n\
                  os.write(1, b'----'); os.pwrite(1, b'ok', 0); os.fchmod(1, 0o777); os.utime(1, (1, 1))";
    for world in TIERS.map(World::on) {
        for (mut command, mode) in both(&world, script).into_iter().zip([0o600, 0o777]) {
            let path = world.file("../../outside/new", "");
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600)).unwrap();
            let ran = Ran::of(command.stdout(File::create(&path).unwrap()));
            let meta = path.metadata().unwrap();
            assert_eq!((&*world.read(&path), meta.mode() & 0o777), ("ok--", mode), "{ran:?}");
            assert_eq!(meta.mtime() == 1, mode == 0o777);
            assert!(
                mode == 0o777 || ran.stderr.contains(world.by_tier("put back", "not permitted"))
            );
        }
    }
}

#[test]
fn input_that_the_command_does_not_read_is_left_for_the_caller() {
    const INPUT: &[u8] = b"one\ntwo\n";
    for world in TIERS.map(World::on) {
        let file = |name| OwnedFd::from(File::open(world.file(name, INPUT)).unwrap());
        let (pipe, mut writer) = std::io::pipe().unwrap();
        let (tcp, mut tcp_peer) = connection();
        let (unix, mut unix_peer) = UnixStream::pair().unwrap();
        for end in [&mut writer as &mut dyn Write, &mut tcp_peer, &mut unix_peer] {
            end.write_all(INPUT).unwrap();
        }
        drop((writer, tcp_peer, unix_peer));
        for input in
            [file("../../outside/input"), file(".git/input"), pipe.into(), tcp, unix.into()]
        {
            for (script, said) in [("true", ""), ("read line; echo $line", "one")] {
                let mut command = world.command(&[], &["sh", "-c", script]).0;
                assert_eq!(Ran::of(command.stdin(input.try_clone().unwrap())).ok(), said);
            }
            assert_eq!(std::io::read_to_string(File::from(input)).unwrap(), "two\n");
        }
    }
}

#[test]
fn piped_input_arrives_whole_however_it_is_cut() {
    let mut random = fastrand::Rng::with_seed(13);
    let input = Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(3 << 20));
    for world in TIERS.map(World::on) {
        for (block, most) in [("bs=1000", 100_000), ("bs=1M", 3000)] {
            let mut command = world.command(&[], &["dd", block, "of=copy", "status=none"]).0;
            let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
            let (mut pipe, mut rest) = (child.stdin.take().unwrap(), &input[..]);
            while !rest.is_empty() {
                let piece = rest.split_off(..random.usize(1..most).min(rest.len()));
                pipe.write_all(piece.unwrap()).unwrap();
            }
            drop(pipe);
            assert!(child.wait().unwrap().success());
            assert!(std::fs::read(world.project.join("copy")).unwrap() == input);
        }
    }
}

#[test]
fn a_write_fails_once_the_reader_has_gone() {
    for world in TIERS.map(World::on) {
        let script = "echo first; while echo more; do sleep 0.01; done";
        let mut command = world.command(&[], &["sh", "-c", script]).0;
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(128 + libc::SIGPIPE));
    }
}

/// Runs `script` in a shell that is not confined, where `$RUN` starts a run.
fn in_a_pipeline(world: &World, flags: &str, script: &str) -> Ran {
    let mut shell = world.bare("sh");
    common::locks::pretend(world.host, &mut shell);
    Ran::of(shell.args(["-c", script]).env("RUN", format!("{} run {flags} --", common::STOCKADE)))
}

#[test]
fn lines_stay_whole_in_a_pipe_that_several_runs_write() {
    needs!("python3");
    let script = r#"(for letter in a b c d; do
        $RUN python3 -c "import os
for _ in range(10000): os.write(1, b'$letter' * 99 + b'\n')" &
    done; wait) | sort | uniq -c | cut -c -9"#;
    for world in TIERS.map(World::on) {
        for flags in ["", "--max-output 10M"] {
            let ran = in_a_pipeline(&world, flags, script);
            let counts = Vec::from_iter(ran.ok().lines().map(str::trim));
            assert_eq!(counts, ["10000 a", "10000 b", "10000 c", "10000 d"], "{flags}");
        }
    }
}

#[test]
fn input_that_another_process_reads_too_is_never_doubled_in_silence() {
    let run = r#"$RUN python3 -c "import os, select, time
select.select([0], [], []); open('offered', 'w')
while not os.path.exists('taken'): time.sleep(0.01)
os.read(0, 99)""#;
    let script = format!(
        "echo job | {{ exec 3<&0; {run} <&3 & until [ -e offered ]; do sleep 0.01; done
         cat; touch taken; wait $!; }}"
    );
    needs!("python3");
    for world in TIERS.map(World::on) {
        let ran = in_a_pipeline(&world, "", &script);
        assert_eq!((ran.code, &*ran.stdout), (Some(125), "job\n"), "{ran:#?}");
        assert!(ran.stderr.contains("another process read it at the same time"), "{ran:#?}");
    }
}
