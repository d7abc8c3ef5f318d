//! The server's audit log.

use crate::client::{WAITS, serve};
use crate::common::{SECRET, World};
use serde_json::{Value, json};

#[test]
fn runs_are_audited_and_scrubbed_even_when_their_client_goes() {
    let world = World::new();
    let (mut server, mut client) = serve(&world, &["--audit", "log"]);
    for mut params in [json!({}), client.session(json!({}))] {
        (params["env"], params["scrub"]) = (json!({ "TOKEN": SECRET }), true.into());
        params["labels"] = json!({ "tool": "echo" });
        assert_eq!(client.ok(&format!("echo $TOKEN {SECRET}"), params), "[redacted] [redacted]");
    }
    client.start(1, WAITS, json!({}));
    drop(client);
    server.0.wait().unwrap();
    let log = world.read("log");
    let records: Vec<Value> = log.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!((records.len(), log.contains(SECRET)), (6, false));
    assert_eq!(records[3]["labels"], json!({"tool": "echo"}));
    assert_eq!(records[5]["report"]["signal"], 9);
}
