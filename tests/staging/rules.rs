//! Protected and denied paths in a staged run.

use crate::staged::{FILES, Staged};
use serde_json::json;

#[test]
fn protect_and_deny_hold() {
    let it = Staged::new(FILES);
    let flags = ["--protect", "d/sub", "--deny", "b"];
    for (script, error) in [
        ("echo new > d/sub/y", "Read-only file system"),
        ("cat b", "Permission denied"),
        ("rm b", "Device or resource busy"),
        ("mv d e", "Device or resource busy"),
    ] {
        it.stage_with(&flags, script).failed_with(error);
        assert_eq!(it.changed(), [""; 0], "{script}");
        Staged::new(FILES).stage(script);
    }
}

#[test]
fn a_protected_path_that_does_not_exist_yet_is_not_applied() {
    let it = Staged::new("true");
    it.stage_with(&["--protect", "ci/deploy"], "mkdir ci; touch ci/deploy ci/lint").ok();
    assert_eq!(it.diff()["ci/deploy"]["protected"], true);
    let expected = json!({"applied": ["ci", "ci/lint"], "skipped": ["ci/deploy"], "conflicts": []});
    assert_eq!(it.apply(&[]), expected);
    assert_eq!(it.set_up("ls ci"), "lint");
}

#[test]
fn a_rule_that_cannot_hold_for_a_staged_file_is_refused() {
    let it = Staged::new("true");
    it.stage("echo new > token");
    it.stage_with(&["--deny", "token"], "cat token").refused(125, "exists only in the stage");
    assert_eq!(it.stage("cat token"), "new");
    it.apply(&[]);
    it.stage_with(&["--deny", "token"], "cat token").failed_with("Permission denied");
}

#[test]
fn a_run_cannot_reach_its_stage() {
    for (dir, flags, error) in [
        ("../review", &[][..], "No such file"),
        ("../review", &["--read", "~"], "Permission denied"),
        ("../review", &["--write", "~"], "Permission denied"),
        ("d/review", &[], "Permission denied"),
    ] {
        let it = Staged::at(dir, FILES);
        it.stage_with(flags, "echo new > a").ok();
        for script in [format!("cat {dir}/stage.json"), format!("touch {dir}/planted")] {
            it.stage_with(flags, &script).failed_with(error);
            it.set_up(&format!("{script}; rm -f {dir}/planted"));
        }
        assert_eq!(it.apply(&[])["applied"], json!(["a"]));
    }
    let it = Staged::at("d/review", FILES);
    it.stage_with(&[], "mv d e").failed_with("Device or resource busy");
}
