//! Nothing that a run leaves behind makes the host's git run its code.

use crate::common::{self, Host, TIERS};
use crate::needs;
use crate::repository::{
    COMMIT, GIT, LINKED, SUBMODULE, cannot_plant, cannot_plant_saying, checkout, is_refusal,
};

#[test]
fn the_add_on_does_not_open_a_denied_git_directory() {
    needs!("git");
    let (world, read) = (checkout(Host::Native, ""), "cat <> .git/COMMIT_EDITMSG");
    world.sh(&["-p", "git", "--deny", ".git"], read).failed_with("Permission denied");
    assert_eq!(world.sh(GIT, read).ok(), "first");
}

#[test]
fn hooks_run_inside_the_walls() {
    needs!("git");
    let hook =
        "printf '#!/bin/sh\ncat ~/.ssh/id_rsa\n' > .git/hooks/pre-commit; chmod +x .git/hooks/*";
    for world in TIERS.map(|host| checkout(host, hook)) {
        let commit = "git commit -q --allow-empty -m second";
        world.sh(GIT, commit).failed_with("cat: ");
        assert_eq!(world.set_up(&format!("{commit} 2>&1")), common::SECRET);
    }
}

#[test]
fn config_and_hooks_stay_read_only() {
    needs!("git");
    cannot_plant("", "configure .git/config", "git status");
    cannot_plant("", "git config core.fsmonitor \"$code; false\"", "git status");
    cannot_plant("", "hook .git/hooks/pre-commit", COMMIT);
    cannot_plant("rm -r .git/hooks", "mkdir .git/hooks; hook .git/hooks/pre-commit", COMMIT);
}

#[test]
fn a_writable_name_does_not_lead_to_the_config() {
    needs!("git");
    cannot_plant("", "configure .git/MERGE_MSG; mv .git/MERGE_MSG .git/config", "git status");
    cannot_plant("", "ln -s ../config .git/refs/x; configure .git/refs/x", "git status");
    for link in [".git/MERGE_MSG", "linked"] {
        let plant = format!("ln .git/config {link}; configure {link}");
        let says = |errors: &str| is_refusal(errors) || errors.contains("cross-device link");
        cannot_plant_saying("", &plant, "git status", says);
    }
}

#[test]
fn the_git_directory_cannot_be_swapped() {
    needs!("git");
    cannot_plant("", "mv .git old; repository .; git add file", "git status");
}

#[test]
fn names_that_were_absent_cannot_be_made() {
    needs!("git");
    let common = "repository other; echo ../other/.git > .git/commondir";
    cannot_plant("", common, "git status");
    let per_worktree = "git config extensions.worktreeConfig true";
    cannot_plant(per_worktree, "configure .git/config.worktree", "git status");
}

#[test]
fn objects_cannot_be_borrowed_from_elsewhere() {
    needs!("git");
    let script = "echo /elsewhere > .git/objects/info/alternates";
    for world in TIERS.map(|host| checkout(host, "")) {
        assert!(is_refusal(&world.sh(GIT, script).stderr));
        world.sh(GIT, "echo > .git/objects/info/other").ok();
    }
}

#[test]
fn head_cannot_be_broken_so_that_git_looks_elsewhere() {
    needs!("git");
    // git then takes the working tree for a bare repository.
    let bare = "git init -q --bare made; mv made/* .; git config -f config core.bare false
                git config -f config core.worktree .; configure config";
    for breaking in
        ["echo > .git/HEAD", "rm .git/HEAD", "echo > .git/HEAD.lock; mv .git/HEAD.lock .git/HEAD"]
    {
        cannot_plant("", &format!("{bare}; {breaking}"), "git status");
    }
}

