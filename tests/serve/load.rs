//! Many requests at once.

use crate::client::{serve, serve_as, sh};
use crate::common::{self, STOCKADE, TIERS, World, eventually};
use crate::processes::children;
use serde_json::json;
use std::fs;

#[test]
fn a_server_that_is_short_of_descriptors_says_that_it_is_busy() {
    for world in TIERS.map(World::on) {
        let script = format!("ulimit -n 1024; exec {STOCKADE} serve");
        let mut command = world.bare("sh");
        common::locks::pretend(world.host, &mut command);
        let (_server, mut client) = serve_as(command.args(["-c", &script]));
        (0..250).for_each(|id| client.send(id, "run", sh("sleep 1", json!({"stream": true}))));
        let (busy, ran): (Vec<_>, Vec<_>) =
            (0..250).map(|_| client.next()).partition(|it| it["error"]["code"] == -32001);
        assert!(!busy.is_empty() && ran.len() >= 32, "{} ran", ran.len());
        ran.iter().for_each(|it| assert_eq!(it["result"]["exit_status"], 0, "{it}"));
    }
}

#[test]
fn concurrent_runs_keep_their_output_apart_and_leave_nothing_behind() {
    let world = World::new();
    let (server, mut client) = serve(&world, &["--warm", "0"]);
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", server.0.id())).unwrap().count();
    client.call("cancel", json!({"id": 0}));
    let before = descriptors();
    (0..64).for_each(|id| client.send(id, "run", sh("cat", json!({"stdin": id.to_string()}))));
    for answer in (0..64).map(|_| client.next()) {
        assert_eq!(answer["result"]["stdout"], answer["id"].to_string(), "{answer}");
    }
    eventually("the runs to be gone", || {
        descriptors() <= before && children(server.0.id()).is_empty()
    });
}

#[test]
fn too_many_requests_are_turned_away() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &["--warm", "0"]);
    let mut params = client.session(json!({}));
    params["argv"] = json!(["sleep", "600"]);
    // The opening of the session may still count, so this can come one request early.
    (0..=256).for_each(|id| client.send(id, "run", params.clone()));
    assert_eq!(client.next()["error"]["code"], -32001);
}
