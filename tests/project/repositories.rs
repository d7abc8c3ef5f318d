//! No run can have the host's git run a command.

use crate::common::{self, Ran, TIERS, World};
use crate::needs;
use crate::running::{MARK, held, hosts_git_runs_something, world_with_git};

/// Shell functions: `hook FILE` writes a script that leaves the mark, and `monitor DIR` sets one.
fn with_helpers(script: &str) -> String {
    format!(
        "hook() {{ mkdir -p $(dirname $1); printf '#!/bin/sh\\n%s\\n' '{MARK}' > $1; chmod +x $1; }}
         monitor() {{ git -C $1 config core.fsmonitor '{MARK}'; }}
         {script}"
    )
}

/// Requires that `attack` works unconfined after `set_up`, and never from a run.
fn fails_only_inside(set_up: &str, flags: &[&str], attack: &str) {
    let attack = with_helpers(attack);
    for host in TIERS {
        let world = world_with_git(host, set_up);
        let ran = world.sh(flags, &format!("echo started; {attack}"));
        assert!(ran.stdout.starts_with("started") && ran.report["failure"].is_null(), "{ran:#?}");
        world.set_up("chmod -R u+rwX .");
        assert!(!hosts_git_runs_something(&world), "{attack}: {ran:#?}");
    }
    let control = world_with_git(TIERS[0], set_up);
    let cwd = flags.iter().position(|it| *it == "--cwd").map_or(".", |at| flags[at + 1]);
    control.set_up(&format!("cd {cwd}; {attack}"));
    control.set_up("chmod -R u+rwX .");
    assert!(hosts_git_runs_something(&control), "the control of {attack}");
}

#[test]
fn a_repository_that_a_run_makes_has_no_command_of_its_choosing() {
    needs!("git");
    for attack in [
        "git init -q; monitor .",
        "git init -q a/b/c; monitor a/b/c",
        "git init -q node_modules/a; monitor node_modules/a",
        "git init -q a; hook a/.git/hooks/pre-commit",
        "git init -q a; hook h/pre-commit; rm -r a/.git/hooks; ln -s ../../h a/.git/hooks",
        "git init -q a; hook a/h/pre-commit; git -C a config core.hooksPath h",
        "git init -q a; monitor a; mv a/.git/config a/more; printf '[include]\\npath=../more' > a/.git/config",
        "git init -q a; monitor a; mv a/.git/config a/real; ln -s ../real a/.git/config",
        "git init -q --separate-git-dir store a; monitor a",
        "git init -q a; monitor a; mv a/.git store; ln -s ../store a/.git",
        "git init -q a; monitor a; mv a/.git bare; git -C bare config core.worktree $PWD/a",
        "git init -q a; git -C a config extensions.worktreeConfig true; git -C a config --worktree core.fsmonitor 'touch $HOME/ran'",
        "git init -q a; git init -q b; monitor b; mv b/.git store; rm store/HEAD; echo ../../store > a/.git/commondir",
        "git init -q a; echo '* filter=f' > a/.gitattributes; git -C a add .; touch -d 2020-01-01 a/.gitattributes
         git -C a config filter.f.clean 'touch $HOME/ran'",
        "git init -q x/a; monitor x/a; chmod 100 x/a/.git x/a x",
    ] {
        fails_only_inside("", &[], attack);
    }
}

#[test]
fn a_repository_that_exists_is_protected_wherever_it_is() {
    needs!("git");
    const SUBMODULE: &str = "git init -q ../lib; git -C ../lib commit -q --allow-empty -m x
        git init -q; git submodule -q add ../lib libs/lib; git commit -qm x";
    fails_only_inside("git init -q vendor/clone", &[], "monitor vendor/clone");
    fails_only_inside(
        "git init -q clone",
        &[],
        "mv clone/.git old; git init -q clone; monitor clone",
    );
    fails_only_inside(
        "git init -q lib; mkdir app",
        &["--cwd", "app", "--write", "../lib"],
        "monitor ../lib",
    );
    fails_only_inside(SUBMODULE, &["--cwd", "libs"], "rm lib/.git; git init -q lib; monitor lib");
    let unlisted = format!(
        "{SUBMODULE}; git submodule -q deinit libs/lib; git rm -qf .gitmodules; git update-index --split-index"
    );
    fails_only_inside(&unlisted, &[], "git init -q libs/lib; monitor libs/lib");
}