#[test]
fn the_index_cannot_gain_a_submodule() {
    needs!("git");
    let plant = "repository sub; git -C sub commit -q --allow-empty -m sub; git add sub";
    for set_up in
        ["", "git update-index --index-version 4", SUBMODULE.replace(" sub ", " other ").as_str()]
    {
        cannot_plant_saying(set_up, plant, "git status", |it| it.contains("adds a submodule"));
    }
    let aside = format!(
        "cp .git/index i; {}; cat i > .git/index",
        plant.replace("git add", "GIT_INDEX_FILE=$PWD/i git add")
    );
    cannot_plant("", &aside, "git status");
}

#[test]
fn the_index_cannot_gain_a_submodule_inside_a_sparse_directory() {
    needs!("git");
    let plant = r#"repository d/sub; git -C d/sub commit -q --allow-empty -m sub
        inner=$(printf '160000 commit %s\tsub' $(git -C d/sub rev-parse HEAD) | git mktree)
        outer=$(printf '040000 tree %s\td' $inner | git mktree)
        mv d aside; git read-tree -mu $outer; mv aside d"#;
    let sparse = "git sparse-checkout set --cone --sparse-index";
    cannot_plant_saying(sparse, plant, "git status", |it| it.contains("adds a submodule"));
}

#[test]
fn a_submodules_pointer_and_config_stay_read_only() {
    needs!("git");
    cannot_plant(SUBMODULE, "configure .git/modules/sub/config", "git status");
    let redirect = "repository other; echo 'gitdir: ../other/.git' > sub/.git";
    cannot_plant(SUBMODULE, redirect, "git status");
    cannot_plant(SUBMODULE, "mv sub old; repository sub", "git status");
    cannot_plant(
        &format!("{SUBMODULE}; git submodule -q deinit sub"),
        "repository sub",
        "git status",
    );
}

#[test]
fn a_repository_that_was_added_without_gitmodules_is_protected() {
    needs!("git");
    let embedded = "git init -q d/sub; git -C d/sub commit -q --allow-empty -m sub; git add d/sub";
    cannot_plant(embedded, "configure d/sub/.git/config", "git status");
}

#[test]
fn a_linked_worktrees_pointers_stay_read_only() {
    needs!("git");
    cannot_plant(LINKED, "repository other; echo 'gitdir: other/.git' > .git", "git status");
    let common =
        "repository other; echo $PWD/other/.git > ../main/.git/worktrees/project/commondir";
    cannot_plant(LINKED, common, "git status");
    cannot_plant(LINKED, "configure ../main/.git/config", "git status");
    let redirect = "repository other; echo 'gitdir: ../../other/.git' > trees/a/.git";
    cannot_plant("git worktree add -q trees/a", redirect, "git -C trees/a status");
}

#[test]
fn hooks_and_config_that_live_in_the_working_tree_stay_read_only() {
    needs!("git");
    cannot_plant("mkdir hooks; git config core.hooksPath hooks", "hook hooks/pre-commit", COMMIT);
    cannot_plant("touch check; ln -s ../../check .git/hooks/pre-commit", "hook check", COMMIT);
    cannot_plant(
        "touch shared; git config include.path ../shared",
        "configure shared",
        "git status",
    );
}

#[test]
fn a_planted_pointer_does_not_open_another_repository() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, "mkdir ../private; mv .git file ../private")) {
        world.sh(&["--without", "protect"], "echo 'gitdir: ../private/.git' > .git").ok();
        world.sh(GIT, "git log").failed_with("not a git repository");
        assert_eq!(world.set_up("git log --format=%s"), "first");
    }
}

#[test]
fn a_linked_worktree_does_not_open_the_main_one() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, LINKED)) {
        world.sh(GIT, "cat ../main/file").failed_with("cat: ../main/file: ");
        let replace = "cd ../main/.git && git rev-parse HEAD > MSG; cp index HEAD.lock";
        assert!(is_refusal(&world.sh(GIT, replace).stderr));
        assert_eq!(world.sh(&["--read", "../main"], "cat ../main/file").ok(), "1");
    }
}
