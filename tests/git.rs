//! git works inside, and nothing that a run leaves behind makes the host's git run its code.
#![cfg(target_os = "linux")]

mod common;
mod git_common;

use common::{Host, TIERS};
use git_common::*;

#[test]
fn status_diff_and_log_need_no_flags() {
    needs!("git");
    for (host, layout) in
        TIERS.iter().flat_map(|&host| [(host, ""), (host, LINKED), (host, SUBMODULE)])
    {
        let world = checkout(host, &format!("{layout}\necho 2 > file; echo > new"));
        let script = "git status --short && git diff && git log --oneline";
        let ran = world.sh(&[], script);
        assert_eq!((ran.ok(), &*ran.stderr), (&*world.set_up(script), ""));
    }
}

#[test]
fn a_commit_needs_the_add_on() {
    needs!("git");
    for (host, layout) in TIERS.iter().flat_map(|&host| [(host, ""), (host, LINKED)]) {
        let world = checkout(host, layout);
        let script =
            "echo 2 > file && mkdir -p d && echo > d/new && git add -A && git commit -qm second";
        world.sh(&[], script).failed_with("index.lock");
        let ran = world.sh(GIT, script);
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
        let seen =
            "git fsck --strict; git status --short; git log -1 --format='%s %an' --name-only";
        assert_eq!(world.set_up(seen), "second Test\n\nd/new\nfile");
    }
}

#[test]
fn everyday_commands_work() {
    needs!("git");
    let script = "set -e
        git switch -qc topic/a; echo > new; git add new; git commit -qm new; git commit -q --amend -m newer
        git switch -q main; echo 2 > file; git stash -q; git stash pop -q; git commit -qm only file
        git merge -q --no-edit topic/a; git tag -am tag v1; git revert --no-edit HEAD^ > /dev/null
        git reset -q --hard v1; git switch -q --detach HEAD^; git cherry-pick topic/a > /dev/null
        git switch -q main; git mv new moved; git commit -qm moved; git tag -d v1 > /dev/null; git gc -q";
    for (host, layout) in TIERS.iter().flat_map(|&host| ["", UNUSUAL_INDEX].map(|it| (host, it))) {
        let world = checkout(host, layout);
        let ran = world.sh(GIT, script);
        assert_eq!((ran.ok(), &*ran.stderr), ("", ""));
        let seen =
            "git fsck --no-dangling; git status --short; find .git -name '*.lock'; git ls-files";
        assert_eq!(world.set_up(seen), "file\nmoved");
    }
}

#[test]
fn settings_that_would_leave_unchecked_state_do_not_stop_a_merge() {
    needs!("git");
    let set_up = "git config rerere.enabled true; git config merge.autoStash true
        git config core.untrackedCache true; git config core.logAllRefUpdates always
        echo > other; git add other; git commit -qm other; git status > /dev/null
        git switch -qc topic; echo 2 > file; git commit -qam two; git switch -q main
        echo 3 > file; git commit -qam three; git replace HEAD^ HEAD^^; touch .git/MERGE_RR
        git repack -qd; git multi-pack-index write";
    let script = "set -e; echo dirty > other; git merge topic | grep CONFLICT
        echo 4 > file; git add file; git commit -q --no-edit
        echo > new; git stash -qu; git stash pop -q; git gc -q";
    for world in TIERS.map(|host| checkout(host, set_up)) {
        let ran = world.sh(GIT, script);
        assert_eq!((ran.ok(), &*ran.stderr), ("CONFLICT (content): Merge conflict in file", ""));
        let seen = "git fsck --no-dangling; git status --short; git log -1 --format=%s
                    git replace | wc -l; find .git -name '*.lock' -o -name MERGE_RR";
        assert_eq!(world.set_up(seen), " M other\n?? new\nMerge branch 'topic'\n1");
    }
}

