//! Sandboxes that are built before they are asked for.

use crate::client::{Client, Process, WAITS, says, serve, serve_as};
use crate::common::{self, STOCKADE, World, eventually, text};
use crate::needs;
use crate::processes::{all_end, children, descendants, inits, name, stat};
use serde_json::{Value, json};
use std::fs;

/// Runs with `params` until one gets a sandbox that was there before it was asked for. Then waits
/// for the next to be built.
fn warm_up(server: &Process, client: &mut Client, params: &Value) {
    let server = server.0.id();
    let settled = || {
        let is_asleep = |pid: &u32| {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            threads.filter_map(|it| stat(&it.path())).all(|it| it.0 == "S")
        };
        eventually("a warm sandbox", || {
            !inits(server).is_empty() && descendants(server).iter().chain([&server]).all(is_asleep)
        });
        inits(server)
    };
    client.ok("true", params.clone());
    eventually("a warm sandbox to be used", || {
        let waiting = settled();
        client.start(1, WAITS, params.clone());
        let is_used = waiting.into_iter().flat_map(children).any(|it| name(it) != "stockade-init");
        client.notify("cancel", 1);
        client.next();
        is_used
    });
    settled();
}

#[test]
fn a_warm_run_is_confined_as_a_cold_one_whatever_has_changed() {
    const HIDDEN: &str = "stockade hid this file";
    let reads_data = json!({"filesystem": {"read": ["~/data"]}});
    let profile = "mkdir -p ~/.config/stockade; cd ~/.config/stockade";
    let with_profile = |rules: &str| format!("({profile}; echo '{rules}' > mine.toml)");
    // What is there at first, the policy, what then changes, a probe, and what that then says.
    let cases = [
        ("", json!({}), "echo secret > .env", "grep secret .env || ! cat .env", HIDDEN),
        (
            "touch .env",
            json!({}),
            "echo secret > new; mv new .env",
            "grep secret .env || ! cat .env",
            HIDDEN,
        ),
        (
            "touch .env",
            json!({}),
            "rm .env; echo secret > .env",
            "grep secret .env || ! cat .env",
            HIDDEN,
        ),
        (
            "",
            json!({}),
            "echo secret > real; ln -s real .env",
            "grep secret real || ! cat real",
            HIDDEN,
        ),
        ("", json!({}), "mkdir .git", "touch .git/config", "Read-only"),
        ("mkdir .git", json!({}), "mv .git old; mkdir .git", "touch .git/config", "Read-only"),
        ("mkdir .git", json!({}), "rmdir .git; mkdir .git", "touch .git/config", "Read-only"),
        (
            "mkdir sub; touch sub/a.key",
            json!({"filesystem": {"deny": ["**/*.key"]}}),
            "echo secret > sub/b.key",
            "cat sub/b.key",
            "Permission denied",
        ),
        (
            "mkdir sub; touch sub/key",
            json!({"filesystem": {"deny": ["sub/key"]}}),
            "mv sub old; mkdir sub; echo secret > sub/key",
            "cat sub/key",
            "Permission denied",
        ),
        (
            "mkdir out",
            json!({"extends": ["strict"], "filesystem": {"write": ["out"]}}),
            "rmdir out; ln -s ../../outside out",
            "touch out/file",
            "link",
        ),
        (
            "touch ~/data/file",
            reads_data,
            "mv ~/data ~/old; mkdir ~/data",
            "cat ~/data/file",
            "No such file",
        ),
        (
            &(with_profile("") + "; echo secret > file"),
            json!({"extends": ["mine"]}),
            &with_profile(r#"filesystem.deny = ["file"]"#),
            "cat file",
            "Permission denied",
        ),
    ];
    for (at_first, policy, change, probe, expected) in cases {
        let world = World::new();
        world.set_up(&format!("mkdir ~/data; {at_first}"));
        let ceiling = world.file("../ceiling.toml", "filesystem.read = ['~/data']");
        let [(server, mut warm), (_server, mut cold)] =
            ["1", "0"].map(|count| serve(&world, &["--ceiling", text(&ceiling), "--warm", count]));
        let params = json!({ "policy": policy });
        warm_up(&server, &mut warm, &params);
        world.set_up(change);
        let [warm, cold] = [&mut warm, &mut cold].map(|client| {
            let result = client.run(probe, params.clone());
            let report = &result["report"];
            json!([result["exit_status"], result["stdout"], result["stderr"], report["error"]])
        });
        assert_eq!(warm, cold, "{change}");
        assert!(warm[0] != 0 && warm.to_string().contains(expected), "{change}: {warm}");
        world.set_up(&probe.replace("~/data", "~/old"));
    }
}

#[test]
fn a_warm_run_sees_what_the_host_has_mounted_since() {
    needs!("unshare", "nsenter", "mount");
    let world = World::new();
    world.file("sub/covered", "");
    let mut in_own_mounts = world.bare("unshare");
    let (server, mut client) = serve_as(in_own_mounts.args(["-Urm", STOCKADE, "serve"]));
    warm_up(&server, &mut client, &json!({}));
    assert_eq!(client.ok("ls sub", json!({})), "covered");
    let enter = format!("nsenter -t {} -U -m -w --preserve-credentials", server.0.id());
    world.set_up(&format!("{enter} mount -t tmpfs none sub"));
    assert_eq!(client.ok("ls sub", json!({})), "");
}

#[test]
fn a_warm_sandbox_is_used_once_and_for_its_own_policy() {
    let world = World::new();
    let (server, mut client) = serve(&world, &["--audit", "log"]);
    warm_up(&server, &mut client, &json!({}));
    let strict = json!({"policy": {"extends": ["strict"]}});
    says(&client.run("touch file", strict)["stderr"], "Read-only");
    for _ in 0..6 {
        client.ok("test ! -e /tmp/used && touch /tmp/used file", json!({}));
    }
}

#[test]
fn a_commands_own_variables_and_timeout_are_judged_alike_warm_or_cold() {
    let world = World::new();
    let ceiling = world.file("../ceiling.toml", "env.set.MODE = 'safe'\nlimits.timeout = '1m'");
    let [(_server, mut warm), (_other, mut cold)] =
        ["1", "0"].map(|count| serve(&world, &["--ceiling", text(&ceiling), "--warm", count]));
    let lax =
        json!({"env": {"set": {"MODE": "lax", "A": "policy's"}}, "limits": {"timeout": "1h"}});
    let cases = [
        (json!({"env": {"A": "one"}, "timeout": "5s"}), "one safe"),
        (json!({"env": {"A": "two"}}), "two safe"),
        (json!({}), " safe"),
        (json!({"env": {"MODE": "lax"}}), "wider than the ceiling"),
        (json!({"env": {"A=": ""}}), "name cannot be"),
        (json!({"timeout": "2m"}), "wider than the ceiling"),
        (json!({"policy": lax, "env": {"MODE": "safe"}, "timeout": "9s"}), "policy's safe"),
        (json!({"policy": lax, "env": {"MODE": "safe"}}), "wider than the ceiling"),
        (json!({"env": {"PATH": "/nowhere"}}), "not found in PATH"),
    ];
    for (params, expected) in cases.iter().chain(&cases) {
        let [warm, cold] = [&mut warm, &mut cold].map(|client| {
            let result = client.run("echo \"$A $MODE\"", params.clone());
            json!([result["stdout"], result["report"]["error"], result["report"]["limits"]])
        });
        assert_eq!(warm, cold, "{params}");
        assert!(warm.to_string().contains(expected), "{params}: {warm}");
    }
}

#[test]
fn the_server_outlives_whatever_it_keeps_waiting() {
    let world = World::new();
    let (server, mut client) = serve(&world, &[]);
    let commands = |server| Vec::from_iter(inits(server).into_iter().flat_map(children));
    for victims in [commands, inits, children] {
        warm_up(&server, &mut client, &json!({}));
        let victims = victims(server.0.id());
        world.set_up(&format!(
            "kill -9 {}",
            json!(victims).to_string().replace(['[', ',', ']'], " ")
        ));
        all_end(&victims);
        all_end(&inits(server.0.id()));
        for _ in 0..6 {
            assert_eq!(client.run("touch ~/file", json!({}))["exit_status"], 0);
            assert!(!world.home.join("file").exists());
        }
    }
}

#[test]
fn sandboxes_are_warm_again_after_namespaces_were_withheld_for_a_while() {
    needs!("unshare", "nsenter");
    let world = World::new();
    let (server, mut client) = serve_as(world.bare("unshare").args(["-r", STOCKADE, "serve"]));
    let allow = |count: u32| {
        let setting = format!("echo {count} > /proc/sys/user/max_user_namespaces");
        world.set_up(&format!(
            "nsenter --preserve-credentials -U -t {} sh -c '{setting}'",
            server.0.id()
        ))
    };
    warm_up(&server, &mut client, &json!({}));
    allow(0);
    eventually("the warm sandboxes to be used up", || {
        client.run(":", json!({}))["report"]["isolation"] == "landlock"
    });
    allow(100);
    warm_up(&server, &mut client, &json!({}));
    assert_eq!(client.run(":", json!({}))["report"]["isolation"], "namespaces");
}
