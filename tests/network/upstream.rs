//! The caller's own proxy.

use crate::common::{Host, Ran};
use crate::lab;
use crate::lab::*;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::mpsc::{self, Receiver};

pub const URL: &str = "http://user:decoy%40word@198.51.100.11:3128";
pub const LOGIN: &str = "Proxy-Authorization: Basic dXNlcjpkZWNveUB3b3Jk";

/// Starts a proxy that wants `LOGIN` and plays the server itself. Gives the requests that it gets.
fn proxy(lab: &Lab) -> Receiver<String> {
    let (heard, told) = mpsc::channel();
    serve(lab.listen(3128), move |mut stream| {
        let head = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        heard.send(head[0].clone()).unwrap();
        let status = if head.contains(&LOGIN.into()) { 200 } else { 407 };
        stream.write_all(format!("HTTP/1.1 {status} Status\r\n\r\nproxied\n").as_bytes())
    });
    told
}

pub fn run((host, connect): Way, env: &[(&str, &str)], code: &str) -> Ran {
    let (world, code) = (world(host), program(connect, code));
    let policy =
        flags("--allow-host *.example.com --allow-host *.example.com:8080 --host-port 7000");
    let (mut command, report) = world.command(&policy, &["python3", "-c", &code]);
    Ran::of(command.envs(env.iter().copied())).with_report(&report)
}

#[test]
fn it_carries_what_is_allowed_and_not_exempt() {
    let lab = lab!();
    let requests = proxy(&lab);
    serve(lab.listen(443), greet);
    serve(std::net::TcpListener::bind("127.0.0.1:7000").unwrap(), greet);
    lab.name("inner.example.com", &["10.9.0.10"]);
    let env = [("HTTPS_PROXY", URL), ("NO_PROXY", "example.net, .near.example.com")];
    let targets = "a.example.com:443 a.near.example.com:443 127.0.0.1:7000 inner.example.com:443 \
                   a.example.com:22";
    for way in WAYS {
        let no = refusal(way);
        let ran = run(way, &env, &greetings(targets));
        assert_eq!(ran.ok(), format!("proxied {SERVER} 127.0.0.1 {no} {no}"));
        assert_eq!(Vec::from_iter(requests.try_iter()), ["CONNECT a.example.com:443 HTTP/1.1"]);
    }
}

#[test]
fn its_credentials_stay_outside() {
    let lab = lab!();
    let _requests = proxy(&lab);
    let code = "
import glob
print(attempt(connect, 'a.example.com:443'), os.environ)
for path in glob.glob('/proc/[0-9]*/environ'):
    print(outcome(lambda: open(path, 'rb').read()))";
    for way in [DIRECT, (Host::Docker, "proxied")] {
        let ran = run(way, &[("https_proxy", URL)], code);
        assert!(ran.ok().starts_with("proxied environ("), "{ran:#?}");
        assert!(!format!("{ran:?}").contains("decoy%40word"), "{ran:#?}");
    }
}

#[test]
fn it_is_never_gone_around_when_it_fails() {
    let lab = lab!();
    let (_requests, accepted) = (proxy(&lab), serve(lab.listen(443), greet));
    serve(lab.listen(1080), socks_proxy);
    let code = format!("{}; exit(1)", greetings("a.example.com:443"));
    for (url, reason) in [
        ("http://user:decoy@198.51.100.11:3128", "the upstream proxy answered 407"),
        ("http://user:decoy@198.51.100.11:3129", "Connection refused"),
        ("socks4://user:decoy@198.51.100.11:3128", "is not an http:// URL"),
        ("https://user:decoy@198.51.100.11:3128", "is not an http:// URL"),
        ("http://user:decoy@198.51.100.11:port", "its host or port is malformed"),
        (" ", "its host or port is malformed"),
        ("socks5://198.51.100.11", "wants a login"),
        ("socks5h://user:decoy2@198.51.100.11", "refused the user name and password"),
    ] {
        for name in ["HTTPS_PROXY", "ALL_PROXY"] {
            let ran = run((Host::Docker, "proxied"), &[(name, url)], &code);
            ran.failed_with(reason);
            assert!(ran.stdout == "502\n" && !format!("{ran:?}").contains("decoy"), "{ran:#?}");
        }
    }
    assert_eq!(accepted.load(std::sync::atomic::Ordering::SeqCst), 0);
}

