//! `verify` sees each guarantee deny, and fails without it.

use crate::common::{self, Host, Ran, World};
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
