//! Changes to the real tree that leave no new ctime on the files that they affect.

use crate::common::eventually;
use crate::staged::{FILES, Staged};
use serde_json::json;
use std::io::Write;

/// `spare` holds what the user moves in. It is older than any run.
fn with_spare() -> Staged {
    Staged::new(&format!(
        "{FILES}; mkdir -p ../spare/sub; for f in a x sub/y; do echo mine > ../spare/$f; done"
    ))
}

/// The user does `user` while a staged run that has done `run` waits.
#[track_caller]
fn during(it: &Staged, run: &str, user: &str) {
    let mut child = it.paused(&format!("umask 022; {run}"));
    it.set_up(user);
    writeln!(child.stdin.take().unwrap()).unwrap();
    assert!(child.wait().unwrap().success());
}

fn kill_during(it: &Staged, run: &str) {
    let mut child = it.paused(&format!("umask 022; {run}"));
    let _input = child.stdin.take();
    child.kill().unwrap();
    child.wait().unwrap();
    std::io::read_to_string(child.stdout.take().unwrap()).unwrap();
}

const MAKE: &str = "mkdir -p n/sub; echo new | tee n/x n/sub/y > n/z";
const EDIT: &str = "echo new | tee d/x > d/sub/y";
const SWAP: &str = "mv d ../old; mv ../spare d";

/// What the run does, what the user does, and where they conflict.
const MOVES: [(&str, &str, &[&str]); 9] = [
    (MAKE, "mv ../spare n", &["n/sub/y", "n/x"]),
    (MAKE, "mv ../spare n; touch n/other n/sub/other", &["n/sub/y", "n/x"]),
    (MAKE, "mkdir n; mv ../spare/sub n", &["n/sub/y"]),
    (EDIT, SWAP, &["d/sub/y", "d/x"]),
    (EDIT, "rm -r d; mkdir d; mv ../spare/sub d; echo new > d/x", &["d/sub/y"]),
    ("rm d/sub/y", SWAP, &["d/sub/y"]),
    ("echo new > a", "cd ..; mv project old; mv spare project", &["a"]),
    (
        "echo new > a",
        "cd ../..; mkdir next; mv home/spare home/review next; mv next/spare next/project; \
         mv home old; mv next home",
        &["a"],
    ),
    ("echo new > n; mv n a; rm b", "rm a", &["a"]),
];

#[test]
fn a_directory_moved_in_or_a_file_deleted_during_the_run_is_a_conflict() {
    // The stage cannot be moved from under a run.
    for (run, user, paths) in MOVES.into_iter().filter(|it| !it.1.contains("review")) {
        let it = with_spare();
        during(&it, run, user);
        it.conflicts_at(paths, &format!("{user} during {run}"));
    }
}

#[test]
fn so_it_is_after_the_run_and_between_runs() {
    for (run, user, paths) in MOVES {
        let it = with_spare();
        it.stage(run);
        it.set_up(user);
        it.conflicts_at(paths, &format!("{user} after {run}"));
        it.stage("echo new > later");
        it.conflicts_at(paths, &format!("{user} between {run} and another run"));
    }
}

#[test]
fn so_it_is_after_a_run_that_was_killed() {
    for (run, user, paths) in MOVES {
        let it = with_spare();
        kill_during(&it, run);
        it.set_up(user);
        eventually("the stage to be free", || it.changes("diff", &[]).code == Some(0));
        it.conflicts_at(paths, &format!("{user} after {run} was killed"));
    }
}

#[test]
fn a_swap_is_found_in_a_tree_too_large_to_record_at_launch() {
    let it = with_spare();
    it.set_up("seq 3000 | xargs touch");
    during(&it, EDIT, SWAP);
    it.conflicts_at(&["d/sub/y", "d/x"], "a large tree");
}

#[test]
fn the_rest_of_a_large_tree_is_recorded_while_the_run_goes_on() {
    let it = Staged::new("seq 3000 | xargs touch");
    let mut child = it.paused("echo new > n; mv n 7");
    let baseline = it.dir.join("layers/0/baseline");
    eventually("the baseline", || baseline.metadata().unwrap().len() > 3000 * 8);
    it.set_up("rm 7");
    writeln!(child.stdin.take().unwrap()).unwrap();
    assert!(child.wait().unwrap().success());
    it.conflicts_at(&["7"], "a large tree");
}

#[test]
fn other_work_in_the_same_directories_is_no_conflict() {
    let it = with_spare();
    let user = "touch mine d/mine d/sub/mine; rm b; mv ../spare d/spare";
    during(&it, &format!("{EDIT}; mv a c; echo new > d/z"), user);
    assert_eq!(it.apply(&[])["applied"], json!(["a", "c", "d/sub/y", "d/x", "d/z"]));
}

/// Writes a byte in the middle of `big`, and gives it its old time again.
fn rewrite(byte: char) -> String {
    format!("printf {byte} | dd of=big bs=1 seek=1G conv=notrunc status=none; touch -d @1000 big")
}

#[test]
fn a_large_file_is_compared_by_its_contents() {
    let it = Staged::new(&format!("truncate -s 2G big; {}", rewrite('a')));
    it.stage(&rewrite('b'));
    assert_eq!(it.changed(), ["big"]);
    it.set_up(&rewrite('c'));
    assert_eq!(it.diff()["big"]["conflict"], true);
    it.set_up(&format!("{}; dd if=/dev/zero of=big count=9 conv=notrunc; touch big", rewrite('a')));
    it.apply(&[]);
    assert_eq!(it.set_up("dd if=big bs=1 skip=1G count=1"), "b");
}

#[test]
fn a_stored_stage_may_know_a_large_file_by_its_size_and_time() {
    let it = Staged::new("truncate -s 2G big; touch -d @1000 big");
    it.stage("rm big");
    let digest = it.set_up("printf '2147483648 1000 0' | sha256sum | cut -c-64");
    it.edit_manifest(|manifest| {
        manifest["layers"][0]["entries"][1]["before"]["digest"] = json!(format!("sha256:{digest}"));
    });
    assert_eq!(it.apply(&[])["applied"], json!(["big"]));
}
