//! What `changes apply` writes.

use crate::common::{self, Ran, STOCKADE, text};
use crate::needs;
use crate::staged::{FILES, Staged, tree};
use serde_json::json;

#[test]
fn chosen_paths_are_applied_and_the_rest_stays() {
    let it = Staged::new(FILES);
    it.stage("echo new | tee a b d/x; mkdir -p n/m; touch n/m/1 n/2; rm -r d/sub");
    assert_eq!(it.apply(&["./a", "d/../n/m/1"])["applied"], json!(["a", "n", "n/m", "n/m/1"]));
    assert_eq!(it.changed(), ["b", "d/sub", "d/sub/y", "d/x", "n/2"]);
    it.changes("apply", &["b", "typo"]).refused(125, "no change to typo");
    let mut below = it.stockade(&["changes", "apply", text(&it.dir), "b"]);
    Ran::of(below.current_dir(it.project.join("d"))).refused(125, "no change to b");
    it.set_up("echo mine | tee a n/m/1");
    assert_eq!(it.stage("cat a n/m/1 b"), "mine\nmine\nnew");
    it.apply(&["d/"]);
    assert_eq!(it.set_up("cat b d/*"), "old\nnew");
    assert_eq!(it.apply(&[])["applied"], json!(["b", "n/2"]));
    assert_eq!((it.changed(), &it.apply(&[])["applied"]), (vec![], &json!([])));
}

#[test]
fn a_large_change_is_applied_whole() {
    let script = "rm -r d; for i in $(seq 300); do echo $i > $i; done";
    let it = Staged::new(FILES);
    it.stage(script);
    it.apply(&[]);
    assert_eq!(tree(&it.project), tree(&Staged::new(&format!("{FILES}; {script}")).project));
}

#[test]
fn no_set_id_bit_or_special_file_is_applied() {
    let it = Staged::new(FILES);
    it.stage("mkfifo pipe; echo new | tee a c; mkdir n");
    it.set_up("cd ../review/layers/0/upper; chmod 6755 a c n; test -u a -a -g n");
    it.apply(&[]);
    assert_eq!(it.set_up("stat -c %a a c n; ls"), "755\n755\n755\na\nb\nc\nd\nn");
}

#[test]
fn an_apply_killed_at_any_step_finishes_when_run_again() {
    needs!("strace");
    let start = format!("{FILES}; mkdir closed; echo old > closed/f; chmod 555 closed");
    let script = "rm a; mkdir a; echo new > a/f; chmod 555 a; rm -r d; echo new > d; \
        echo new > closed/f; ln -sf a b";
    let expected = tree(&Staged::new(&format!("{start}; {script}")).project);
    for calls in ["/^unlink", "/^mkdir", "/^rename", "/^f?chmod(at)?$", "fsync"] {
        for count in 1.. {
            let it = Staged::new(&start);
            it.stage(script);
            let inject = format!("inject={calls}:signal=KILL:when={count}");
            let mut strace = it.bare("strace");
            strace.args(["-o", "/dev/null", "-e", &inject, STOCKADE, "changes", "apply"]);
            let killed = Ran::of(strace.arg(&it.dir));
            it.apply(&[]);
            assert_eq!(tree(&it.project), expected, "{inject}");
            assert_eq!(it.changed(), [""; 0], "{inject}");
            if killed.code.is_some() {
                assert!(killed.code == Some(0) && count > 1, "{inject}: {killed:#?}");
                break;
            }
        }
    }
}
