//! The state of an unfinished command is private to the project's runs.

use crate::common::{self, Ran, TIERS, eventually};
use crate::needs;
use crate::repository::{GIT, PLANTING, checkout};
use std::process::Stdio;

const DIVERGED: &str = "git switch -qc topic; echo 2 > file; git commit -qam two; echo > new; git add new; git commit -qm new
    git switch -q main; echo 3 > file; git commit -qam three; git switch -q topic";
const CONTINUE: &str =
    "echo 4 > file; git add file; GIT_EDITOR=true git rebase --continue >/dev/null 2>&1";

#[test]
fn a_rebase_goes_on_in_the_next_run_and_the_host_can_commit_meanwhile() {
    needs!("git");
    for (host, kind) in TIERS.iter().flat_map(|&host| [(host, "--merge"), (host, "--apply")]) {
        let world = checkout(host, DIVERGED);
        world
            .sh(GIT, &format!("git rebase {kind} main"))
            .failed_with("stockade run -p git -- git rebase --continue");
        assert_eq!(world.set_up("find .git -type l -o -name 'rebase-*'"), "");
        world.set_up("git branch other $(git commit-tree -p main -m host main^{tree})");
        let ran = world.sh(GIT, CONTINUE);
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
        assert_eq!(
            world.set_up("git status -sb; git log --format=%s"),
            "## topic\nnew\ntwo\nthree\nfirst"
        );
    }
}

#[test]
fn a_run_can_finish_a_rebase_that_the_host_began() {
    needs!("git");
    for world in TIERS
        .map(|host| checkout(host, &format!("{DIVERGED}; git rebase main >/dev/null 2>&1 || :")))
    {
        world.sh(GIT, CONTINUE).ok();
        assert_eq!(
            world.set_up("git status -sb; git log -1 --format=%s; find .git -name 'rebase-*'"),
            "## topic\nnew"
        );
    }
}

#[test]
fn the_host_never_obeys_the_steps_of_a_rebase_even_while_the_run_lasts() {
    needs!("git");
    let plant =
        format!("{PLANTING}\ngit rebase -x \"$code\" main >/dev/null 2>&1; touch stopped; read _");
    let control = checkout(TIERS[0], DIVERGED);
    control.set_up(&format!("set +e; {plant}; {CONTINUE}"));
    assert!(control.outside.join("ran").exists());
    for (host, is_killed) in TIERS.iter().flat_map(|&host| [(host, false), (host, true)]) {
        let world = checkout(host, DIVERGED);
        let mut run = world
            .command(GIT, &["sh", "-c", &plant])
            .0
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("the rebase to stop", || world.project.join("stopped").exists());
        world.set_up(&format!("! ({CONTINUE}); git commit -qm host"));
        if is_killed {
            run.kill().unwrap();
        }
        run.wait().unwrap();
        eventually("the links to go", || !world.project.join(".git/rebase-merge").exists());
        world.set_up("! git rebase --continue 2>&-");
        assert!(!world.outside.join("ran").exists());
    }
}

#[test]
fn one_project_cannot_read_the_state_of_another() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, "")) {
        world.sh(GIT, "echo private > .git/NOTE").ok();
        let file = world.set_up("ls ~/.local/state/stockade/git/*/private/NOTE");
        world.denies(&["--read", "~"], &["read", &file], "EACCES");
        assert_eq!(world.sh(GIT, "cat .git/NOTE").ok(), "private");
    }
}

#[test]
fn a_hook_can_call_git() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, "")) {
        world.script(
            ".git/hooks/pre-commit",
            "#!/bin/sh -e\necho formatted >> file; git add file; git write-tree >/dev/null",
        );
        for commit in ["git commit -qam all", "git commit -qm only file"] {
            world.sh(GIT, &format!("echo changed >> file; {commit}")).ok();
            assert_eq!(
                world.set_up("git show HEAD:file | tail -1; git diff HEAD --stat"),
                "formatted"
            );
        }
    }
}

#[test]
fn a_checkout_that_a_protected_file_stops_fails_the_run_and_names_it() {
    needs!("git");
    let set_up = "git branch without; echo 1 > .mcp.json; git add .; git commit -qm 1
        git switch -qc changed; echo 2 > .mcp.json; git commit -qam 2; git switch -q main";
    for (host, branch) in TIERS.iter().flat_map(|&host| [(host, "without"), (host, "changed")]) {
        let world = checkout(host, set_up);
        let ran = world.sh(GIT, &format!("git switch -q {branch}; true"));
        assert_eq!(ran.code, Some(125), "{ran:#?}");
        assert!(ran.report["failure"].as_str().unwrap().contains("--write"), "{ran:#?}");
        assert_eq!(world.read(".mcp.json"), "1\n");
    }
}

#[test]
fn large_files_are_stored_by_lfs_and_status_needs_no_flag() {
    needs!("git", "git-lfs");
    let set_up = "git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; seq 1000 > a.bin; git add .; git commit -qm lfs";
    for world in TIERS.map(|host| checkout(host, set_up)) {
        world.set_up("touch -d 2020-01-01 a.bin");
        assert_eq!(world.sh(&[], "git status --short").ok(), "");
        assert_eq!(
            world
                .sh(&[], "seq 1000 | tr 1 2 > a.bin; git status --short; git diff --stat | wc -l")
                .ok(),
            " M a.bin\n2"
        );
        world.sh(GIT, "set -e; git commit -qam new; git switch -q --detach HEAD^; seq 1000 | cmp - a.bin; git switch -q main").ok();
        assert!(Ran::of(world.bare("git").args(["lfs", "fsck"])).ok().contains("OK"));
        assert_eq!(world.set_up("git show HEAD:a.bin | head -c 7; head -1 a.bin"), "version2");
    }
}

#[test]
fn a_clone_that_borrows_its_objects_works() {
    needs!("git");
    let set_up = "mkdir ../origin; mv .git file ../origin; git clone -q --shared ../origin .";
    for world in TIERS.map(|host| checkout(host, set_up)) {
        assert_eq!(world.sh(&[], "git log --format=%s").ok(), "first");
        world.sh(GIT, "echo 2 > file; git commit -qam second && git fsck").ok();
        world.denies(&[], &["read", "../origin/file"], world.by_tier("ENOENT", "EACCES"));
    }
}
