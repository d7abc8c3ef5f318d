//! Malformed, oversized, slow and very many requests. The gateway must go on serving after each.

use crate::common::{Host, Ran, TIERS};
use crate::lab;
use crate::lab::*;
use std::sync::atomic::Ordering::SeqCst;

/// Runs `code`, and requires that the gateway still works and stayed under `most_mb` of memory.
#[track_caller]
fn survives((host, connect): Way, most_mb: u64, code: &str) -> Ran {
    let room = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (4096, 4096))";
    let last = format!("assert attempt(connect, 'www.example.com:80') == '{SERVER}'; pause()");
    let (world, code) = (world(host), program(connect, &format!("{room}\n{code}\n{last}")));
    let paused = Paused::start(&world, "--allow-host *.example.com", &code);
    let (peak_mb, ran) = (paused.supervisor("VmHWM:") >> 10, paused.finish());
    assert!(peak_mb < most_mb, "the supervisor took {peak_mb} MB");
    ran
}

#[test]
fn bad_proxy_requests_are_answered_and_reach_nobody() {
    let lab = lab!();
    let accepted = serve(lab.listen(80), greet);
    let code = r#"
def ask(request):
    stream = proxy()
    outcome(lambda: (stream.sendall(request), stream.shutdown(socket.SHUT_WR)))
    return line(stream).split()[1]
hosts = [b'a.example.com\0.example.org', b'a .example.com', b'0x7f.1', b'2130706433', b'',
         b'a.example.com@10.9.0.10', b'a' * 300 + b'.example.com', b'a.example.com:99999']
print(*{ask(it) for it in [
    b'', b'\xff' * 100, b'GET / HTTP/1.1\r\n\r\n', b'CONNECT a.example.com:80 HTTP/1.1\r\n',
    b'GET http://a.example.com/ HTTP/1.1\r\n' + b'A: b\r\n' * 1000 + b'\r\n',
    b'GET http://a.example.com/' + b'a' * (100 << 20),
    *(b'CONNECT %s:80 HTTP/1.1\r\n\r\n' % it for it in hosts),
    *(b'GET http://%s:80/ HTTP/1.1\r\n\r\n' % it for it in hosts),
]})"#;
    for host in TIERS {
        assert_eq!(survives((host, "proxied"), 50, code).ok(), "400");
        assert_eq!(accepted.swap(0, SeqCst), 1);
    }
}

#[test]
fn a_stalled_request_holds_up_no_other_and_is_ended() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
stalled = [proxy() for _ in range(200)]
for stream in stalled:
    stream.send(b'CONNECT a.exa')
print(attempt(connect, 'a.example.com:80'), *{line(it).split()[1] for it in stalled})";
    assert_eq!(survives((Host::Docker, "proxied"), 50, code).ok(), format!("{SERVER} 400"));
}

#[test]
fn bad_tls_hellos_are_refused() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = r#"
import ssl
def send(opening):
    stream = connect('a.example.com:80')
    line(stream)
    error = outcome(lambda: stream.sendall(opening))
    return error or outcome(lambda: stream.recv(1))
def hello(name):
    context, output = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    outcome(context.wrap_bio(ssl.MemoryBIO(), output, server_hostname=name).do_handshake)
    return b''.join(b'\x16\3\1\0\1' + bytes([it]) for it in output.read()[5:])
print(send(hello('a.example.com')), *{send(it) for it in [
    hello('b.example.com'), b'\x16\3\1\0\4\1\0\0\0', b'\x15\3\1\0\2\1\0' + hello('a.example.com'),
    b'\x16\3\1\0\4\1\xff\xff\xff' + (b'\x16\3\1\x40\0' + bytes(1 << 14)) * 4000,
]})"#;
    for way in [DIRECT, (Host::Docker, "proxied")] {
        assert_eq!(survives(way, 50, code).ok(), r"b'\x16' ECONNRESET");
    }
}

#[test]
fn damaged_and_endless_queries_stay_inside_and_within_bounds() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = r#"
import random
random.seed(1)
socket.gethostbyname('www.example.com')
stub, noise = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
stub.settimeout(60)
for it in stub, noise:
    it.connect((open('/etc/resolv.conf').read().split()[1], 53))
def query(name):
    labels = b''.join(bytes([len(it)]) + it.encode() for it in name.split('.'))
    return b'id\1\0\0\1\0\0\0\0\0\0' + labels + b'\0\0\1\0\1'
def code(name):
    stub.send(query(name))
    return stub.recv(512)[3] & 15
for it in b'', bytes(60000), query('a')[:12] + b'\xc0\x0c\0\1\0\1', b'id\1\0' + b'\xff' * 8:
    noise.send(it)
codes = set()
for number in range(3000):
    damaged = bytearray(query('a.example.org') + random.randbytes(random.randrange(40)))
    damaged[random.randrange(len(damaged))] = random.randrange(256)
    noise.send(damaged)
    codes.add(code(f'n{number}.example.org'))
print(codes, {code(f'n{number}.example.com') for number in range(17000)})"#;
    let ran = survives(DIRECT, 50, code);
    // No such name; then an address, until there are none left.
    assert_eq!(ran.ok(), "{3} {0, 2}");
    assert_eq!(ran.report["denials"].as_array().unwrap().len(), 1000);
    assert!(lab.take_queries().iter().all(|name| name == "www.example.com"));
}

#[test]
fn a_thousand_connections_are_open_at_once() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
streams = [connect('a.example.com:80') for _ in range(1000)]
for number, stream in enumerate(streams):
    stream.sendall(b'%d\\n' % number + b'x' * 70000)
print(sum(line(it) != '' and line(it) == str(number) for number, it in enumerate(streams)))";
    for way in [(Host::Native, "nonblocking"), (Host::Docker, "proxied")] {
        assert_eq!(survives(way, 250, code).ok(), "1000");
    }
}

#[test]
fn connections_past_the_bound_are_refused_until_others_close() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = "
streams = [outcome(lambda: connect('a.example.com:80')) for _ in range(2100)]
print(streams.count('ENOBUFS'))
for stream in streams[:2048]:
    stream.shutdown(socket.SHUT_WR)
    rest(stream)";
    assert_eq!(survives(DIRECT, 150, code).ok(), "52");
}

#[test]
fn bad_arguments_to_connect_get_the_kernels_errors() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    let code = r#"
import ctypes, struct
libc, stream = ctypes.CDLL(None, use_errno=True), socket.socket()
good = struct.pack('=H', socket.AF_INET) + b'\0\x50' + socket.inet_aton('198.51.100.10') + bytes(8)
for fd, address, length in [(-1, good, 16), (999, good, 16), (stream.fileno(), None, 16),
                            (stream.fileno(), good, 3), (stream.fileno(), good, 1 << 20)]:
    print(libc.connect(fd, address, length) and errno.errorcode[ctypes.get_errno()], end=' ')
print(libc.connect(stream.fileno(), good, 16), line(stream))"#;
    let expected = format!("EBADF EBADF EFAULT EINVAL EINVAL 0 {SERVER}");
    assert_eq!(unconfined(code), expected);
    for host in HOSTS {
        assert_eq!(
            python((host, "direct"), &format!("--allow-host {SERVER}"), code).ok(),
            expected
        );
    }
}