/// Starts a proxy on `port` that says its port and the login that it was given.
fn telling_proxy(lab: &Lab, port: u16) {
    serve(lab.listen(port), move |mut stream| {
        let head = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let login = head.iter().find_map(|line| line.strip_prefix("Proxy-Authorization: Basic "));
        writeln!(stream, "HTTP/1.1 200 OK\r\n\r\n{port}{}", login.unwrap_or_default())
    });
}

#[test]
fn it_is_chosen_as_curl_chooses_it() {
    let lab = lab!();
    for port in [1, 2, 1080] {
        telling_proxy(&lab, port);
    }
    for port in [80, 443] {
        serve(lab.listen(port), greet);
    }
    let (one, two) = ("198.51.100.11:1", "http://198.51.100.11:2/");
    let cases: [(&[_], _); 9] = [
        (&[("ALL_PROXY", one)], "1 1"),
        (&[("ALL_PROXY", one), ("all_proxy", two)], "2 2"),
        (&[("ALL_PROXY", one), ("http_proxy", two), ("https_proxy", "")], "2 1"),
        (&[("ALL_PROXY", one), ("HTTP_PROXY", two), ("HTTPS_PROXY", two)], "1 2"),
        (&[("ALL_PROXY", one), ("no_proxy", "example.com")], "direct direct"),
        (&[("HTTPS_PROXY", one)], "direct 1"),
        (&[("HTTP_PROXY", one)], "1 direct"),
        (&[("HTTP_PROXY", one), ("REQUEST_METHOD", "GET")], "direct direct"),
        (&[("all_proxy", "http://token@198.51.100.11")], "1080dG9rZW46 1080dG9rZW46"),
    ];
    for way in [DIRECT, (Host::Docker, "proxied")] {
        for (env, expected) in cases {
            let ran = run(way, env, &greetings("a.example.com:80 a.example.com:443"));
            assert_eq!(ran.ok().replace(SERVER, "direct"), expected, "{env:?}");
        }
    }
}

/// Wants the password `decoy`, and plays a server that says which destination was asked for.
fn socks_proxy(mut stream: TcpStream) -> io::Result<()> {
    let read = |length: u8| {
        let mut bytes = vec![0; length.into()];
        (&stream).read_exact(&mut bytes).map(|()| bytes)
    };
    let has_login = read(read(2)?[1])?.contains(&2);
    (&stream).write_all(&[5, if has_login { 2 } else { 255 }])?;
    read(read(2)?[1])?;
    let is_wrong = read(read(1)?[0])? != b"decoy";
    (&stream).write_all(&[1, is_wrong.into()])?;
    let host = match read(4)?[3] {
        1 => Ipv4Addr::from(<[u8; 4]>::try_from(read(4)?).unwrap()).to_string(),
        _ => String::from_utf8(read(read(1)?[0])?).unwrap(),
    };
    let port = u16::from_be_bytes(read(2)?.try_into().unwrap());
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    stream.write_all(format!("{host}:{port}\n").as_bytes())
}

#[test]
fn it_may_speak_socks5() {
    let lab = lab!();
    serve(lab.listen(1080), socks_proxy);
    lab.name("inner.example.com", &["10.9.0.10"]);
    let code = greetings("a.example.com:80 a.example.com:443 inner.example.com:443");
    for way in WAYS {
        for (scheme, host) in [("socks5", SERVER), ("socks5h", "a.example.com")] {
            let url = format!("{scheme}://user:decoy@198.51.100.11");
            let ran = run(way, &[("ALL_PROXY", &url)], &code);
            assert_eq!(ran.ok(), format!("{host}:80 {host}:443 {}", refusal(way)));
        }
    }
}
