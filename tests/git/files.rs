//! git's files are read as git reads them, and one that cannot be read is a refusal.

use crate::common::{self, Host, Ran, TIERS};
use crate::needs;
use crate::repository::{COMMIT, SUBMODULE, cannot_plant, checkout};

const EMBEDDED: &str = "git init -q sub; git -C sub commit -q --allow-empty -m sub; git add sub";

#[test]
fn hooks_are_found_however_the_config_is_written() {
    needs!("git");
    for config in [
        r"printf '# \377\n[core]\nhooksPath = hooks\n'",
        r"yes '# padding' | head -c 1100000; printf '\n[core]\nhooksPath = hooks\n'",
        r"printf '[core] hookspath = hooks ; why\n'",
        r#"printf '[a "]"][core]\r\nhooksPath = h"oo"\\\r\nks # why\r\n'"#,
        r"printf '[core]\nhooksPath = ~/project/hooks\n'",
        r"for n in $(seq 70); do printf '[include]\npath = part%s\n' $n; done
          touch $(seq -f .git/part%g 70); printf '[core]\nhooksPath = hooks\n' > .git/part70",
    ] {
        let set_up = format!("mkdir hooks; ({config}) >> .git/config");
        cannot_plant(&set_up, "hook hooks/pre-commit", COMMIT);
    }
}

#[test]
fn names_need_not_be_utf8() {
    needs!("git");
    let name = r"$(printf 'a\377')";
    let hooks = format!("mkdir {name}; git config core.hooksPath {name}");
    cannot_plant(&hooks, &format!("hook {name}/pre-commit"), COMMIT);
    let separate = format!("git init -q --separate-git-dir {name}");
    cannot_plant(&separate, &format!("configure {name}/config"), "git status");
}

#[test]
fn a_git_directory_that_the_run_is_not_given_still_has_its_hooks_protected() {
    needs!("git");
    for elsewhere in ["git init -q --separate-git-dir ../store", "mv .git ..; ln -s ../.git ."] {
        let set_up = format!("mkdir hooks; git config core.hooksPath hooks; {elsewhere}");
        cannot_plant(&set_up, "hook hooks/pre-commit", COMMIT);
    }
}

#[test]
fn submodules_are_found_in_every_kind_of_index() {
    needs!("git");
    let split = "git config splitIndex.maxPercentChange 100; git update-index --split-index";
    let replaced = format!("{split}; git -C sub commit -q --allow-empty -m more; git add sub");
    let long =
        "git update-index --add --cacheinfo 100644,$(git rev-parse :file),$(printf %05000d 0)";
    for index in [split, &replaced, long] {
        cannot_plant(&format!("{EMBEDDED}; {index}"), "configure sub/.git/config", "git status");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_a_refusal() {
    needs!("git");
    let mut cases = vec![
        ("mkfifo .gitmodules", ".gitmodules", "not a regular file"),
        ("rm .git/config; mkfifo .git/config", ".git/config", "not a regular file"),
        ("git config include.path ../part; mkfifo part", "part", "not a regular file"),
        ("rm -rf .git; mkfifo .git", ".git", "not a regular file"),
        ("truncate -s 65M .git/config", ".git/config", "larger than 64 MiB"),
        ("truncate -s 40 .git/index", ".git/index", "not an index"),
        ("git update-index --split-index; rm .git/sharedindex.*", ".git/index", "is missing"),
    ];
    if !common::is_root() {
        cases.push(("chmod 0 .git/config", ".git/config", "Permission denied"));
        cases.push(("chmod 0 .git/index", ".git/index", "Permission denied"));
    }
    for (breaking, name, cause) in cases {
        for world in TIERS.map(|host| checkout(host, "")) {
            world.sh(&[], "true").ok();
            world.set_up(breaking);
            let ran = world.sh(&[], "echo started");
            ran.refused(125, &format!("{name} is mended or removed"));
            ran.refused(125, cause);
        }
    }
}

#[test]
fn includes_may_form_a_loop_but_not_be_endless() {
    needs!("git");
    let world = checkout(Host::Native, "git config includeIf.onbranch:x.path ../.git/config");
    world.sh(&[], "git status").ok();
    world.set_up(
        r"cd .git; touch $(seq 1100); printf '[include]\npath = %s\n' $(seq 1100) >> config",
    );
    world.sh(&[], "git status").refused(125, "includes more than 1024 files");
}

#[test]
fn a_stage_in_the_workspace_is_not_applied_while_what_to_protect_is_unknown() {
    needs!("git");
    let world = checkout(Host::Native, SUBMODULE);
    world.sh(&["--stage", "review"], "echo new > file").ok();
    let changes = |verb| Ran::of(&mut world.stockade(&["changes", verb, "review"]));
    world.set_up("mkfifo sub/.gitmodules");
    changes("apply").refused(125, "sub/.gitmodules is mended or removed");
    world.set_up("rm sub/.gitmodules");
    changes("apply").ok();
    assert_eq!(world.read("file"), "new\n");
    changes("discard").ok();
}
