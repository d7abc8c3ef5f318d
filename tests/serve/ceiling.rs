//! Requests, sessions and stages stay under the server's ceiling.

use crate::client::{says, serve, sh};
use crate::common::{SECRET, World, text};
use serde_json::json;
use std::fs;

#[test]
fn requests_and_sessions_stay_under_the_ceiling() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let reads = json!({"policy": {"filesystem": {"read": [world.outside]}}});
    for wider in [reads.clone(), json!({"cwd": world.outside})] {
        assert_eq!(client.run("true", wider.clone())["report"]["error"]["kind"], "ceiling");
        assert_eq!(client.call("session.open", wider)["error"]["data"]["kind"], "ceiling");
    }
    let rules = "filesystem.read = ['../../outside']\nexec.allow = ['/bin/sh']\n\
        env.set.MODE = 'safe'\nlimits.timeout = '5m'";
    let ceiling = world.file("ceiling.toml", rules);
    let (_server, mut client) = serve(&world, &["--ceiling", text(&ceiling)]);
    client.ok("true", reads);
    assert_eq!(client.run("true", json!({"timeout": "6m"}))["report"]["error"]["kind"], "ceiling");
    let mut session = client.session(json!({}));
    for name in ["MODE", "LD_PRELOAD", "MODE=wild"] {
        session["env"] = json!({ name: "wild" });
        assert_eq!(client.call("run", sh("true", session.clone()))["error"]["code"], -32000);
        assert_eq!(
            client.run("true", json!({"env": session["env"]}))["report"]["status"],
            "refused"
        );
    }
    (session["env"], session["timeout"]) = (json!({"OTHER": "set"}), "1h".into());
    let result = client.run("echo $MODE $OTHER", session);
    assert_eq!(result["stdout"], "safe set\n");
    assert_eq!(result["report"]["limits"]["timeout"]["value"], 300_000);
}

#[test]
fn a_stage_is_reviewed_and_applied_only_where_the_ceiling_allows() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let stage = json!({"stage": world.root.join("tmp/stage")});
    client.ok("echo new > file", stage.clone());
    says(&client.call("changes.diff", stage.clone())["result"]["changes"][0]["diff"], "+new");
    let (_guest, mut guest) = serve(&world, &["--ceiling", "strict"]);
    for method in ["changes.diff", "changes.apply", "changes.discard"] {
        assert_eq!(guest.call(method, stage.clone())["error"]["data"]["kind"], "ceiling");
    }
    assert!(!world.project.join("file").exists());
    client.call("changes.apply", stage.clone());
    assert_eq!(world.read("file"), "new\n");
    assert_eq!(client.call("changes.discard", stage)["result"], json!({}));
    let elsewhere = client.call("run", sh("true", json!({"stage": world.outside.join("stage")})));
    assert_eq!(elsewhere["error"]["data"]["kind"], "ceiling");
    assert_eq!(fs::read_dir(&world.outside).unwrap().count(), 0);
}

#[test]
fn a_diff_does_not_quote_a_file_that_the_ceiling_denies() {
    let world = World::new();
    world.file("key", SECRET);
    world.sh(&["--stage=../../tmp/stage"], "rm key").ok();
    let ceiling = world.file("../ceiling.toml", "filesystem.deny = ['key']");
    for (ceiling, is_quoted) in [(text(&ceiling), false), ("workspace", true)] {
        let (_server, mut client) = serve(&world, &["--ceiling", ceiling]);
        let answer = client.call("changes.diff", json!({"stage": "../../tmp/stage"}));
        assert_eq!(answer["result"]["changes"][0]["kind"], "deleted", "{answer}");
        assert_eq!(answer.to_string().contains(SECRET), is_quoted);
    }
}
