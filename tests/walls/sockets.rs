//! The host's loopback and Unix sockets are out of reach.

use crate::common::text;
use crate::hosts::{hidden, worlds};
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

#[test]
fn the_hosts_loopback_is_out_of_reach() {
    let (tcp, udp) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let [tcp, udp] = [tcp.local_addr(), udp.local_addr()].map(|it| it.unwrap().to_string());
    for world in worlds() {
        world.denies(&[], &["connect", &tcp], "ECONNREFUSED");
        world.denies(&[], &["udp", &udp], "ECONNREFUSED");
        assert_eq!(world.probe(&["--net", "host"], &["connect", &tcp]), "ok");
        assert_eq!(
            world.probe(&["--host-port", tcp.split(':').nth(1).unwrap()], &["connect", &tcp]),
            "ok"
        );
    }
}

#[test]
fn the_hosts_unix_sockets_are_unreachable_and_the_sandboxs_own_work() {
    for world in worlds() {
        let name = format!("@{}", world.root.file_name().unwrap().display());
        let paths = [world.project.join("host.sock"), world.outside.join("host.sock")];
        let _listeners = paths.each_ref().map(|path| UnixListener::bind(path).unwrap());
        let _abstract =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name[1..]).unwrap()).unwrap();
        for flags in [&[][..], &["--net", "host"]] {
            world.denies(flags, &["connect", "./host.sock"], "EACCES");
            world.denies(flags, &["connect", text(&paths[1])], hidden(&world));
            let has_own_network = flags.is_empty() && world.has_namespaces();
            world.denies(
                flags,
                &["connect", &name],
                if has_own_network { "ECONNREFUSED" } else { "EPERM" },
            );
            for own in [format!("./own{}.sock", flags.len()), format!("{name}-own")] {
                assert_eq!(
                    world.probe(flags, &["serve", &own]),
                    "ok",
                    "{own} with {flags:?} on {:?}",
                    world.host
                );
            }
        }
        for path in paths.each_ref().map(|path| text(path)) {
            assert_eq!(world.probe(&["--socket-path", path], &["connect", path]), "ok");
        }
        assert_eq!(
            world.probe(&["--socket-path", text(&paths[1])], &["connect", "./host.sock"]),
            "EACCES"
        );
    }
}

#[test]
fn datagrams_do_not_reach_a_host_socket() {
    for world in worlds() {
        let _socket = UnixDatagram::bind(world.project.join("log.sock")).unwrap();
        world.denies(&[], &["datagram", "./log.sock"], "EACCES");
    }
}
