//! The audit log, and keeping secrets out of it.

mod common;

use common::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

const LOG: &str = "../log";
const AUDIT: &str = "--audit=../log";
const TOKEN: &str = "ghp_decoydecoydecoydecoydecoydecoy000000";

fn records(world: &World) -> Vec<Value> {
    world.read(LOG).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_run_has_a_record_at_each_end() {
    for world in TIERS.map(World::on) {
        let program = world.script("tool", "#!/bin/sh\nexit 3\n");
        let ran = world.run(&[AUDIT, "--label=user=42"], &["./tool", "word"]);
        let [start, end] = &records(&world)[..] else { panic!("{}", world.read(LOG)) };
        assert_eq!([&start["event"], &end["event"]], ["start", "end"]);
        for key in ["id", "labels", "argv", "cwd", "program", "policy_digest"] {
            assert!(!start[key].is_null() && start[key] == end[key], "{key}");
        }
        assert_eq!(
            start["program"]["sha256"],
            hex::encode(Sha256::digest(fs::read(program).unwrap()))
        );
        assert_eq!(
            [&start["labels"], &start["argv"]],
            [&json!({"user": "42"}), &json!(["./tool", "word"])]
        );
        assert_eq!((&end["report"], ran.code), (&ran.report, Some(3)));
        assert_eq!(world.project.join(LOG).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn the_policy_digest_changes_with_the_policy_alone() {
    let world = World::new();
    world.run(&[AUDIT], &["true"]).ok();
    world.run(&[AUDIT], &["echo"]).ok();
    world.run(&[AUDIT, "--timeout=1m"], &["true"]).ok();
    let records = records(&world);
    assert_eq!(records[0]["policy_digest"], records[2]["policy_digest"]);
    assert_ne!(records[0]["policy_digest"], records[4]["policy_digest"]);
}

#[test]
fn refusals_and_denials_are_recorded() {
    let world = World::new();
    world.run(&[AUDIT, "--ceiling=strict", "--write=."], &["true"]).refused(125, "ceiling");
    world.run(&[AUDIT, "--explain"], &["cat", text(&world.key)]).failed_with("No such file");
    let records = records(&world);
    assert_eq!([&records[0]["event"], &records[0]["report"]["error"]["kind"]], ["end", "ceiling"]);
    assert_eq!(records[2]["report"]["denials"][0]["target"], text(&world.key));
}

#[test]
fn concurrent_writers_never_mix_their_records() {
    let (world, long) = (World::new(), "x".repeat(20_000));
    std::thread::scope(|scope| {
        (0..16).for_each(|_| _ = scope.spawn(|| _ = world.run(&[AUDIT], &["true", &long]).ok()));
    });
    let mut events = BTreeMap::<_, Vec<_>>::new();
    for record in records(&world) {
        events.entry(record["id"].to_string()).or_default().push(record["event"].clone());
    }
    assert_eq!(Vec::from_iter(events.into_values()), [["start", "end"]; 16]);
}

#[test]
fn a_killed_writer_leaves_its_start_and_spoils_no_later_record() {
    let world = World::new();
    let (mut command, _) = world.command(&[AUDIT], &["sh", "-c", "echo up; exec sleep 600"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 3]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(Vec::from_iter(records(&world).iter().map(|it| &it["event"])), ["start"]);
    // As if it had been killed within a write.
    world.file(LOG, world.read(LOG) + r#"{"version":1,"ev"#);
    world.run(&[AUDIT], &["true"]).ok();
    let log = world.read(LOG);
    let is_whole = log.lines().map(|line| serde_json::from_str::<Value>(line).is_ok());
    assert_eq!(Vec::from_iter(is_whole), [true, false, true, true]);
}

#[test]
fn a_log_that_cannot_be_written_refuses_the_run() {
    let world = World::new();
    world.set_up("touch ../target; ln -s ../target link");
    let full = cfg!(target_os = "linux").then_some("/dev/full");
    for log in ["../absent/log", "../../outside", "link"].into_iter().chain(full) {
        let ran = world.run(&["--audit", log], &["touch", "ran"]);
        ran.refused(125, "audit log");
        assert_eq!(ran.report["error"]["kind"], "audit");
    }
    Ran::of(&mut world.stockade(&["serve", "--audit=../absent/log"])).refused(125, "audit log");
    assert!(!world.project.join("ran").exists() && world.read("../target").is_empty());
    world.run(&[AUDIT], &["touch", "ran"]).ok();
}

#[test]
fn a_run_cannot_change_its_log() {
    let world = World::new();
    for (script, error) in [
        ("echo forged >> logs/log", "Read-only"),
        ("chmod 644 logs/log", "Read-only"),
        ("ln logs/log alias", "cross-device"),
        ("rm logs/log", "busy"),
        ("mv logs moved", "busy"),
    ] {
        world.set_up("rm -rf logs; mkdir logs");
        world.sh(&["--audit=logs/log"], script).failed_with(error);
        assert_eq!(world.read("logs/log").lines().count(), 2);
        world.sh(&[], script).ok();
    }
}

#[test]
fn a_run_cannot_change_its_log_without_namespaces() {
    let world = World::on(Host::Docker);
    world.sh(&[AUDIT], "echo forged >> ../log").failed_with("Permission denied");
    world.sh(&["--write=../log"], "echo forged >> ../log").ok();
    world.sh(&["--audit=log"], "echo forged >> log").failed_with("Permission denied");
    assert_eq!(world.read("log").lines().count(), 2);
    world.sh(&[], "echo forged >> log").ok();
}

#[test]
fn no_secret_reaches_the_log_or_the_report() {
    let world = World::new();
    let key = "-----BEGIN PRIVATE KEY-----\ndecoy-key\n-----END PRIVATE KEY-----";
    let url = "https://me:decoy-password@example.com/";
    world.file("passes.toml", "env.pass = ['DEPLOY_*']");
    write(&world.outside.join(SECRET), "");
    let (label, denied) =
        (format!("--label={TOKEN}={SECRET}"), format!("{}/{SECRET}", text(&world.outside)));
    let absent = format!("--read=absent-{SECRET}");
    for passes in ["--env=DEPLOY_KEY", "--env=DEPLOY_*", "-ppasses.toml"] {
        for (flag, argv, status) in [
            ("--explain", &["cat", &denied, TOKEN, url, "--", key][..], "exited"),
            ("--explain", &[SECRET], "refused"),
            (&absent, &["echo", SECRET], "refused"),
            ("--ceiling=workspace", &["echo", SECRET], "refused"),
        ] {
            let (mut command, report) = world.command(&[AUDIT, passes, &label, flag], argv);
            let ran = Ran::of(command.env("DEPLOY_KEY", SECRET)).with_report(&report);
            assert_eq!(ran.report["status"], status);
            let written = world.read(LOG) + &ran.report.to_string();
            assert!(
                written.contains("[redacted]") && !written.contains("decoy"),
                "{passes} {flag}: {written}"
            );
        }
    }
}

#[test]
fn output_is_scrubbed_across_reads() {
    let world = World::new();
    let set = format!("--env=KEY={SECRET}");
    let (mut command, _) = world.command(&["--scrub", &set], &["cat"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut lines = BufReader::new(output).lines().map(Result::unwrap);
    for secret in [SECRET, TOKEN] {
        for cut in 1..secret.len() {
            // Once the first line is out, the start of the secret has been read with it.
            input.write_all(format!("first\na {}", &secret[..cut]).as_bytes()).unwrap();
            assert_eq!(lines.next().unwrap(), "first");
            input.write_all(format!("{} b\n", &secret[cut..]).as_bytes()).unwrap();
            assert_eq!(lines.next().unwrap(), "a [redacted] b");
        }
    }
    drop(input);
    assert!(child.wait().unwrap().success());
    assert_eq!(world.sh(&["--scrub", &set], "printf $KEY >&2").stderr, "[redacted]");
    assert_eq!(world.sh(&[&set], "printf $KEY").ok(), SECRET);
}

#[test]
fn the_value_of_a_harmless_variable_is_not_redacted() {
    let world = World::new();
    let shown = world.file("../../outside/my-project/data", "");
    let in_outside = format!("--env=DATA_DIR={}", text(&world.outside));
    let flags = [AUDIT, "--explain", "--env=PROJECT", "--env=NAME=project", &in_outside];
    let flags = [&flags[..], &["--label=team=my-project", "--env=DEPLOY_KEY"]].concat();
    let (mut command, report) = world.command(&flags, &["cat", text(&shown), "open-sesame"]);
    command.env("PROJECT", "my-project").env("DEPLOY_KEY", "open-sesame");
    let ran = Ran::of(&mut command).with_report(&report);
    assert_eq!(ran.report["denials"][0]["hint"], format!("--read {}", text(&shown)), "{ran:#?}");
    let log = world.read("../log");
    let record: serde_json::Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert_eq!(record["labels"]["team"], "my-project");
    assert_eq!(record["cwd"], text(&world.project));
    assert_eq!(record["argv"][2], "[redacted]");
}
