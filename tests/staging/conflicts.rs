//! The user's own changes to the real tree are seen and kept.

use crate::staged::{FILES, Staged};
use serde_json::json;
use std::io::Write;

/// What the run does, what the user does, and where they conflict.
const CONFLICTS: [(&str, &str, &[&str]); 11] = [
    ("echo new > a", "echo mine > a", &["a"]),
    ("echo new > a", "chmod 600 a", &["a"]),
    ("echo new > a", "rm a", &["a"]),
    ("rm a", "echo mine > a", &["a"]),
    ("echo new > c", "echo mine > c", &["c"]),
    ("chmod 750 d", "chmod 700 d", &["d"]),
    ("mkdir n", "mkdir -m 700 n", &["n"]),
    ("rm -r d/sub", "echo mine > d/sub/y", &["d/sub/y"]),
    ("rm -r d; mkdir d", "echo mine > d/z", &["d/z"]),
    ("rm -r d; mkdir d", "mkdir d/z", &["d/z"]),
    ("echo new > a", "rm a; ln -s ../.ssh/id_rsa a", &["a"]),
];

#[test]
fn a_change_by_the_user_after_or_between_runs_is_a_conflict() {
    let more: [(_, _, &[&str]); 4] = [
        ("rm -r d", "echo mine > d/sub/z", &["d/sub/z"]),
        ("rm -r d", "mv ../.ssh d/old", &["d/old", "d/old/id_rsa"]),
        ("echo new > d/sub/z", "rm -r d/sub", &["d/sub/z"]),
        ("echo new > d/sub/z", "rm -r d/sub; ln -s ../../.ssh d/sub", &["d/sub/z"]),
    ];
    for (run, user, paths) in CONFLICTS.into_iter().chain(more) {
        let it = Staged::new(FILES);
        it.stage(&format!("{run}; echo new > b"));
        it.set_up(user);
        it.conflicts_at(paths, &format!("{user} after {run}"));
        it.stage("echo more >> b");
        it.conflicts_at(paths, &format!("{user} between {run} and another run"));
        assert!(paths.iter().all(|&path| it.diff()[path]["conflict"] == true));
        assert_eq!(it.apply(&["b"])["applied"], json!(["b"]));
    }
}

#[test]
fn a_change_by_the_user_during_the_run_is_a_conflict() {
    let more: [(_, _, &[&str]); 2] = [
        ("rm -r d/sub", "echo mine > d/sub/z", &["d/sub", "d/sub/z"]),
        ("echo new > d/sub/z", "rm -r d/sub", &["d/sub"]),
    ];
    for (run, user, paths) in CONFLICTS.into_iter().chain(more) {
        let it = Staged::new(FILES);
        let mut child = it.paused(&format!("umask 022; {run}; echo new > b"));
        it.set_up(user);
        writeln!(child.stdin.take().unwrap()).unwrap();
        assert!(child.wait().unwrap().success());
        it.conflicts_at(paths, &format!("{user} during {run}"));
    }
}

#[test]
fn the_users_other_changes_are_seen_and_kept() {
    let it = Staged::new(FILES);
    it.stage("echo new > d/x; : >> a; echo same > c");
    it.set_up("echo mine | tee a b d/z; chmod 700 d; echo same > c");
    assert_eq!(it.stage("echo more | tee -a b c >&2; cat a"), "mine");
    assert_eq!(it.apply(&[])["applied"], json!(["b", "c", "d/x"]));
    assert_eq!(it.set_up("stat -c %a d; cat a b d/z"), "700\nmine\nmine\nmore\nmine");
}

#[test]
fn a_change_outlasts_a_real_tree_that_matches_it_for_a_while() {
    let it = Staged::new(FILES);
    it.stage("echo new > a; rm b");
    it.set_up("echo new > a; rm b");
    assert_eq!(it.changed(), [""; 0]);
    it.set_up("echo old | tee a b");
    assert_eq!(it.apply(&[])["applied"], json!(["a", "b"]));
}
