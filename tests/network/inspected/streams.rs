//! What is not one small request and one small reply.

use super::*;
use crate::lab::serve;
use crate::site;
use std::io::{Read, Write};

#[test]
fn events_come_as_they_are_sent_and_uploads_arrive_whole() {
    let (_lab, site) = site!();
    for (round, version) in ["--http1.1", "--http2"].iter().enumerate() {
        let script = format!(
            "get /events/{round} {version} -N | {{ read first; echo $first; get /got/{round}; cat; }}
             head -c 3000000 /dev/zero | get /upload {version} -T -"
        );
        assert_eq!(site.sh(WITH_SECRET, &script).ok(), "data: 1\nhello\n\ndata: 2\n\nhello");
        assert_eq!(site.heard()[2]["length"], 3_000_000);
    }
}

#[test]
fn a_reply_that_is_cut_short_does_not_look_whole() {
    let (lab, site) = site!();
    for arguments in ["100 --http1.1", "9000000 --http1.1", "9000000 --http2", "9000000 --http1.0"]
    {
        site.sh(WITH_SECRET, &format!("get /cut/{arguments} -f")).failed_with("curl: (");
    }
    // One that ends by closing is passed on in that way, for the client to judge.
    serve(lab.listen(8080), |mut stream| {
        stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nall"))
    });
    let ran =
        site.sh(&["--secret", "TOKEN@api.example.com:8080"], "curl -isS api.example.com:8080");
    assert!(ran.ok().ends_with("\r\n\r\nall") && !ran.stdout.contains("chunked"), "{ran:#?}");
}

#[test]
fn a_web_socket_works_and_gets_the_same_care() {
    let (_lab, mut site) = site!();
    site.world.file(".env", "PASSWORD=found-4f9a-elsewhere");
    site.world.file(
        "talk.js",
        "const socket = new WebSocket('wss://api.example.com/', { headers: { Authorization: process.env.TOKEN } });
         socket.onclose = ({ code }) => console.log(code);
         socket.onmessage = ({ data }) => {
             console.log(data);
             data == process.argv[2] ? socket.close(1000) : socket.send(process.argv[2]);
         };",
    );
    site.in_both_tiers(|site| {
        let ran = site.sh(WITH_SECRET, "node --no-warnings --experimental-websocket talk.js ping");
        assert!(
            ran.ok().starts_with(PLACEHOLDER) && ran.ok().ends_with("\nping\n1000"),
            "{ran:#?}"
        );
        assert_eq!(site.keys()[0], SECRET);
        let ran = site.sh(
            WITH_SECRET,
            "node --no-warnings --experimental-websocket talk.js found-4f9a-elsewhere",
        );
        assert!(
            ran.ok().ends_with("\n1006") && ran.stderr.contains("the masked file .env"),
            "{ran:#?}"
        );
        assert_eq!(site.heard_at("/body"), [""]);
    });
}

#[test]
fn a_request_is_delivered_although_the_run_has_ended() {
    let (_lab, site) = site!();
    let script = "python3 -c 'import http.client, os
c = http.client.HTTPSConnection(\"api.example.com\")
c.request(\"POST\", \"/events/never\", b\"x\" * 500000); os._exit(0)'";
    let ran = site.sh(WITH_SECRET, script);
    assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
    assert_eq!(ran.report["requests"][0]["method"], "POST");
    crate::common::eventually("the request", || {
        site.world.read("../../outside/heard").contains(":500000")
    });
}

#[test]
fn a_refusal_reaches_a_client_whose_body_comes_late() {
    let (_lab, site) = site!();
    let client = "
        const session = require('http2').connect('https://api.example.com');
        const stream = session.request({ ':method': 'POST', 'content-length': 1 });
        let state = 'before';
        setTimeout(() => { state = 'after'; stream.end('a') }, 500);
        stream.on('response', (head) => { console.log(head[':status'], state); process.exit() });";
    site.world.file("client.js", client);
    let ran = site.sh(&["--allow-http", "GET api.example.com"], "node client.js");
    assert_eq!(ran.ok(), "403 after");
}

#[test]
fn a_client_connects_again_when_its_server_has_closed() {
    let (_lab, site) = site!();
    for version in ["--http1.1", "--http2"] {
        let script = format!("get '/last/[1-2]' {version} -f --rate 30/m -w '%{{num_connects}}'");
        assert_eq!(site.sh(WITH_SECRET, &script).ok(), ["hello\n1"; 2].concat());
    }
}
