//! A relayed connection behaves as a direct one does.

use crate::common::Host;
use crate::lab;
use crate::lab::*;
use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

const POLICY: &str = "--allow-host example.com --allow-host 198.51.100.10 --host-port 7000";

#[test]
fn bulk_data_crosses_both_ways_at_once_unchanged() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
from threading import Thread
stream, data = connect('example.com:80'), b'x' + os.urandom(20 << 20)
line(stream)
Thread(target=lambda: (stream.sendall(data), stream.shutdown(socket.SHUT_WR))).start()
print(rest(stream) == data)";
    for way in WAYS {
        assert_eq!(python(way, POLICY, code).ok(), "True");
    }
}

#[test]
fn either_side_can_stop_sending_and_go_on_receiving() {
    let lab = lab!();
    serve(lab.listen(80), |mut stream| {
        let text = std::io::read_to_string(&stream)?;
        stream.write_all(text.to_uppercase().as_bytes())
    });
    let (heard, told) = mpsc::channel();
    serve(lab.listen(443), move |mut stream| {
        stream.write_all(b"bye").and_then(|()| stream.shutdown(std::net::Shutdown::Write))?;
        std::io::read_to_string(stream).map(|text| heard.send(text).unwrap())
    });
    let code = "
first, second = connect('example.com:80'), connect('example.com:443')
first.sendall(b'asked')
first.shutdown(socket.SHUT_WR)
print(rest(first), rest(second))
second.sendall(b'late')";
    for way in WAYS {
        assert_eq!(python(way, POLICY, code).ok(), "b'ASKED' b'bye'");
        assert_eq!(told.recv().unwrap(), "late");
    }
}

#[test]
fn what_is_sent_just_before_exit_arrives_whole() {
    let lab = lab!();
    let (heard, told) = mpsc::channel();
    serve(lab.listen(80), move |stream| {
        heard.send(std::io::read_to_string(stream).ok()).map_err(std::io::Error::other)
    });
    for way in WAYS.into_iter().chain([(Host::Native, "nonblocking")]) {
        for size in [1, 8 << 20] {
            let code =
                format!("s = connect('example.com:80'); s.sendall(b'x' * {size}); os._exit(0)");
            let ran = python(way, POLICY, &code);
            assert_eq!((ran.ok(), &ran.report["connections"][0]["bytes_sent"]), ("", &size.into()));
            assert_eq!(told.recv().unwrap().map(|text| text.len()), Some(size), "{way:?}");
        }
    }
    let code =
        "s = proxy(); s.sendall(b'PUT http://example.com/ HTTP/1.0\\r\\n\\r\\nbody'); os._exit(0)";
    for _ in 0..5 {
        python(DIRECT, POLICY, code).ok();
        let request = told.recv_timeout(Duration::from_secs(60)).unwrap().unwrap();
        assert!(request.ends_with("\r\n\r\nbody"), "{request}");
    }
}

#[test]
fn data_that_a_server_will_not_take_is_reported_and_not_passed_off_as_whole() {
    let lab = lab!();
    let listener = lab.listen(80);
    let code = "
stream = connect('example.com:80')
stream.settimeout(0.5)
print(outcome(lambda: stream.sendall(b'x' * (200 << 20))))";
    let ran = python(DIRECT, POLICY, code);
    assert_eq!(ran.ok(), "ETIMEDOUT");
    assert!(ran.stderr.contains("sent to example.com:80 was not delivered"), "{ran:#?}");
    let error = listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn a_reset_is_not_taken_for_a_clean_end() {
    let lab = lab!();
    serve(lab.listen(80), |mut stream| {
        stream.read_exact(&mut [0])?;
        stream.write_all(b"partial\n")?;
        Ok(rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?)
    });
    let code =
        "s = connect('example.com:80'); s.send(b'x'); print(line(s), outcome(lambda: rest(s)))";
    assert_eq!(unconfined(code), "partial ECONNRESET");
    for way in WAYS {
        assert_eq!(python(way, POLICY, code).ok(), "partial ECONNRESET");
    }
}

#[test]
fn connect_fails_where_nobody_listens() {
    let _lab = lab!();
    let code = "
for target in ['198.51.100.10:80', '127.0.0.1:7000'] * 2:
    print(outcome(lambda: direct(target)), outcome(lambda: nonblocking(target)), end=' ')";
    for host in HOSTS {
        assert_eq!(python((host, "direct"), POLICY, code).ok(), "ECONNREFUSED ".repeat(8));
    }
}

#[test]
fn a_server_that_never_answers_holds_up_neither_an_event_loop_nor_the_end_of_the_run() {
    let lab = lab!();
    serve(lab.listen(443), greet);
    // With its queue full, a listener ignores whoever comes next.
    let silent = lab.listen(80);
    rustix::net::listen(&silent, 0).unwrap();
    let _first = std::net::TcpStream::connect((SERVER, 80)).unwrap();
    let code = "
stream = nonblocking('example.com:80')
stream.setblocking(False)
print(outcome(lambda: stream.recv(1)), attempt(direct, 'example.com:443'))";
    let ran = python(DIRECT, POLICY, code);
    assert_eq!((ran.ok(), &*ran.stderr), (&*format!("EAGAIN {SERVER}"), ""));
}

#[test]
fn a_socket_keeps_its_options_and_its_place_in_epoll() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
import select
stream, watcher = socket.socket(), select.epoll()
stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
watcher.register(stream, select.EPOLLIN)
stream.connect(('198.51.100.10', 80))
print(stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY), os.get_blocking(stream.fileno()))
watcher.modify(stream, select.EPOLLIN)
print(len(watcher.poll(60)), line(stream))";
    for host in HOSTS {
        assert_eq!(python((host, "direct"), POLICY, code).ok(), format!("1 True\n1 {SERVER}"));
    }
}
