//! A run cannot destroy history beyond recovery.

use crate::common::{self, Ran, TIERS, World};
use crate::needs;
use crate::repository::{GIT, checkout, has_reftables};

const HISTORY: &str = "git switch -qc topic; echo 2 > file; git commit -qam packed; git tag -am tag v1; git gc -q
    echo 3 > file; git commit -qam loose; git switch -q main; echo 4 > file; git stash -q; echo 5 > file; git stash -q";
const WRECK: &str =
    "git stash clear; git branch -qD topic; git tag -d v1; git commit -q --amend -m rewritten
    git reflog expire --expire=now --all; git gc -q --prune=now";
const SEEN: &str = "git for-each-ref; git log --all --format=%s; git fsck --no-dangling";

fn restore(world: &World, path: &str) {
    let mut command = world.stockade(&["git", "restore"]);
    Ran::of(command.env("PATH", format!("{path}:/usr/bin:/bin"))).ok();
}

#[test]
fn one_command_brings_back_the_refs_and_their_objects() {
    needs!("git");
    for (host, wreck) in TIERS.iter().flat_map(|&it| {
        [(it, WRECK), (it, "find .git/objects .git/refs .git/packed-refs -type f -delete")]
    }) {
        let world = checkout(host, HISTORY);
        let seen = format!("{SEEN}; git stash list");
        let (before, topic) = (world.set_up(&seen), world.set_up("git rev-parse topic"));
        world.sh(GIT, wreck).ok();
        world.set_up(&format!("! git cat-file -e {topic}"));
        restore(&world, "/usr/bin");
        assert_eq!(world.set_up(&seen), before);
    }
}

#[test]
fn also_when_the_damage_took_several_runs() {
    needs!("git");
    let world = checkout(TIERS[0], "git commit -q --allow-empty -m second");
    for step in ["reset -q --hard HEAD~", "reflog expire --expire=now --all", "gc -q --prune=now"] {
        world.sh(GIT, &format!("git {step}")).ok();
    }
    restore(&world, "/usr/bin");
    assert_eq!(world.set_up("git log --format=%s"), "second\nfirst");
}

#[test]
fn so_it_does_with_reftables() {
    let Some(path) =
        has_reftables().or_else(|| common::available(false, "git 2.45 or later").then_some(""))
    else {
        return;
    };
    let newer = |script: &str| format!("PATH={path}:$PATH; {script}");
    let world = checkout(
        TIERS[0],
        &newer(&format!(
            "rm -rf .git; git init -q --ref-format=reftable; git add .; git commit -qm first; {HISTORY}"
        )),
    );
    let before = world.set_up(&newer(SEEN));
    world.sh(GIT, &newer(WRECK)).ok();
    restore(&world, path);
    assert_eq!(world.set_up(&newer(SEEN)), before);
    let replace = newer("git replace HEAD topic");
    world.sh(GIT, &replace).failed_with("not an ordinary ref");
    world.set_up(&replace);
}

#[test]
fn and_after_a_stage_is_applied() {
    needs!("git");
    let world = checkout(TIERS[0], HISTORY);
    let before = world.set_up(SEEN);
    world.sh(&["-p", "git", "--stage", "../review"], WRECK).ok();
    Ran::of(&mut world.stockade(&["changes", "apply", "../review"])).ok();
    assert_ne!(world.set_up(SEEN), before);
    restore(&world, "/usr/bin");
    assert_eq!(world.set_up(SEEN), before);
}

#[test]
fn an_object_cannot_be_made_to_hold_something_else() {
    needs!("git");
    let forge = "set -e; at() { echo .git/objects/$(echo $1 | sed 's,..,&/,'); }; old=$(at $(git rev-parse :file))
        cat $(at $(echo forged | git hash-object -w --stdin)) > .git/objects/tmp; rm -f $old; mv .git/objects/tmp $old";
    let control = checkout(TIERS[0], forge);
    assert_eq!(control.set_up("git cat-file blob :file"), "forged");
    for world in TIERS.map(|host| checkout(host, "")) {
        world.sh(GIT, forge).failed_with("is not what its name says");
        restore(&world, "/usr/bin");
        assert_eq!(world.set_up("git cat-file blob :file"), "1");
    }
}

#[test]
fn nor_can_a_pack() {
    needs!("git", "perl");
    // One object's pack, with an index that gives it another's name and has a true checksum.
    let forge = r#"set -e; new=$(echo forged | git hash-object -w --stdin)
        echo $new | git pack-objects -q --stdout > p-1.pack; git index-pack p-1.pack > /dev/null
        perl -MDigest::SHA=sha1 -0777 -ne '$id = pack "H*", "'$(git rev-parse :file)'"; substr($_, 1032, 20) = $id;
            substr($_, 8, 1024) = pack "N*", map { $_ >= ord $id ? 1 : 0 } 0..255; $_ = substr $_, 0, -20; print $_, sha1 $_' p-*.idx > idx
        cd .git/objects/pack; cat ../../../p-*.pack > tmp; mv tmp pack-a.pack; cat ../../../idx > tmp; mv tmp pack-a.idx"#;
    assert_eq!(checkout(TIERS[0], forge).set_up("git cat-file blob :file"), "forged");
    for world in TIERS.map(|host| checkout(host, "")) {
        world.sh(GIT, forge).failed_with("pack-a.idx was not replaced");
        assert_eq!(world.set_up("git cat-file blob :file"), "1");
    }
}
