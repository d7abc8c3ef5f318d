//! Request rules, keys that leak, and `*`.

use super::*;
use crate::lab::{SERVER, denial, serve};
use crate::site;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

const RULES: &[&str] =
    &["--allow-http", "GET api.example.com/v1/**", "--allow-http", "POST api.example.com/v1/chat"];
const GITHUB_KEY: &str = "ghp_decoy0123456789abcdefghijABCDEFGHIJK";

/// A script that sends `request` as it is, in plain HTTP, and prints the reply.
fn raw(request: &str) -> String {
    format!(
        "python3 -c 'import socket
s = socket.create_connection((\"api.example.com\", 80))
s.sendall(b{request:?}); s.shutdown(socket.SHUT_WR); print(s.makefile().read())'"
    )
}

#[test]
fn only_listed_requests_are_sent() {
    let (_lab, mut site) = site!();
    site.in_both_tiers(|site| {
        for policy in
            [RULES, &[RULES, &["--allow-host", "*"]].concat(), &[RULES, WITH_SECRET].concat()]
        {
            site.sh(policy, "get /v1/chat -f; get /v1/chat -fI; get /v1/chat -f -d a").ok();
            assert_eq!(site.heard_at("/method"), ["GET", "HEAD", "POST"]);
            site.refuses(
                policy,
                "curl -s -d a http://api.example.com/v1/a",
                "GET api.example.com/v1/**",
            );
        }
        let hint = "--allow-http 'DELETE api.example.com/v1/a'";
        let ran = site.refuses(RULES, "get /v1/a?b -X DELETE", hint);
        assert_eq!(denial(&ran, "DELETE https://api.example.com/v1/a", "hint"), hint);
        assert!(ran.stderr.contains(hint) && ran.report["requests"][0]["refused"] == true);
        site.sh(&["--allow-http", "DELETE api.example.com/v1/a"], "get /v1/a?b -f -X DELETE").ok();
        assert_eq!(site.heard_at("/method"), ["DELETE"]);
    });
}

#[test]
fn a_request_cannot_be_judged_as_one_and_served_as_another() {
    let (_lab, site) = site!();
    for (arguments, rule) in [
        ("/v1/../admin", ". or .. segment"),
        ("/v1/%2e%2e/admin", ". or .. segment"),
        ("'/v1/..;/admin'", ". or .. segment"),
        ("/v1//admin", "empty segment"),
        ("'/v1/a\\b'", "backslash"),
        ("/v1/a -H 'X-HTTP-Method-Override: DELETE'", "another request than was judged"),
        ("/v1/chat?_method=DELETE -d a", "another request than was judged"),
    ] {
        site.refuses(RULES, &format!("get {arguments} --path-as-is"), rule);
    }
    site.sh(&["--allow-http", "GET api.example.com/*"], "get /@scope%2fname -f").ok();
    assert_eq!(site.heard_at("/url"), ["/@scope%2fname"]);

    let post = "POST /v1/chat HTTP/1.1\r\nHost: api.example.com\r\n";
    let hidden = "0\r\n\r\nDELETE /admin HTTP/1.1\r\nHost: api.example.com\r\n\r\n";
    let ran = site
        .sh(RULES, &raw(&format!("{post}Content-Length: 5\r\nContent-Length: 60\r\n\r\n{hidden}")));
    assert!(ran.ok().starts_with("HTTP/1.1 400") && site.heard().is_empty(), "{ran:#?}");
    let framing = format!("Content-Length: {}\r\nTransfer-Encoding: chunked", hidden.len());
    site.sh(RULES, &raw(&format!("{post}{framing}\r\n\r\n{hidden}"))).ok();
    assert_eq!(site.heard_at("/headers/content-length"), [""]);

    // curl asks to go over to HTTP/2, in which nothing would be judged.
    assert_eq!(
        site.sh(RULES, "curl -sS --noproxy '*' --http2 http://api.example.com/v1/a").ok(),
        "hello"
    );
    assert_eq!(site.heard_at("/headers/upgrade"), [""]);
}

#[test]
fn rules_and_secrets_hold_behind_the_callers_proxy() {
    let (lab, mut site) = site!();
    // It takes CONNECT to port 443, and passes on anything else to port 80.
    serve(lab.listen(3128), |mut client| {
        let mut reader = BufReader::new(client.try_clone()?);
        let is_tunnel = reader.fill_buf()?.starts_with(b"CONNECT");
        if is_tunnel {
            reader.consume(reader.buffer().len());
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        }
        let mut server = TcpStream::connect((SERVER, if is_tunnel { 443 } else { 80 }))?;
        let mut replies = server.try_clone()?;
        std::thread::spawn(move || std::io::copy(&mut reader, &mut server));
        std::io::copy(&mut replies, &mut client)?;
        client.shutdown(std::net::Shutdown::Both)
    });
    let policy = [RULES, WITH_SECRET].concat();
    site.in_both_tiers(|site| {
        let script = "get /v1/a; get /admin; curl -s http://api.example.com/v1/a http://api.example.com/admin";
        let ran = site.sh_with(&policy, script, &[("all_proxy", "http://198.51.100.11:3128")]);
        let lines = Vec::from_iter(ran.ok().lines().map(|line| line.split(' ').next().unwrap()));
        assert_eq!(lines, ["hello", "stockade:", "hello", "stockade:"], "{ran:#?}");
        let heard = site.heard();
        assert_eq!(heard[0]["headers"]["authorization"], SECRET);
        assert!(heard.len() == 2 && heard[1]["url"] == "http://api.example.com/v1/a");
    });
}

#[test]
fn requests_can_be_limited() {
    let (_lab, site) = site!();
    site.world.file("../p.toml", "limits.requests = 2");
    let ran =
        site.sh(&[RULES, &["-p", "../p.toml"]].concat(), "for i in 1 2 3; do get /v1/a -f; done");
    assert!(
        ran.stderr.contains("limits.requests 2") && ran.report["limit"] == "requests",
        "{ran:#?}"
    );
    assert_eq!((ran.code, site.heard().len()), (Some(22), 2));
}

#[test]
fn a_key_or_a_masked_value_is_not_sent() {
    let (_lab, mut site) = site!();
    site.world
        .file(".env", "MODE=production\nPASSWORD=found-4f9a-elsewhere\nKEY=from-the-template");
    site.world.file(".env.example", "KEY=from-the-template");
    site.world.file("value", "found-4f9a-elsewhere");
    site.world.file("key", GITHUB_KEY);
    site.world.file("long", format!("{}{GITHUB_KEY}", " ".repeat(1 << 20)));
    site.in_both_tiers(|site| {
        for (arguments, rule) in [
            ("/v1/chat -d @value", "the masked file .env"),
            ("/v1/$(cat value)", "the masked file .env"),
            ("/v1/a?k=$(cat key)", "begins with ghp_"),
            ("/v1/a -H \"A: $(cat key)\"", "--allow-keys api.example.com"),
        ] {
            let ran = site.refuses(RULES, &format!("get {arguments}"), rule);
            assert!(!format!("{ran:?}").contains("found-4f9a"), "{ran:#?}");
        }
        site.refuses(RULES, "curl -s -u me:$(cat key) https://api.example.com/v1/a", "ghp_");
    });
    for version in ["--http1.1", "--http2"] {
        let ran = site.sh(RULES, &format!("get /v1/chat {version} -d @long"));
        assert!(ran.stdout.contains("begins with ghp_"), "{ran:#?}");
    }
    site.sh(RULES, "get /v1/chat -f -d 'production from-the-template'").ok();
    assert!(!site.heard_at("/body").concat().contains(GITHUB_KEY));
    for grant in [["--allow-keys", "api.example.com"], ["--env", &format!("OWN={GITHUB_KEY}")]] {
        site.sh(&[RULES, &grant].concat(), "get /v1/chat -f -d @key").ok();
        assert!(site.heard_at("/body").contains(&GITHUB_KEY.into()));
    }
}

#[test]
fn any_public_host_but_those_denied() {
    let (lab, mut site) = site!();
    lab.name("inner.example.com", &["10.9.0.10"]);
    lab.name("listed.example.com", &["198.51.100.11"]);
    let deny = [
        "--deny-host",
        "*.ads.example.com",
        "--deny-host",
        "ads.example.com",
        "--deny-host",
        "198.51.100.11",
    ];
    let policy = [&["--allow-host", "*"], &deny[..], RULES].concat();
    site.in_both_tiers(|site| {
        assert_eq!(site.sh(&policy, "curl -fsS https://any.example.com").ok(), "hello");
        let by_address =
            |name| format!("--connect-to ::{SERVER}: https://{name}.example.com/admin");
        for (target, rule) in [
            ("https://inner.example.com".into(), "10.9.0.10 is private"),
            ("https://ads.example.com".into(), "network.deny ads.example.com"),
            ("http://a.ads.example.com".into(), "network.deny '*.ads.example.com'"),
            ("https://listed.example.com".into(), "network.deny 198.51.100.11"),
            (by_address("ads"), "the TLS server name"),
            (by_address("api"), "the TLS server name"),
        ] {
            site.sh(&policy, &format!("curl -fsS {target}")).failed_with(rule);
            site.sh(
                &["--allow-host", "*", "--allow-private", "10.9.0.10"],
                &format!("curl -fsS {target}"),
            )
            .ok();
        }
    });
}
