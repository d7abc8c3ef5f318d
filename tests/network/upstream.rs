//! The caller's own proxy.

use crate::common::{Host, Ran};
use crate::lab;
use crate::lab::*;
use std::io::{BufRead, BufReader, Write};
use std::sync::mpsc::{self, Receiver};

const URL: &str = "http://user:decoy%40word@198.51.100.11:3128";
const LOGIN: &str = "Proxy-Authorization: Basic dXNlcjpkZWNveUB3b3Jk";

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

fn run((host, connect): Way, env: &[(&str, &str)], code: &str) -> Ran {
    let (world, code) = (world(host), program(connect, code));
    let policy = flags("--allow-host *.example.com --host-port 7000");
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
    let code = format!("{}; exit(1)", greetings("a.example.com:443"));
    for (url, reason) in [
        ("http://user:decoy@198.51.100.11:3128", "the upstream proxy answered 407"),
        ("http://user:decoy@198.51.100.11:3129", "Connection refused"),
        ("socks5://user:decoy@198.51.100.11:3128", "is not an http:// URL"),
    ] {
        let ran = run((Host::Docker, "proxied"), &[("HTTPS_PROXY", url)], &code);
        ran.failed_with(reason);
        assert!(ran.stdout == "502\n" && !format!("{ran:?}").contains("decoy"), "{ran:#?}");
    }
    assert_eq!(accepted.load(std::sync::atomic::Ordering::SeqCst), 0);
}
