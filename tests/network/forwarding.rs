//! Plain HTTP through a caller's proxy that, like Squid, takes `CONNECT` only to port 443.

use crate::common::{Host, Ran};
use crate::lab;
use crate::lab::*;
use crate::upstream::{LOGIN, URL, run};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, Sender};

fn read_line(from: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    from.read_line(&mut line)?;
    Ok(line.trim_end().into())
}

fn read_body(from: &mut impl BufRead, head: &[String]) -> io::Result<String> {
    let mut body = String::new();
    if let Some(length) = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")) {
        from.take(length.parse().unwrap()).read_to_string(&mut body)?;
    } else if head.contains(&"Transfer-Encoding: chunked".into()) {
        let mut size = 1;
        while size > 0 {
            size = u64::from_str_radix(&read_line(from)?, 16).map_err(io::Error::other)?;
            from.take(size).read_to_string(&mut body)?;
            read_line(from)?;
        }
    }
    Ok(body)
}

/// Plays the server too, and goes on serving whatever a request says about closing.
fn answer(mut stream: &TcpStream, heard: &Sender<String>) -> io::Result<()> {
    let mut from = BufReader::new(stream);
    loop {
        let lines = from.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some(request) = head.first() else { return Ok(()) };
        heard.send(request.clone()).unwrap();
        let url = request.split(' ').nth(1).unwrap();
        if head.contains(&"Expect: 100-continue".into()) {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let body = read_body(&mut from, &head)?;
        let host = head.iter().find_map(|line| line.strip_prefix("Host: ")).unwrap();
        let (status, text) = match url.rsplit('/').next().unwrap() {
            _ if !head.contains(&LOGIN.into()) => (407, String::new()),
            _ if request.starts_with("CONNECT") => (403, String::new()),
            "error" => (503, head.join("\n").replace(' ', "%20")),
            "missing" => (404, "missing".into()),
            "chunks" => {
                stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
                stream.write_all(b"3\r\nchu\r\n3\r\nnks\r\n0\r\n\r\n")?;
                continue;
            }
            "endless" => return stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nuntil the end"),
            "socket" => {
                stream.write_all(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\nhello\n")?;
                return io::copy(&mut from, &mut stream).map(drop);
            }
            _ => (200, format!("{host} {} {body:.5}", body.len())),
        };
        let length = text.len();
        let text = if request.starts_with("HEAD") { "" } else { &text };
        write!(stream, "HTTP/1.1 {status} Status\r\nContent-Length: {length}\r\n\r\n{text}")?;
    }
}

/// Gives the first line of each request that the proxy gets.
fn strict_proxy(lab: &Lab) -> Receiver<String> {
    let (heard, told) = mpsc::channel();
    serve(lab.listen(3128), move |stream| answer(&stream, &heard));
    told
}

/// All but `CONNECT`, which is tried for a client that is slow to speak.
fn requests(told: &Receiver<String>) -> Vec<String> {
    told.try_iter().filter(|line| !line.starts_with("CONNECT")).collect()
}

fn through_proxy(way: Way, code: &str) -> Ran {
    run(way, &[("http_proxy", URL), ("https_proxy", URL)], code)
}

#[test]
fn requests_of_every_shape_share_one_connection() {
    let lab = lab!();
    let told = strict_proxy(&lab);
    let code = "
import http.client
for port in 80, 8080:
    client = http.client.HTTPConnection('a.example.com', port)
    client.sock, client.auto_open = connect(f'a.example.com:{port}'), False
    for method, path, body in [
        ('GET', '/', None), ('HEAD', '/', None), ('POST', '/', b'x' * 3000000),
        ('PUT', '/', iter([b'ab', b'cde'])), ('GET', '/chunks', None), ('GET', '/missing', None),
        ('GET', '/endless', None),
    ]:
        client.request(method, path, body)
        print(client.getresponse().read().decode(), end='|')";
    let answers = |host| {
        format!("{host} 0 ||{host} 3000000 xxxxx|{host} 5 abcde|chunks|missing|until the end|")
    };
    for way in WAYS {
        let ran = through_proxy(way, code);
        assert_eq!(ran.ok(), answers("a.example.com") + &answers("a.example.com:8080"));
        assert_eq!(ran.report["notes"], serde_json::json!([]));
        let requests = requests(&told);
        assert_eq!((requests.len(), &*requests[0]), (14, "GET http://a.example.com/ HTTP/1.1"));
    }
}

#[test]
fn curl_gets_and_uploads_in_both_tiers() {
    let lab = lab!("curl");
    let _told = strict_proxy(&lab);
    let code = r#"
os.system('''curl -sS http://a.example.com/chunks http://b.example.com/ http://b.example.com:8080/
    echo hello | curl -sS --expect100-timeout 99 -T - http://a.example.com/up
    curl -sS -x $STOCKADE_PROXY -d hi http://a.example.com/ http://example.org/''')"#;
    for host in HOSTS {
        let expected = "chunksb.example.com 0 b.example.com:8080 0 a.example.com 6 hello\
            a.example.com 2 histockade denied example.org:80";
        assert_eq!(through_proxy((host, "direct"), code).ok(), expected);
    }
}

#[test]
fn a_client_may_wait_before_it_speaks_and_may_upgrade() {
    let lab = lab!();
    let _told = strict_proxy(&lab);
    let code = r"
import time
stream = connect('a.example.com:80')
time.sleep(1)
stream.sendall(b'GET /socket HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n')
while line(stream):
    pass
stream.sendall(b'echo')
stream.shutdown(socket.SHUT_WR)
print(rest(stream).decode())";
    assert_eq!(through_proxy(DIRECT, code).ok(), "hello\necho");
}

const ASK: &str = r"
import re
def ask(stream, request):
    stream.sendall(request)
    stream.shutdown(socket.SHUT_WR)
    answer = rest(stream).decode()
    assert 'dXNlcjpkZWNveUB3b3Jk' not in answer
    print(*re.findall(r'HTTP/1.1 (\d+)', answer), end='|')
";

#[test]
fn no_request_reaches_a_host_that_was_not_judged() {
    let lab = lab!();
    let told = strict_proxy(&lab);
    let code = r"
other = b'GET http://example.org/ HTTP/1.1\r\nHost: example.org\r\n\r\n'
for request in [
    b'GET / HTTP/1.1\r\nHost: example.org\r\n\r\n' + other,
    b'GET / HTTP/1.1\r\n\r\nCONNECT example.org:443 HTTP/1.1\r\n\r\n',
    b'GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n' + other,
    b'GET @example.org/ HTTP/1.1\r\n\r\n',
    b'POST / HTTP/1.1\r\nContent-Length: 0\r\nContent-Length: 55\r\n\r\n' + other,
    b'POST / HTTP/1.1\r\nContent-Length: 60\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n' + other,
]:
    ask(connect('a.example.com:80'), request)
ask(proxy(), b'GET http://a.example.com/ HTTP/1.1\r\n\r\n' + other)";
    for way in WAYS {
        let ran = through_proxy(way, &format!("{ASK}{code}"));
        assert_eq!(ran.ok(), "200 400|200 400|200 400|400|400|400|200|");
        assert_eq!(requests(&told), ["GET http://a.example.com/ HTTP/1.1"; 4]);
    }
}

#[test]
fn the_proxy_cannot_be_made_to_show_its_credentials() {
    let lab = lab!();
    let told = strict_proxy(&lab);
    let code = r"
for request in [b'TRACE /', b'GET /error', b'GET /missing']:
    ask(connect('a.example.com:80'), request + b' HTTP/1.1\r\nMax-Forwards: 0\r\n\r\n')";
    for way in [DIRECT, (Host::Docker, "proxied")] {
        assert_eq!(through_proxy(way, &format!("{ASK}{code}")).ok(), "400|502|404|");
        assert_eq!(requests(&told).len(), 2);
    }
}

#[test]
fn a_refusal_by_the_proxy_is_named() {
    let lab = lab!();
    let _told = strict_proxy(&lab);
    let send = |data: &str| {
        format!(
            "s = connect('a.example.com:80'); s.send(b'{data}'); print(outcome(lambda: line(s))); exit(1)"
        )
    };
    let ran = through_proxy(DIRECT, &send(r"\0\0"));
    ran.failed_with("the upstream proxy answered 403");
    assert_eq!(ran.stdout, "ECONNRESET\n");
    let ran =
        run(DIRECT, &[("http_proxy", "198.51.100.11:3128")], &send(r"GET / HTTP/1.1\r\n\r\n"));
    ran.failed_with("the upstream proxy answered 407");
    assert_eq!(ran.stdout, "HTTP/1.1 502 Bad Gateway\n");
}
