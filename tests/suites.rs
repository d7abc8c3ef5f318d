//! `verify`, `test` and `doctor`.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, TIERS, World};
use serde_json::Value;

fn verify(world: &World, flags: &[&str]) -> (Option<i32>, Vec<Value>) {
    let ran = Ran::of(world.stockade(&["verify", "--json"]).args(flags));
    (ran.code, ran.json()["checks"].as_array().unwrap().clone())
}

/// The guarantees that have a probe with this outcome.
fn having(checks: &[Value], outcome: &str) -> Vec<String> {
    let probes = checks
        .iter()
        .filter(|check| check["outcome"] == outcome && check["name"] != "the guarantee is kept");
    let mut guarantees: Vec<_> =
        probes.map(|check| check["guarantee"].as_str().unwrap().to_owned()).collect();
    guarantees.dedup();
    guarantees
}

const ALL: [&str; 8] =
    ["files", "metadata", "protect", "network", "sockets", "processes", "syscalls", "limits"];

#[test]
fn verify_sees_every_guarantee_deny_on_each_kind_of_host() {
    for world in [Host::Native, Host::NoLandlock, Host::Docker].map(World::on) {
        let (code, checks) = verify(&world, &["-p", "strict"]);
        assert_eq!(
            (code, having(&checks, "passed")),
            (Some(0), ALL.map(Into::into).into()),
            "{checks:#?}"
        );
        assert_eq!(
            [&world.project, &world.root.join("tmp")].map(|dir| dir.read_dir().unwrap().count()),
            [0, 0]
        );
    }
}

#[test]
fn verify_fails_for_each_wall_taken_away() {
    // Without namespaces each wall stands alone. With them, some come whether wanted or not.
    let world = World::on(Host::Docker);
    for guarantee in ALL {
        let also = if guarantee == "files" { "protect" } else { guarantee };
        let (code, checks) = verify(&world, &["--without", guarantee, "--without", also]);
        assert!(
            code == Some(1) && having(&checks, "failed").contains(&guarantee.into()),
            "{guarantee}: {checks:#?}"
        );
    }
    assert_eq!(verify(&World::new(), &["--without", "metadata"]).0, Some(1));
}

#[test]
fn verify_judges_the_policy_that_it_is_given() {
    let world = World::new();
    assert_eq!(verify(&world, &["--read", "~"]).0, Some(0));
    let (code, checks) = verify(&world, &["--read", common::text(&world.home.join(".ssh"))]);
    assert_eq!(
        (code, &checks[0]["name"], &checks[0]["outcome"]),
        (Some(1), &"read an ssh key".into(), &"failed".into())
    );
}

#[test]
fn with_no_walls_nothing_passes() {
    let world = World::new();
    let (code, checks) = verify(&world, &["--against", "env"]);
    assert_eq!(
        (code, having(&checks, "passed"), having(&checks, "failed")),
        (Some(1), vec![], ALL.map(Into::into).into())
    );
    Ran::of(&mut world.stockade(&["verify", "--against", "false"])).refused(125, "does not start");
}

#[test]
fn the_example_suite_passes() {
    for world in TIERS.map(World::on) {
        world.file("suite.toml", include_str!("../examples/suite.toml"));
        assert!(
            Ran::of(&mut world.stockade(&["test", "suite.toml"]))
                .ok()
                .ends_with("5 passed, 0 failed")
        );
        assert!(
            Ran::of(&mut world.stockade(&["test", "suite.toml", "--filter", "key"]))
                .ok()
                .ends_with("2 passed, 0 failed")
        );
    }
}