#[test]
fn protected_files_can_be_committed_as_they_are() {
    needs!("git");
    let hooks = "mkdir hooks; echo 1 > hooks/old; git add hooks; git commit -qm hooks
        git config core.hooksPath hooks; git config core.autocrlf input
        echo 2 > hooks/old; printf 'a\\r\\n' > hooks/new; chmod +x hooks/new; ln -s old hooks/link";
    let sha256 = "rm -rf .git; git init -q --object-format=sha256; git add file";
    for (host, format) in TIERS.iter().flat_map(|&host| [(host, ""), (host, sha256)]) {
        let world = checkout(host, &format!("{format}\n{hooks}"));
        world.sh(GIT, "git add -A && git commit -qm second").ok();
        let seen = "git status --short; git show --format= --name-only";
        assert_eq!(world.set_up(seen), "hooks/link\nhooks/new\nhooks/old");
    }
}

#[test]
fn a_tracked_file_that_is_denied_does_not_stop_other_commits() {
    needs!("git");
    let tracked = "echo a > .env; git add .env; git commit -qm env
                   git config core.splitIndex true; git update-index --split-index
                   git update-index --skip-worktree .env; echo b > .env";
    let world = checkout(Host::Native, tracked);
    world.sh(GIT, "echo 2 > file; git add file && git commit -qm second").ok();
    assert_eq!(world.set_up("git ls-files -t; git show HEAD:.env"), "S .env\nH file\na");
}

#[test]
fn a_sha256_repository_takes_commits() {
    needs!("git");
    let world = checkout(Host::Native, "rm -rf .git; git init -q --object-format=sha256");
    world.sh(GIT, "git add -A && git commit -qm first && git switch -q --detach").ok();
    assert_eq!(world.set_up("git ls-tree --name-only HEAD"), "file");
}

#[test]
fn a_commit_starts_nothing_that_the_end_of_the_run_would_cut_short() {
    needs!("git");
    let script = "GIT_TRACE=1 git commit -q --allow-empty -m second 2>&1";
    let world = checkout(Host::Native, "");
    assert!(!world.sh(GIT, script).ok().contains("--auto"));
    assert!(world.set_up(&format!("git config gc.autoDetach false; {script}")).contains("--auto"));
}

#[test]
fn commits_work_in_a_submodule() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, SUBMODULE)) {
        let inner = |name| format!("echo > {name} && git add -A && git commit -qm {name}");
        world.sh(GIT, &format!("cd sub && {} && cd .. && git commit -qam outer", inner("a"))).ok();
        assert_eq!(world.set_up("git status --short; git log -1 --format=%s"), "outer");
        let mut from_within = world.command(GIT, &["sh", "-c", &inner("b")]).0;
        common::Ran::of(from_within.current_dir(world.project.join("sub"))).ok();
        assert_eq!(world.set_up("git -C sub log --format=%s"), "b\na\nlibrary");
    }
}

#[test]
fn adding_everything_passes_over_a_denied_file() {
    needs!("git");
    let world = checkout(Host::Native, "echo secret > .env; echo > new");
    world.sh(GIT, "git add -A && git commit -qm second").ok();
    assert_eq!(world.set_up("git ls-files"), "file\nnew");
}

#[test]
fn what_the_user_ignores_everywhere_is_not_committed() {
    needs!("git");
    let ignore = "echo junk > ~/.gitignore; git config --global core.excludesFile '~/.gitignore'";
    for world in TIERS.map(|host| checkout(host, ignore)) {
        assert_eq!(world.sh(GIT, "touch junk new; git add -A && git ls-files").ok(), "file\nnew");
    }
}

#[test]
fn a_sparse_checkout_takes_commits() {
    needs!("git");
    let sparse = "mkdir d; echo > d/far; git add d; git commit -qm d
                  git sparse-checkout set --cone --sparse-index";
    let world = checkout(Host::Native, sparse);
    world.sh(GIT, "echo 2 > file; git commit -qam second").ok();
    assert_eq!(world.set_up("git status --short; git ls-files --sparse"), "d/\nfile");
}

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
    let rebase =
        "mkdir .git/rebase-merge; cd .git/rebase-merge; echo \"exec $code\" > git-rebase-todo
                  echo refs/heads/main > head-name; git rev-parse HEAD | tee onto > orig-head";
    cannot_plant("", rebase, "git rebase --continue");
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
        world.sh(&[], "echo 'gitdir: ../private/.git' > .git").ok();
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
