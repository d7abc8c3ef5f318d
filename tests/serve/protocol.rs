//! Requests, errors and output on the wire.

use crate::client::{WAITS, says, serve, sh};
use crate::common::{TIERS, World, text};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

#[test]
fn input_and_output_are_binary_safe() {
    for world in TIERS.map(World::on) {
        let (_server, mut client) = serve(&world, &[]);
        let bytes = BASE64_STANDARD.encode(Vec::from_iter((0..=255).cycle().take(300_000)));
        assert!(
            client.ok("cat", json!({"stdin": {"base64": bytes}, "encoding": "base64"})) == bytes
        );
        let result = client.run(r"cat; printf '\377' >&2; exit 3", json!({"stdin": "é"}));
        let seen = ["stdout", "stderr", "exit_status"].map(|key| result[key].clone());
        assert_eq!(seen, [json!("é"), json!("\u{fffd}"), json!(3)]);
        assert_eq!(client.ok("cat; echo $WORD", json!({"env": {"WORD": "set"}})), "set");
    }
}

#[test]
fn a_bad_request_gets_an_error_and_the_server_goes_on() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let run =
        |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"run","params":{params}}}"#);
    for (line, code) in [
        ("{".to_owned(), -32700),
        ("[".repeat(100_000), -32700),
        ("[]".into(), -32600),
        (r#"{"id":1,"method":"run"}"#.into(), -32600),
        (r#"{"jsonrpc":"2.0","id":{},"method":"run"}"#.into(), -32600),
        ("x".repeat(16 << 20), -32600),
        ("x".repeat(17 << 20), -32600),
        (r#"{"jsonrpc":"2.0","id":1,"method":"walk"}"#.into(), -32601),
        (run("{}"), -32602),
        (run(r#"[["true"]]"#), -32602),
        (run(r#"{"argv":[]}"#), -32602),
        (run(r#"{"argv":["true"],"polcy":{}}"#), -32602),
        (run(r#"{"argv":["true"],"stdin":{"base64":"?"}}"#), -32602),
        (run(r#"{"argv":["true"],"session":7}"#), -32602),
        (run(r#"{"argv":["true"],"policy":{"extends":["../.ssh/id_rsa"]}}"#), -32602),
    ] {
        client.line(&line);
        assert_eq!(client.next()["error"]["code"], code, "{line:.80}");
    }
    client.line(b"\"\xff\"");
    assert_eq!(client.next()["error"]["code"], -32700);
    assert_eq!(client.run("\0", json!({}))["report"]["error"]["kind"], "usage");
    assert_eq!(client.run(&":".repeat(8 << 20), json!({}))["report"]["status"], "refused");
    assert_eq!(client.ok("echo alive", json!({})), "alive");
}

#[test]
fn a_notification_is_never_answered() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    for (method, params) in [("walk", json!({})), ("run", json!({})), ("cancel", json!(7))] {
        client.line(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string());
    }
    assert_eq!(client.ok("sleep 0.1; echo next", json!({})), "next");
}

#[test]
fn an_id_names_one_request_at_a_time() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    client.start(0, WAITS, json!({}));
    says(&client.call("run", sh("true", json!({})))["error"]["message"], "still running");
}

#[test]
fn a_stream_keeps_characters_whole_and_stays_within_its_window() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let params = json!({"stream": true, "window": 1, "stdin": "€".repeat(100_000)});
    client.send(1, "run", sh("cat", params));
    let (mut text, mut message) = (String::new(), client.next());
    // Were a second piece sent, it would come before this answer.
    assert_eq!(client.ok("echo other", json!({})), "other");
    while let Some(data) = message["params"]["data"].as_str() {
        text += data;
        client.notify("output.taken", 1);
        message = client.next();
    }
    assert!(text == "€".repeat(100_000));
    assert_eq!(
        (&message["result"]["exit_status"], &message["result"]["stdout"]),
        (&json!(0), &json!(""))
    );
}

#[test]
fn output_that_is_held_is_bounded() {
    let world = World::new();
    let ceiling = world.file("../ceiling.toml", "without = ['limits']");
    let (_server, mut client) = serve(&world, &["--ceiling", text(&ceiling)]);
    for params in [json!({}), json!({"policy": {"without": ["limits"]}, "env": {"A": "b"}})] {
        let result = client.run("yes xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx | head -c 20M", params);
        assert_eq!(result["report"]["limit"], "output");
        assert_eq!(result["stdout"].as_str().unwrap().len(), 16 << 20);
    }
}
