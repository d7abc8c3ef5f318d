//! What a run wrote is applied as it was, or stockade says what was left out.

use crate::common::{self, Ran, STOCKADE, available, text};
use crate::needs;
use crate::staged::{FILES, Staged, tree};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde_json::json;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[track_caller]
fn assert_says(ran: &Ran, what: &str, path: &Path) {
    ran.ok();
    let line = format!("{what}: {}\n", text(path));
    assert!(ran.stderr.contains(&line), "expected {line:?}: {ran:#?}");
}

#[test]
fn a_sparse_file_keeps_its_holes() {
    let script = "for at in 0 5000 20M; do echo $at | dd of=holes bs=1 seek=$at status=none; done; \
        truncate -s 40M holes empty";
    let (it, direct) = (Staged::new("true"), Staged::new(script));
    it.stage(script);
    it.apply(&[]);
    for name in ["holes", "empty"] {
        it.set_up(&format!("cmp {name} {}/{name}", text(&direct.project)));
        assert!(it.project.join(name).metadata().unwrap().blocks() < 2048, "{name}");
    }
}

#[test]
fn a_special_file_stays_in_the_stage_and_is_named() {
    let it = Staged::new(FILES);
    it.stage("rm a; mkfifo a pipe; echo new > b");
    it.stage("test -p a -a -p pipe");
    assert!(it.changes("diff", &[]).ok().contains("pipe (special file: will not be applied)"));
    let ran = it.changes("apply", &["--json"]);
    assert_eq!(it.json(&ran), json!({"applied": ["b"], "skipped": ["a", "pipe"], "conflicts": []}));
    assert_says(&ran, "because it is a FIFO or socket", "pipe".as_ref());
    assert_eq!(it.set_up("cat a; ls"), "old\na\nb\nd");
}

#[test]
fn apply_names_the_links_and_bits_that_it_cannot_bring() {
    let it = Staged::new(&format!("{FILES}; ln a twin"));
    it.stage("echo new | tee a c e; ln c f");
    it.set_up("chmod u+s ../review/layers/0/upper/e");
    let ran = it.changes("apply", &["a", "c", "e"]);
    assert_says(&ran, "other hard links keep the old contents", &it.project.join("a"));
    assert_says(&ran, "not as a hard link", &it.project.join("c"));
    assert_says(&ran, "without its set-id bits", &it.project.join("e"));
}

#[test]
fn a_run_is_told_that_a_new_time_alone_is_dropped() {
    let it = Staged::new(FILES);
    let ran = it.stage_with(&[], "touch -d @1000 a; : >> b; echo new > d/x");
    assert_says(&ran, "time alone is not staged", &it.project.join("a"));
}

#[test]
fn an_edited_file_keeps_its_extended_attributes() {
    let it = Staged::new(FILES);
    let path = it.project.join("a");
    let is_set = setxattr(&path, "user.tag", b"kept", XattrFlags::empty()).is_ok();
    if !available(is_set, "extended attributes") {
        return;
    }
    it.stage("echo new >> a");
    it.apply(&[]);
    let mut value = [0; 4];
    getxattr(&path, "user.tag", &mut value).unwrap();
    assert_eq!((&value, &*it.read("a")), (b"kept", "old\nnew\n"));
    assert!(getxattr(&path, "user.overlay.origin", &mut value).is_err());
}

#[test]
fn a_directory_that_cannot_be_listed_is_not_taken_for_an_empty_one() {
    needs!("strace");
    let it = Staged::new(FILES);
    it.stage("rm -r d; mkdir d; echo new > a");
    let before = tree(&it.project);
    // As if it had become another user's, which a test cannot make it.
    let mut strace = it.bare("strace");
    strace.args(["-o", "/dev/null", "-e", "inject=openat:error=EACCES", "-P"]);
    strace.arg(it.project.join("d")).args([STOCKADE, "changes", "apply", text(&it.dir)]);
    Ran::of(&mut strace).refused(125, "project/d: Permission denied");
    assert_eq!(tree(&it.project), before);
    it.apply(&[]);
    assert_eq!(it.set_up("cat a; ls d"), "new");
}
