//! A run reports the guarantees that it enforces, and refuses if it cannot give them.

use crate::common::{self, Host, Ran, SECRET, STOCKADE, World};
use crate::hosts::worlds;

#[test]
fn the_report_says_what_the_walls_were() {
    for world in worlds() {
        let ran = world.run(&[], &["true"]);
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
        assert_eq!(ran.report["isolation"], world.by_tier("namespaces", "landlock"));
        let all = [
            "files",
            "metadata",
            "protect",
            "network",
            "sockets",
            "processes",
            "syscalls",
            "limits",
        ];
        assert_eq!(ran.report["enforced"], serde_json::json!(all));
    }
}

#[test]
fn a_nested_run_applies_its_policy_or_refuses() {
    for world in worlds() {
        world.file("inner/secret", SECRET);
        let ran = world.run(
            &["--read", STOCKADE],
            &[STOCKADE, "run", "-p", "strict", "--deny", "inner", "--", "cat", "inner/secret"],
        );
        assert_eq!(
            (&ran.report["status"], ran.code, &*ran.stdout),
            (&"exited".into(), Some(125), ""),
            "{ran:?}"
        );
        assert_eq!(world.run(&[], &["cat", "inner/secret"]).ok(), SECRET);
    }
}

#[test]
fn a_host_with_neither_wall_refuses_and_says_how_to_go_on() {
    let world = World::on(Host::Docker);
    let run = |flags: &[&str]| {
        let (mut command, report) = world.command(flags, &["echo", "ran"]);
        common::locks::pretend(Host::NoLandlock, &mut command);
        Ran::of(&mut command).with_report(&report)
    };
    let refused = run(&[]);
    for part in ["`files` guarantee", "no Landlock", "stockade doctor", "--without files"] {
        refused.refused(125, part);
    }
    let waived = run(&["--without", "files", "--without", "protect", "--without", "processes"]);
    assert_eq!(
        (waived.ok(), &waived.report["waived"]),
        ("ran", &serde_json::json!(["files", "protect", "processes"]))
    );
}
