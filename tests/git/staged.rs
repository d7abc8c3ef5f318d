//! git in a staged run.

use crate::common::{self, Host, Ran, World};
use crate::needs;
use crate::repository::checkout;

const STAGED: &[&str] = &["-p", "git", "--stage", "../review"];

fn changes(world: &World, words: &[&str]) -> Ran {
    Ran::of(world.stockade(&["changes", words[0], "../review"]).args(&words[1..]))
}

#[test]
fn a_directory_can_be_renamed() {
    needs!("git");
    let set_up = "mkdir -p d/e/empty; echo 1 > d/e/f; ln -s e/f d/link; chmod 750 d/e; git add .; git commit -qm d";
    let world = checkout(Host::Native, set_up);
    let listing = "find other -printf '%P %y %m %l\\n' | sort";
    let expected = world.set_up(&listing.replace("other", "d"));
    assert_eq!(
        world.sh(STAGED, &format!("git mv d other && git commit -qm moved && {listing}")).ok(),
        expected
    );
    assert!(world.project.join("d/e/f").exists());
    changes(&world, &["apply"]).ok();
    assert_eq!(
        world.set_up(&format!("test ! -e d; git status --short; git fsck; {listing}")),
        expected
    );
}

#[test]
fn but_not_one_that_holds_a_secret() {
    needs!("git");
    let world = checkout(Host::Native, "mkdir d; echo secret > d/.env");
    assert_eq!(world.probe(STAGED, &["rename", "d", "other"]), "EBUSY");
    world.set_up("mv d other");
}

#[test]
fn the_diff_sums_up_commits_and_ignored_files_unless_asked() {
    needs!("git");
    let world =
        checkout(Host::Native, "echo build/ > .gitignore; git add .; git commit -qm ignore");
    let script =
        "echo 2 > file; git commit -qam 'Change the file'; mkdir build; echo object > build/a.o
        echo hidden >> .gitignore; echo sneaky > hidden";
    world.sh(STAGED, script).ok();
    let shown = changes(&world, &["diff"]).ok().to_owned();
    for (part, is_shown) in [
        ("refs/heads/main", true),
        ("Change the file", true),
        ("ignored  build\n", true),
        ("+sneaky", true),
        ("+2", true),
        ("a.o", false),
        (".git/", false),
    ] {
        assert_eq!(shown.contains(part), is_shown, "{part}: {shown}");
    }
    assert!(
        ["+object", ".git/index"]
            .iter()
            .all(|it| changes(&world, &["diff", "--all"]).ok().contains(it))
    );
    let chosen = changes(&world, &["diff", "build"]).ok().to_owned();
    assert!(chosen.contains("+object") && !chosen.contains("sneaky"), "{chosen}");
}

#[test]
fn a_refreshed_index_is_no_conflict_and_a_changed_one_is() {
    needs!("git");
    let refresh = "touch -d 2020-01-01 other; git status > /dev/null";
    let commit = "echo 2 > file; git commit -qam second";
    for (inside, on_host, code) in
        [(commit, refresh, 0), (refresh, commit, 0), (commit, "echo 2 > other; git add other", 1)]
    {
        let world = checkout(Host::Native, "echo 1 > other; git add .; git commit -qm other");
        world.sh(STAGED, inside).ok();
        world.set_up(on_host);
        let applied = changes(&world, &["apply"]);
        assert_eq!(applied.code, Some(code), "{applied:#?}");
        assert!(
            code == 1 || world.set_up("git status --short; git log -1 --format=%s") == "second"
        );
    }
}

#[test]
fn tracking_is_applied_and_other_settings_are_not() {
    needs!("git");
    for (change, is_applied) in
        [("git branch -q --track other", true), ("git config alias.x '!true'", false)]
    {
        let world = checkout(Host::Native, "");
        let before = world.read(".git/config");
        world.sh(STAGED, change).ok();
        changes(&world, &["apply"]).ok();
        assert_eq!(world.read(".git/config") != before, is_applied);
    }
}

#[test]
fn a_stage_is_not_applied_in_the_middle_of_a_rebase() {
    needs!("git");
    let diverged = "git branch topic; echo 2 > file; git commit -qam two
        git switch -q topic; echo 3 > file; git commit -qam three";
    let world = checkout(Host::Native, diverged);
    world.sh(STAGED, "git rebase main").failed_with("could not apply");
    changes(&world, &["apply"]).refused(125, "git has not finished");
    assert_eq!(world.set_up("git status -sb"), "## topic");
    world.sh(STAGED, "git rebase --skip").ok();
    changes(&world, &["apply"]).ok();
    assert_eq!(world.set_up("git status -sb; cat file"), "## topic\n2");
}
