//! A staged run writes to its stage alone, or is refused.

use crate::common::{self, Host, World, eventually, text};
use crate::needs;
use crate::staged::{FILES, Staged, tree};
use serde_json::json;
use std::io::Write;

#[test]
fn the_real_tree_is_unchanged_and_the_report_lists_the_changes() {
    let it = Staged::new(FILES);
    let before = (tree(&it.project), tree(&it.outside));
    let script = format!("echo new > a; rm b; chmod 600 d/x; echo 1 > {}/o", text(&it.outside));
    let ran = it.stage_with(&["--write", text(&it.outside)], &format!("{script}; cat a"));
    assert_eq!((ran.ok(), &*ran.stderr), ("new", ""));
    assert_eq!((tree(&it.project), tree(&it.outside)), before);
    let [a, b, x] = ["a", "b", "d/x"].map(|name| it.project.join(name));
    assert_eq!(ran.report["changes"], json!([a, b, x, it.outside.join("o")]));
    it.apply(&[]);
    assert_eq!((it.read("a"), it.read(it.outside.join("o"))), ("new\n".into(), "1\n".into()));
}

#[test]
fn a_later_run_goes_on_and_runs_what_an_earlier_one_built() {
    needs!("cc", "make");
    let it = Staged::new("echo 'int main(void) { return 7; }' > tool.c; echo old > b");
    it.stage("make tool; rm b");
    assert_eq!(it.run(&["--stage", text(&it.dir)], &["./tool"]).code, Some(7));
    assert_eq!(it.stage("make -q tool; ls"), "tool\ntool.c");
    it.run(&[], &["./tool"]).refused(127, "no such file");
    it.apply(&[]);
    it.set_up("make -q tool");
    assert_eq!(it.run(&[], &["./tool"]).code, Some(7));
}

#[test]
fn a_profile_can_throw_writes_away() {
    let it = Staged::new(FILES);
    let profile = it.file("../away.toml", "[filesystem]\ndiscard_writes = true");
    let (flags, before) = (["-p", text(&profile)], tree(&it.project));
    assert_eq!(it.sh(&flags, "echo new > a && rm -r d && cat a && ls").ok(), "new\na\nb");
    assert_eq!(it.sh(&flags, "cat a").ok(), "old");
    assert_eq!(tree(&it.project), before);
    it.stage_with(&flags, "echo new > a").refused(125, "discards writes");
}

#[test]
fn a_host_that_cannot_stage_refuses_and_never_writes_through() {
    for host in [Host::Docker, Host::Ubuntu] {
        let world = World::on(host);
        let profile = world.file("../away.toml", "[filesystem]\ndiscard_writes = true");
        for flags in [["--stage", "../review"], ["-p", text(&profile)]] {
            world.sh(&flags, "echo new > a").refused(125, "staging writes needs namespaces");
            assert!(!world.project.join("a").exists());
        }
        world.sh(&[], "echo new > a").ok();
        assert_eq!(world.read("a"), "new\n");
    }
}

#[test]
fn waiving_a_guarantee_does_not_write_through() {
    let it = Staged::at("review", FILES);
    let script = "echo new > a && echo planted > review/planted";
    it.stage_with(&["--without", "protect"], script).ok();
    assert_eq!(it.set_up("cat a; ls review"), "old\nlayers\nstage.json");
    assert_eq!(it.apply(&[])["skipped"], json!(["review/planted"]));
}

#[test]
fn what_cannot_be_staged_is_refused() {
    let it = Staged::new(&format!("{FILES}; echo old > ../file; ln -s ../../outside link"));
    let before = tree(&it.project);
    it.sh(&["--stage", "d"], "echo new > a").refused(125, "only an empty directory");
    it.sh(&["--stage", "link/stage"], "echo new > a").refused(125, "through a link");
    it.stage_with(&["--write", "../file"], "echo new > a").refused(125, "only directories");
    it.stage("echo new > a");
    it.stage_with(&["--cwd", "d"], "echo new > x").refused(125, "overlaps");
    let mut other = it.paused("true");
    it.changes("discard", &[]).refused(125, "in use");
    writeln!(other.stdin.take().unwrap()).unwrap();
    assert!(other.wait().unwrap().success());
    assert_eq!((tree(&it.project), it.changed()), (before, vec!["a".into()]));
}

#[test]
fn a_refused_run_does_not_spoil_the_stage() {
    let it = Staged::at("review", FILES);
    it.stage("echo new > a");
    it.stage_with(&["--write", text(&it.outside)], "true").refused(125, "keep it outside");
    assert_eq!(it.apply(&[])["applied"], json!(["a"]));
}

#[test]
fn a_killed_run_keeps_what_it_wrote() {
    let it = Staged::new(FILES);
    let mut run = it.paused("echo new > a; echo new > b; rm -r d");
    let input = run.stdin.take();
    run.kill().unwrap();
    run.wait().unwrap();
    // The pipe ends when the last process of the sandbox has.
    std::io::read_to_string(run.stdout.take().unwrap()).unwrap();
    drop(input);
    it.set_up("echo mine > b");
    eventually("the stage to be free", || it.changes("diff", &[]).code == Some(0));
    assert_eq!(it.stage("echo more >> a; ls"), "a\nb");
    it.conflicts_at(&["b"], "an edit after the kill");
    it.apply(&["a", "d"]);
    assert_eq!(it.set_up("cat *"), "new\nmore\nmine");
}
