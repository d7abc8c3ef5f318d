//! What `changes discard` removes.

use crate::common::{self, Ran, text};
use crate::needs;
use crate::staged::{FILES, Staged, tree};

#[test]
fn discard_removes_only_a_stage() {
    let it = Staged::new(&format!("{FILES}; mkdir empty; echo '{{}}' > d/stage.json"));
    it.stage("mkdir -p n/m; ln -s ../../d n/link; chmod 0 n/m n; rm a");
    it.set_up("ln -s ../review link; echo mine > ../review/notes");
    let before = tree(&it.project);
    for (dir, error) in [
        ("d", "not a stage"),
        ("empty", "not a stage"),
        (".", "not a stage"),
        ("link", "through a link"),
        ("absent", "No such file"),
        ("../review", "notes in it is no part of a stage"),
    ] {
        Ran::of(&mut it.stockade(&["changes", "discard", dir])).refused(125, error);
    }
    assert_eq!(it.changed(), ["a", "n", "n/link", "n/m"]);
    it.set_up("rm ../review/notes");
    it.changes("discard", &[]).ok();
    assert!(!it.dir.exists());
    assert_eq!(tree(&it.project), before);
}

#[test]
fn a_tree_too_deep_to_list_is_named_and_can_be_discarded() {
    needs!("bash");
    let it = Staged::new("true");
    let script = "for i in {1..25}; do mkdir $1; cd $1; done; mkdir -p n/m; chmod 0 n";
    let argv = ["bash", "-ec", script, "bash", &"x".repeat(200)];
    let ran = it.run(&["--stage", text(&it.dir)], &argv);
    assert!(ran.ok().is_empty() && ran.stderr.contains("File name too long"), "{ran:#?}");
    it.changes("apply", &[]).refused(125, "File name too long");
    it.changes("discard", &[]).ok();
    assert_eq!(it.set_up("ls . .."), ".:\n\n..:\nproject");
}
