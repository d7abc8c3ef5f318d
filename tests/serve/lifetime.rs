//! Runs end when they are cancelled, and with their client or server.

use crate::client::{WAITS, serve, sh};
use crate::common::{TIERS, World, eventually};
use crate::processes::{all_end, descendants, name};
use serde_json::json;
use std::fs;

#[test]
fn cancel_kills_that_run_alone() {
    for world in TIERS.map(World::on) {
        let (_server, mut client) = serve(&world, &[]);
        for params in [json!({}), client.session(json!({}))] {
            client.start(1, WAITS, params.clone());
            client.start(2, WAITS, params.clone());
            // This one is cancelled before it can have started.
            client.send(3, "run", sh("sleep 600", params));
            for id in [3, 2, 1] {
                client.notify("cancel", id);
                let answer = client.next();
                assert_eq!(
                    (&answer["id"], &answer["result"]["exit_status"]),
                    (&json!(id), &json!(137))
                );
            }
        }
        assert_eq!(client.call("cancel", json!({"id": 1}))["result"]["cancelled"], false);
    }
}

#[test]
fn everything_ends_with_the_client_or_the_server() {
    for (host, kills_server) in TIERS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let world = World::on(host);
        let (mut server, mut client) = serve(&world, &[]);
        let session = client.session(json!({}));
        client.ok("sleep 600 >/dev/null 2>&1 &", session);
        client.start(1, "sleep 600 & echo up; wait", json!({}));
        let all = descendants(server.0.id());
        if kills_server {
            server.0.kill().unwrap();
        } else {
            drop(client);
            assert!(server.0.wait().unwrap().success());
            // Not even a zombie, which a container with no init would keep.
            assert!(all.iter().all(|&pid| name(pid) != "stockade-zygote"));
        }
        all_end(&all);
        eventually("scratch to go", || fs::read_dir(world.root.join("tmp")).unwrap().count() == 0);
    }
}