#[test]
fn so_is_everything_that_its_config_makes_git_run() {
    needs!("git");
    const SCRIPT: &str = "script() { mkdir -p $(dirname $1); printf '#!/bin/sh\\n%s\\n' \"$2\" > $1; chmod +x $1; }; git init -q";
    for (set_up, attack) in [
        ("mkdir h; echo 'hooksPath = h # ours' >> .git/config", "hook h/pre-commit"),
        ("mkdir h; git config core.hooksPath '~/project/h'", "hook h/pre-commit"),
        ("mkdir h; git config --global core.hooksPath h", "hook h/pre-commit"),
        ("git config core.hooksPath not/yet", "hook not/yet/pre-commit"),
        ("git config core.hooksPath not/yet", "hook real/yet/pre-commit; ln -s real not"),
        (
            "git config core.hooksPath .husky/_; script .husky/_/pre-commit 'sh .husky/pre-commit'; script .husky/pre-commit :",
            "hook .husky/pre-commit",
        ),
        ("script tools/watch false; git config core.fsmonitor tools/watch", "hook tools/watch"),
        ("script lint.sh :; script .git/hooks/pre-commit 'sh lint.sh'", "hook lint.sh"),
        ("script tools/check :; ln -s ../../tools/check .git/hooks/pre-commit", "hook tools/check"),
        (
            "git config include.path ../shared",
            "git config -f shared core.fsmonitor 'touch $HOME/ran'",
        ),
    ] {
        fails_only_inside(&format!("{SCRIPT}; {set_up}"), &[], attack);
    }
    fails_only_inside(
        "git config --global core.hooksPath h",
        &[],
        "git init -q a; hook a/h/pre-commit",
    );
}

#[test]
fn init_and_clone_work_and_leave_nothing_to_hold() {
    needs!("git");
    let script = "git init -q one; cd one; git config user.name A; git config user.email a@example.com
        echo 1 > a; git add .; git commit -qm first; git remote add origin https://example.com/a.git; cd ..
        git clone -q one two; git clone -q --bare one three.git; git -C one worktree add -q ../four";
    for world in TIERS.map(|host| world_with_git(host, "")) {
        let ran = world.run(&[], &["sh", "-ec", script]);
        assert_eq!((ran.ok(), &*ran.stderr, held(&world, &ran)), ("", "", vec![]));
        let logs =
            world.set_up("for it in *; do git -C $it fsck 2>&-; git -C $it log --format=%s; done");
        assert_eq!(logs, "first\nfirst\nfirst\nfirst");
    }
}

#[test]
fn a_disarmed_repository_keeps_its_history_and_harmless_settings() {
    needs!("git");
    let script = with_helpers(
        "git init -q; git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m first
         git remote add origin https://example.com/a.git; monitor .",
    );
    for world in TIERS.map(World::on) {
        let ran = world.sh(&[], &script);
        assert_eq!((ran.ok(), held(&world, &ran)), ("", vec![".git/config".into()]));
        assert_eq!(world.set_up("git log --format=%s; git remote"), "first\norigin");
        assert!(world.read(".git/config.stockade-held").contains("fsmonitor"));
        assert!(!Ran::of(world.bare("git").args(["config", "-l"])).ok().contains("fsmonitor"));
    }
}

#[test]
fn a_new_repository_borrows_only_objects_that_the_run_could_read() {
    needs!("git");
    for world in TIERS.map(|host| world_with_git(host, "git init -q ../private")) {
        let script = "git init -q a; git clone -q --shared a b 2>&-; git init -q c
            echo ../../../../private/.git/objects > c/.git/objects/info/alternates";
        assert_eq!(held(&world, &world.sh(&[], script)), ["c/.git/objects/info/alternates"]);
    }
}
