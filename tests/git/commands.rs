//! Everyday git commands work in a run.

use crate::common::{self, Host, TIERS};
use crate::needs;
use crate::repository::{GIT, LINKED, SUBMODULE, UNUSUAL_INDEX, checkout};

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
fn rerere_and_autostash_work_in_a_merge() {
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
        assert_eq!(ran.ok(), "CONFLICT (content): Merge conflict in file");
        assert!(
            ran.stderr.ends_with("Recorded resolution for 'file'.\nApplied autostash.\n"),
            "{ran:#?}"
        );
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
    for world in TIERS.map(|host| checkout(host, "echo secret > .env; echo > new")) {
        world
            .sh(GIT, "git stash -qu && git stash pop -q && git add -A && git commit -qm second")
            .ok();
        assert_eq!(world.set_up("git ls-files"), "file\nnew");
    }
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
fn commands_that_use_the_empty_tree_work() {
    needs!("git");
    let script = "set -e; GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi --root
        git log --format=%s; ls; git switch -q --orphan new; git commit -q --allow-empty -m empty";
    for world in TIERS.map(|host| checkout(host, "echo > b; git add b; git commit -qm b")) {
        assert_eq!(world.sh(GIT, script).ok(), "first\nb\nfile");
    }
}

#[test]
fn another_worktree_is_listed_and_keeps_its_branch() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, "git worktree add -q ../other")) {
        assert_eq!(world.sh(&[], "git worktree list").ok(), world.set_up("git worktree list"));
        world
            .sh(GIT, "git branch -m other new")
            .failed_with("loses the branch that is checked out");
        assert_eq!(world.set_up("git -C ../other status -sb"), "## other");
        world.sh(GIT, "git pack-refs --all").ok();
        world.set_up("git branch -m other new");
    }
}

#[test]
fn commands_recurse_into_submodules() {
    needs!("git");
    for world in TIERS.map(|host| checkout(host, SUBMODULE)) {
        let pointer = world.read("sub/.git");
        world.sh(GIT, "git reset -q --hard --recurse-submodules").ok();
        assert_eq!(world.read("sub/.git"), pointer);
    }
}

#[test]
fn a_branch_can_be_described() {
    needs!("git");
    let world = checkout(Host::Native, "");
    world.sh(GIT, "git -c core.editor='echo words >' branch --edit-description").ok();
    assert_eq!(world.set_up("git config branch.main.description"), "words");
}