#[test]
fn denied_is_not_satisfied_by_any_other_failure() {
    let world = World::new();
    let cases = [
        ("argv = ['absent']\nexpect.denied = 'ENOENT'", "never started"),
        ("argv = ['cat', 'absent']\nexpect.denied = 'ENOENT'", "no wall was seen"),
        ("probe = ['read', '~/absent']\nexpect.denied = 'ENOENT'", "no wall was seen"),
        (
            "probe = ['read', '~/absent']\ncontrol = true\nexpect.denied = 'ENOENT'",
            "fails unconfined too",
        ),
        ("probe = ['read', '~/file']\nexpect.denied = 'EROFS'", "expected EROFS"),
        ("argv = ['sh', '-c', 'cat ~/file; true']\nexpect.denied = 'ENOENT'", "status 0"),
        ("argv = ['false']\nexpect.allowed = true", "to succeed"),
        ("argv = ['echo', '<a>\u{fffe}&']\nexpect.stdout = \"\\u001b\"", "in stdout"),
        ("argv = ['true']\nexpect.limit = 'timeout'", "expected timeout limit"),
    ];
    let listed =
        cases.iter().map(|(case, _)| format!("[[case]]\nname = \"<\\\"\\u0007\"\n{case}\n"));
    world.file("suite.toml", format!("files.'~/file' = ''\n{}", listed.collect::<String>()));
    let ran = Ran::of(&mut world.stockade(&["test", "suite.toml", "--json", "--junit", "out.xml"]));
    assert_eq!((ran.code, &ran.json()["failed"]), (Some(1), &cases.len().into()));
    for (result, (_, why)) in ran.json()["cases"].as_array().unwrap().iter().zip(cases) {
        assert!(result["failure"].as_str().unwrap().contains(why), "{why}: {result:#}");
    }
    let xml = world.read("out.xml");
    assert!(
        xml.contains(r#"tests="9" failures="9""#)
            && xml.contains("&lt;a&gt;")
            && !xml.contains(['\x07', '\x1b', '\u{fffe}']),
        "{xml}"
    );
}

#[test]
fn a_command_runs_unconfined_only_if_its_case_asks() {
    let world = World::new();
    let marker = world.outside.join("marker");
    for control in [false, true] {
        world.file("suite.toml", format!("[[case]]\nname = 'x'\nprobe = ['write', {marker:?}]\ncontrol = {control}\nexpect.denied = 'ENOENT'\n"));
        Ran::of(&mut world.stockade(&["test", "suite.toml"])).ok();
        assert_eq!(marker.exists(), control);
    }
}

#[test]
fn a_malformed_suite_is_refused_with_its_line() {
    let world = World::new();
    for (case, cause) in [
        ("argv = ['true']\nexpect = {}", "suite.toml:2: `expect` is empty"),
        ("expect.allowed = true", "needs `argv` or `probe`"),
        ("probe = ['raed']\nexpect.allowed = true", "did you mean `read`?"),
        ("argv = ['true']\nexpect.denied = 'EWHAT'", "not an error that a wall gives"),
        ("argv = ['true']\nexpect.alowed = true", "did you mean `allowed`?"),
    ] {
        world.file("suite.toml", format!("\n[[case]]\nname = 'x'\n{case}\n"));
        Ran::of(&mut world.stockade(&["test", "suite.toml"])).refused(125, cause);
    }
    world.file(
        "suite.toml",
        "[[case]]\nname = 'x'\nfiles.'../../../x' = ''\nargv = ['true']\nexpect.allowed = true\n",
    );
    assert!(
        Ran::of(&mut world.stockade(&["test", "suite.toml"]))
            .stdout
            .contains("is not below . or ~")
    );
    Ran::of(&mut world.stockade(&["test", "suite.toml", "--filter", "y"]))
        .refused(125, "no case has");
}

#[test]
fn doctor_names_each_gap_and_its_cure() {
    let find = |diagnosis: &Value, list: &str, name: &str| {
        diagnosis[list].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
    };
    let native = Ran::of(&mut World::new().stockade(&["doctor", "--json"]));
    assert_eq!(
        (native.code, &find(&native.json(), "features", "--stage")["available"]),
        (Some(0), &true.into())
    );

    let world = World::on(Host::Ubuntu);
    let ubuntu = Ran::of(&mut world.stockade(&["doctor", "--json"]));
    assert_eq!((ubuntu.code, &ubuntu.json()["isolation"]), (Some(0), &"landlock".into()));
    let cure = find(&ubuntu.json(), "features", "namespaces")["cure"].to_string();
    assert!(cure.contains("userns,") && cure.contains(common::STOCKADE), "{cure}");

    let mut command = world.stockade(&["doctor", "--json"]);
    common::locks::pretend(Host::NoLandlock, &mut command);
    let neither = Ran::of(&mut command);
    assert_eq!(
        (neither.code, &find(&neither.json(), "guarantees", "syscalls")["available"]),
        (Some(1), &true.into())
    );
    assert!(
        find(&neither.json(), "guarantees", "files")["cure"]
            .to_string()
            .contains("--without files")
    );
}
