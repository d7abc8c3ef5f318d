//! An allowed name must not be a way to the host or to its private network.

use crate::common::{Host, TIERS};
use crate::lab;
use crate::lab::*;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn a_name_with_an_inner_address_is_refused_until_that_is_named() {
    let lab = lab!();
    let accepted =
        [serve(lab.listen(80), greet), serve(TcpListener::bind("[::]:80").unwrap(), greet)];
    for (answer, address, class, reached) in [
        ("127.0.0.1", "127.0.0.1", "loopback", "127.0.0.1"),
        ("::1", "::1", "loopback", "::1"),
        ("::ffff:127.0.0.1", "127.0.0.1", "loopback", "127.0.0.1"),
        ("0.0.0.0", "0.0.0.0", "unspecified", "127.0.0.1"),
        ("10.9.0.10", "10.9.0.10", "private", "10.9.0.10"),
        (OWN, OWN, "this host's own", OWN),
        ("2001:db8::1", "2001:db8::1", "this host's own", "2001:db8::1"),
    ] {
        lab.name("example.com", &[answer]);
        for way in [DIRECT, (Host::Docker, "proxied")] {
            let ran = reach(way, "--allow-host example.com", "example.com:80");
            assert_eq!(ran.ok(), refusal(way), "{answer}");
            assert_eq!(denial(&ran, "example.com:80", "rule"), format!("{address} is {class}"));
            let policy =
                format!("--allow-host example.com {}", denial(&ran, "example.com:80", "hint"));
            assert_eq!(reach(way, &policy, "example.com:80").ok(), reached);
            assert_eq!(accepted.iter().map(|it| it.swap(0, SeqCst)).sum::<usize>(), 1);
        }
    }
}

#[test]
fn a_private_address_needs_both_rules() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    for way in TIERS.map(|host| (host, "direct")) {
        let rules = ["--allow-host 10.9.0.10", "--allow-private 10.9.0.0/24"];
        for rule in rules {
            assert_eq!(reach(way, rule, "10.9.0.10:80").ok(), "ENETUNREACH");
        }
        assert_eq!(reach(way, &rules.join(" "), "10.9.0.10:80").ok(), "10.9.0.10");
    }
}

#[test]
fn each_connection_resolves_once_and_goes_where_that_said() {
    let lab = lab!();
    serve(lab.listen(80), greet);
    for way in WAYS {
        lab.name("example.com", &[SERVER, "10.9.0.10", "10.9.0.10 198.51.100.11"]);
        let ran = reach(way, "--allow-host example.com", &["example.com:80"; 3].join(" "));
        assert_eq!(ran.ok(), format!("{SERVER} {} 198.51.100.11", refusal(way)));
    }
}

#[test]
fn a_redirect_is_judged_like_any_request() {
    let lab = lab!("curl");
    lab.name("inner.example.com", &["10.9.0.10"]);
    serve(lab.listen(80), |mut stream| {
        let head = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        match head[0].split(' ').nth(1).unwrap() {
            "/" => write!(stream, "HTTP/1.0 200 OK\r\n\r\ninner"),
            path => write!(stream, "HTTP/1.0 302 Found\r\nLocation: http:/{path}/\r\n\r\n"),
        }
    });
    for (host, error) in TIERS.into_iter().zip(["curl: (7)", "403"]) {
        for inner in ["inner.example.com", "10.9.0.10"] {
            let (world, script) =
                (world(host), format!("curl -fsSL http://www.example.com/{inner}"));
            let policy = "--allow-host *.example.com --allow-host 10.9.0.10";
            let ran = world.sh(&flags(policy), &script);
            ran.failed_with(error);
            assert_eq!(denial(&ran, &format!("{inner}:80"), "rule"), "10.9.0.10 is private");
            let policy = format!("{policy} --allow-private 10.9.0.10");
            assert_eq!(world.sh(&flags(&policy), &script).ok(), "inner");
        }
    }
}
