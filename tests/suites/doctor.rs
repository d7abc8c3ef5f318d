//! `doctor` names what a host lacks, and how to fix it.

use crate::common::{self, Host, Ran, World};
use serde_json::Value;

#[test]
fn doctor_names_each_gap_and_its_fix() {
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
