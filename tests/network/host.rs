//! The host's own ports, and the sandbox's.

use crate::common::{Host, Ran, TIERS, text};
use crate::lab;
use crate::lab::*;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn a_host_port_opens_that_port_alone() {
    let _lab = lab!();
    serve(TcpListener::bind("127.0.0.1:7000").unwrap(), greet);
    serve(TcpListener::bind("[::1]:7001").unwrap(), greet);
    let other = serve(TcpListener::bind("[::]:7002").unwrap(), greet);
    for way in HOSTS.map(|host| (host, "direct")).into_iter().chain([(Host::Docker, "proxied")]) {
        let (policy, no) =
            ("--host-port 7000 --host-port 7001", either(way, "ECONNREFUSED", "403"));
        let ran = reach(way, policy, "127.0.0.1:7000 localhost:7000 [::1]:7000 127.0.0.1:7001");
        assert_eq!(ran.ok(), "127.0.0.1 127.0.0.1 127.0.0.1 ::1", "{way:?}");
        let targets =
            "127.0.0.1:7002 127.0.0.9:7002 0.0.0.0:7002 [::]:7002 [::ffff:127.0.0.1]:7002";
        assert_eq!(reach(way, policy, targets).ok(), [no; 5].join(" "), "{way:?}");
        assert_eq!(reach(way, policy, &format!("{OWN}:7002")).ok(), refusal(way));
    }
    assert_eq!(other.load(SeqCst), 0);
    assert_eq!(reach(DIRECT, "--host-port 7002", "127.0.0.1:7002").ok(), "127.0.0.1");
}

#[test]
fn why_and_the_run_agree_that_only_a_host_port_opens_the_hosts_loopback() {
    let _lab = lab!();
    serve(TcpListener::bind("127.0.0.1:7000").unwrap(), greet);
    for (policy, code, seen) in [
        ("--allow-host 127.0.0.1:7000 --allow-private 127.0.0.1", 1, "ECONNREFUSED"),
        ("--host-port 7000", 0, "127.0.0.1"),
    ] {
        let why = [&["why"], &flags(policy)[..], &["connect", "127.0.0.1:7000"]].concat();
        assert_eq!(Ran::of(&mut world(Host::Native).stockade(&why)).code, Some(code));
        for host in TIERS {
            assert_eq!(reach((host, "direct"), policy, "127.0.0.1:7000").ok(), seen);
        }
    }
    let ran = reach((Host::Docker, "direct"), "", "127.0.0.1:7000");
    assert_eq!(denial(&ran, "127.0.0.1:7000", "hint"), "--host-port 7000");
}

#[test]
fn the_command_reaches_its_own_servers() {
    let _lab = lab!();
    let code = "
for bound, asked in ('127.0.0.1', 'localhost'), ('0.0.0.0', '127.0.0.1'), ('::1', '::1'):
    family = socket.AF_INET6 if ':' in bound else socket.AF_INET
    with socket.socket(family) as finder:
        finder.bind((bound, 0))
        port = finder.getsockname()[1]
    server = socket.create_server((bound, port), family=family)
    client = connect(f'{asked}:{port}')
    server.accept()[0].sendall(b'own')
    print(line(client), end=' ')";
    for host in HOSTS {
        for connect in ["direct", "nonblocking"] {
            assert_eq!(python((host, connect), "", code).ok(), "own own own ");
        }
    }
}

#[test]
fn a_published_port_is_on_the_hosts_loopback_and_nowhere_else() {
    let lab = lab!();
    let code = "
server = socket.create_server(('0.0.0.0', 7000))
pause()
stream = server.accept()[0]
stream.sendall(rest(stream) * 1000000)";
    let code = program("direct", code);
    let control = TcpListener::bind("0.0.0.0:7000").unwrap();
    lab.far(|| TcpStream::connect((OWN, 7000))).unwrap();
    drop(control);
    for host in HOSTS {
        let world = world(host);
        let mut paused = Paused::start(&world, "--publish 7000", &code);
        paused.resume();
        for refused in
            [lab.far(|| TcpStream::connect((OWN, 7000))), TcpStream::connect((OWN, 7000))]
        {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::ConnectionRefused, "{host:?}");
        }
        let (mut stream, mut reply) = (TcpStream::connect("127.0.0.1:7000").unwrap(), Vec::new());
        stream.write_all(b"ping").and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        stream.read_to_end(&mut reply).unwrap();
        assert!(reply == b"ping".repeat(1_000_000));
        paused.finish().ok();
        assert!(TcpStream::connect("127.0.0.1:7000").is_err());
    }
}

#[test]
fn a_port_is_closed_to_the_host_unless_published_and_must_be_free() {
    let _lab = lab!();
    let world = world(Host::Native);
    let code = program("direct", "server = socket.create_server(('', 7000)); pause()");
    for (policy, expected) in [("", Some(ErrorKind::ConnectionRefused)), ("--publish 7000", None)] {
        let paused = Paused::start(&world, policy, &code);
        assert_eq!(TcpStream::connect("127.0.0.1:7000").err().map(|it| it.kind()), expected);
        paused.finish().ok();
    }
    let _taken = TcpListener::bind("127.0.0.1:7000").unwrap();
    world.run(&["--publish", "7000"], &["true"]).refused(125, "in use");
}

#[test]
fn the_hosts_network_lifts_no_other_guarantee() {
    let lab = lab!();
    serve(lab.listen(7000), greet);
    serve(TcpListener::bind("127.0.0.1:7000").unwrap(), greet);
    let _decoy =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name("decoy").unwrap()).unwrap();
    assert!(std::path::Path::new("/etc/resolv.conf").is_symlink());
    for (host, hidden) in HOSTS.into_iter().zip(["ENOENT", "EACCES", "EACCES"]) {
        let world = world(host);
        let code = format!(
            "{}
print(outcome(lambda: socket.socket(socket.AF_UNIX).connect('\\0decoy')))
print(outcome(lambda: open({:?}).close()))",
            greetings("example.com:7000 localhost:7000"),
            text(&world.key)
        );
        assert_eq!(unconfined(&code), format!("{SERVER} 127.0.0.1\nNone\nNone"));
        let ran = world.run(&["--net", "host"], &["python3", "-c", &program("direct", &code)]);
        assert_eq!(ran.ok(), format!("{SERVER} 127.0.0.1\nEPERM\n{hidden}"), "{host:?}");
        assert_eq!(ran.report["waived"], serde_json::json!(["network"]));
    }
}
