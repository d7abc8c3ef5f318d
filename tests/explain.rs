//! `--explain`, `why` and `learn`.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, STOCKADE, TIERS, World, text};
use serde_json::Value;
use std::os::unix::fs::symlink;

/// The denials that were not mere probes.
fn telling(ran: &Ran) -> Vec<&Value> {
    ran.report["denials"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|denial| denial["probe"] == false)
        .collect()
}

#[test]
fn each_hint_can_be_pasted_and_then_the_action_succeeds() {
    for world in TIERS.map(World::on) {
        let awkward = world.file("../../outside/it's $(a) file\n", "");
        let (tool, new) = (
            world.script("../../outside/tool", "#!/bin/sh\necho 'stockade-probe: ok'"),
            world.outside.join("new"),
        );
        symlink(world.file("../../outside/target", ""), world.home.join("link")).unwrap();
        let socket = world.outside.join("socket");
        let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
        for (words, operation, flag) in [
            (["read", text(&awkward)], "read", "--read"),
            (["read", "../link"], "read", "--read"),
            (["write", text(&awkward)], "write", "--write"),
            (["write", text(&new)], "write", "--write"),
            (["exec", text(&tool)], "exec", "--read"),
            (["connect", text(&socket)], "connect", "--socket-path"),
            (["syscall", "ptrace"], "syscall", "-p debug"),
        ] {
            let ran = world.run(
                &["--explain", "--read", STOCKADE],
                &[&[STOCKADE, "probe"], &words[..]].concat(),
            );
            let [denial] = telling(&ran)[..] else { panic!("{words:?}: {ran:#?}") };
            let hint = denial["hint"].as_str().unwrap();
            assert_eq!((&denial["operation"], &denial["rule"] != ""), (&operation.into(), true));
            assert!(
                ran.answer() != "ok" && hint.starts_with(flag) && ran.stderr.contains(hint),
                "{ran:#?}"
            );
            // Watching changes no answer.
            assert_eq!(world.probe(&[], &words), ran.answer());
            let mut pasted = world.bare("bash");
            common::locks::pretend(world.host, &mut pasted);
            pasted
                .args([
                    "-c",
                    &format!(r#""$0" run {hint} --read "$0" -- "$0" probe "$@""#),
                    STOCKADE,
                ])
                .args(words);
            assert_eq!(Ran::of(&mut pasted).answer(), "ok", "{hint}");
        }
    }
}

#[test]
fn what_is_missing_or_scratch_is_no_denial_and_secrets_get_no_hint() {
    for world in TIERS.map(World::on) {
        let quiet = world.sh(
            &["--explain"],
            r#"cat ../absent /etc/absent; t=$(mktemp) && cat "$t"; mkdir -p "$PWD/a/b"; ls /usr"#,
        );
        assert_eq!((telling(&quiet), &quiet.report["files_watched"]), (vec![], &true.into()));
        common::write(&world.home.join(".git-credentials"), common::SECRET);
        let loud = world.sh(
            &["--explain"],
            "cat ~/.ssh/id_rsa ~/.git-credentials; echo > ~/.ssh/authorized_keys",
        );
        assert_eq!(
            telling(&loud).iter().filter(|denial| denial["hint"].is_null()).count(),
            3,
            "{loud:#?}"
        );
        assert!(
            loud.stderr.contains("filesystem.deny '~/.ssh'") && !loud.stderr.contains("allow it")
        );
        let unwatched = world.sh(&[], "cat ~/.ssh/id_rsa");
        assert_eq!(
            (telling(&unwatched), &unwatched.report["files_watched"]),
            (vec![], &false.into())
        );
    }
}

#[test]
fn a_runtimes_probing_does_not_bury_the_denial_that_mattered() {
    needs!("python3", "node");
    for world in TIERS.map(World::on) {
        let data = world.file("../data.csv", "");
        for argv in [
            ["python3", "-c", "import json, ssl; open('../data.csv')"],
            ["node", "-e", "require('fs').readFileSync('../data.csv')"],
        ] {
            let ran = world.run(&["--explain"], &argv);
            let targets: Vec<_> = telling(&ran).iter().map(|denial| &denial["target"]).collect();
            assert_eq!(targets, [text(&data)], "{argv:?} on {:?}", world.host);
        }
    }
}

#[test]
fn a_refused_commit_points_to_the_git_add_on() {
    needs!("git");
    let world = World::new();
    world.set_up("git init -q && touch file");
    let ran = world.run(&["--explain", "--env", "MODE=project"], &["git", "add", "file"]);
    ran.failed_with("project/.git/index.lock (rule: workspace:");
    ran.failed_with("allow it with -p git");
    world.run(&["-p", "git"], &["git", "add", "file"]).ok();
}

#[test]
fn why_gives_the_rule_and_an_exit_status() {
    let world = World::new();
    world.file(".git/config", "");
    for (question, code, part) in [
        (&["read", "~/.ssh/id_rsa"][..], 1, "credentials:"),
        (&["write", ".git/config"], 1, "filesystem.protect .git"),
        (&["write", "new"], 0, "filesystem.write ."),
        (&["exec", "sh"], 0, "allowed"),
        (&["connect", "Example.com.:22"], 1, "allow it with --allow-host example.com:22"),
        (&["--allow-host", "*.example.com", "connect", "a.example.com"], 0, "network.allow"),
    ] {
        let ran = Ran::of(world.stockade(&["why"]).args(question));
        assert!(ran.code == Some(code) && ran.stdout.contains(part), "{ran:?}");
    }
}

#[test]
fn why_agrees_with_the_kernel_over_generated_policies_and_trees() {
    let (mut compared, mut allowed) = (0, 0);
    for seed in 0..16 {
        let (world, mut random) =
            (World::on(TIERS[seed % 2]), fastrand::Rng::with_seed(seed as u64));
        let (mut dirs, mut files) =
            (vec![world.project.clone(), world.home.join("data")], Vec::new());
        for index in 0..6 {
            dirs.push(random.choice(&dirs).unwrap().join(format!("d{index}")));
        }
        for (index, dir) in dirs.iter().enumerate() {
            files.push(world.script(dir.join(format!("f{index}")), "#!/bin/sh\n"));
        }
        let mut paths: Vec<_> = files.iter().chain(&dirs).cloned().collect();
        for index in 0..3 {
            let link = random.choice(&dirs).unwrap().join(format!("l{index}"));
            symlink(random.choice(&files).unwrap(), &link).unwrap();
            files.push(link.clone());
            paths.push(link);
        }
        let mut flags = vec!["--read", STOCKADE];
        for _ in 0..random.usize(2..7) {
            flags.extend([
                random.choice(["--read", "--write", "--deny", "--protect"]).unwrap(),
                text(random.choice(&paths).unwrap()),
            ]);
        }
        if world.run(&flags, &["true"]).code == Some(125) {
            continue;
        }
        let mut sandbox_script = String::new();
        let questions: Vec<_> = files
            .iter()
            .flat_map(|file| ["read", "write", "exec"].map(|operation| (operation, text(file))))
            .collect();
        for (operation, path) in &questions {
            sandbox_script +=
                &format!("\"$0\" probe {operation} {path} >/dev/null 2>&1; echo $?\n");
        }
        let kernel = world.run(&flags, &["sh", "-c", &sandbox_script, STOCKADE]);
        assert_eq!(kernel.ok().lines().count(), questions.len());
        for ((operation, path), status) in questions.iter().zip(kernel.ok().lines()) {
            let why = Ran::of(world.stockade(&["why"]).args(&flags).args([operation, path]));
            assert_eq!(
                why.code == Some(0),
                status == "0",
                "seed {seed}: {operation} {path} with {flags:?}: {why:?}"
            );
            (compared, allowed) = (compared + 1, allowed + usize::from(status == "0"));
        }
    }
    assert!(allowed > 100 && compared - allowed > 100, "{allowed} of {compared}");
}

#[test]
fn learn_writes_a_small_profile_that_works() {
    for world in TIERS.map(World::on) {
        for name in ["set/a", "set/b", "set/c", "settings", "out/keep", "unused"] {
            world.file(format!("../{name}"), "");
        }
        let script = "set -e; cat ~/settings; cat ~/set/a ~/set/b ~/set/c; echo x > ~/out/new; cat ~/.ssh/id_rsa || true";
        let learn = |flags: &[&str]| {
            Ran::of(
                world
                    .stockade(&["learn", "-o", "p.toml", "--timeout", "1m"])
                    .args(flags)
                    .args(["--", "setsid", "-w", "sh", "-c", script]),
            )
        };
        let mut unasked = world.bare("setsid");
        common::locks::pretend(world.host, &mut unasked);
        let unasked = Ran::of(
            unasked.args(["-w", STOCKADE, "learn", "-o", "p.toml", "--", "sh", "-c", script]),
        );
        assert!(
            unasked.code == Some(1) && !world.read("p.toml").contains("~/set\""),
            "with nobody to ask it stops: {unasked:?}"
        );

        learn(&["--yes"]).ok();
        let profile: toml::Table = world.read("p.toml").parse().unwrap();
        assert_eq!(
            profile["filesystem"].to_string(),
            r#"{ read = ["~/set", "~/settings"], write = ["~/out"] }"#
        );
        assert_eq!(
            (profile["extends"].to_string(), profile["limits"].to_string()),
            (r#"["workspace"]"#.into(), r#"{ timeout = "1m" }"#.into())
        );
        assert!(world.read("p.toml").contains("# 3 paths in here"));
        assert_ne!(world.sh(&[], script).code, Some(0));
        assert_eq!(world.sh(&["-p", "p.toml"], script).ok(), "");

        world.file("p.toml", "# mine");
        learn(&[]).refused(125, "did not write it");
    }
}

#[test]
fn learn_never_proposes_the_whole_home() {
    let world = World::new();
    let script = "cat ~/a ~/b ~/c; ls ~/.ssh";
    world.set_up("touch ~/a ~/b ~/c");
    assert_eq!(
        Ran::of(&mut world.stockade(&["learn", "--yes", "-o", "p.toml", "--", "sh", "-c", script]))
            .code,
        Some(1)
    );
    let profile: toml::Table = world.read("p.toml").parse().unwrap();
    assert_eq!(profile["filesystem"].to_string(), r#"{ read = ["~/a", "~/b", "~/c"] }"#);
}

/// Both ask something of init, and the counters are first read about 10 ms into a run.
#[test]
fn a_first_connection_can_come_while_the_counters_are_read() {
    needs!("gcc");
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port().to_string();
    let world = World::new();
    let source = "#include <arpa/inet.h>\n#include <stdlib.h>\n#include <unistd.h>
        int main(int count, char **words) {
            struct sockaddr_in to = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
            int stream = socket(AF_INET, SOCK_STREAM, 0);
            usleep(atoi(words[2]));
            return connect(stream, (void *)&to, sizeof to);
        }";
    world.file("late.c", source);
    world.set_up("gcc -static -o late late.c");
    for microseconds in (7500..10_000).step_by(50) {
        let flags = ["--explain", "--timeout", "30s", "--host-port", &port];
        world.run(&flags, &["./late", &port, &microseconds.to_string()]).ok();
    }
}
