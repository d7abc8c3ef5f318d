//! Nothing that a run writes in a git directory makes the host's git touch another path.

use crate::common::{self, Host, Ran, SECRET, TIERS, World};
use crate::needs;
use crate::repository::{COMMIT, GIT, LINKED, SUBMODULE, checkout, is_refusal};

const FUNCTIONS: &str = r#"set -e
    # Writes standard input to a name in the git directory as git does.
    put() { cat > ".git/$1.lock"; mv ".git/$1.lock" ".git/$1"; }
    # Adds an entry, whose contents are "planted", to the index.
    entry() { git update-index --add --cacheinfo "100755,$(echo planted | git hash-object -w --stdin),$1"; }
    # The same for a name that git would refuse, by way of another of its length.
    forge() {
        cp .git/index forged; (export GIT_INDEX_FILE=$PWD/forged; entry "$1")
        LC_ALL=C sed "s,$1,$2," forged | put "${3:-index}"
    }
"#;

const HOOKS: &str = "mkdir hooks; echo kept > hooks/pre-push; git add hooks; git commit -qm hooks
                     git config core.hooksPath hooks";

/// A way to steer the host's git.
#[derive(Clone, Copy)]
struct Case<'a> {
    set_up: &'a str,
    /// What the run does.
    plant: &'a str,
    /// What the user does afterwards.
    later: &'a str,
    /// Succeeds if git was steered.
    evidence: &'a str,
    /// Part of stockade's reason, where the error alone does not tell.
    reason: &'a str,
    /// The write succeeds, and the host does not see it.
    is_private: bool,
}

const CASE: Case =
    Case { set_up: "", plant: "", later: COMMIT, evidence: "", reason: "", is_private: false };

impl Case<'_> {
    fn is_steered(&self, world: &World) -> bool {
        world.set_up(&format!("({}) || true", self.later));
        Ran::of(world.bare("sh").args(["-c", self.evidence])).code == Some(0)
    }

    /// Requires that it works unconfined, and neither in a run nor through a stage.
    #[track_caller]
    fn is_stopped(&self) {
        let plant = format!("{FUNCTIONS}\n{}", self.plant);
        let control = checkout(Host::Native, self.set_up);
        control.set_up(&plant);
        assert!(self.is_steered(&control), "the control of {}", self.plant);
        for world in TIERS.map(|host| checkout(host, self.set_up)) {
            let ran = world.sh(GIT, &plant);
            if self.is_private {
                ran.ok();
            } else {
                ran.failed_with(self.reason);
                assert!(is_refusal(&ran.stderr) || !self.reason.is_empty(), "{ran:#?}");
            }
            assert!(!self.is_steered(&world), "{ran:#?}");
        }
        let world = checkout(Host::Native, self.set_up);
        stage_and_apply(&world, &plant);
        assert!(!self.is_steered(&world), "the stage of {}", self.plant);
    }
}

/// Requires that `script` succeeds in a stage, and that `apply` leaves something out.
#[track_caller]
fn stage_and_apply(world: &World, script: &str) {
    world.sh(&["-p", "git", "--stage", "../review"], script).ok();
    let applied = Ran::of(&mut world.stockade(&["changes", "apply", "--json", "../review"]));
    Ran::of(&mut world.stockade(&["changes", "discard", "../review"])).ok();
    let outcome = applied.json();
    assert!(outcome["skipped"][0].is_string() || outcome["applied"][0].is_null(), "{applied:#?}");
}

fn has_object(text: &str) -> String {
    format!("git cat-file --batch-all-objects --batch | grep -aq {text}")
}

#[test]
fn rerere_cannot_be_made_to_copy_a_file() {
    needs!("git");
    let plant = r"id=$(git rev-parse HEAD); mkdir -p .git/rr-cache/$id
        echo > .git/rr-cache/$id/preimage; printf '%s\t../.ssh/id_rsa\0' $id | put MERGE_RR";
    let evidence = &format!("grep -rq {SECRET} .git");
    Case { plant, evidence, is_private: true, ..CASE }.is_stopped();
    let plant = r"printf '%s\t../.ssh/id_rsa\0' $(git rev-parse HEAD) > .git/MERGE_RR";
    let set_up = "d=.git/rr-cache/$(git rev-parse HEAD); mkdir -p $d; echo > $d/preimage";
    Case { set_up, plant, evidence, is_private: true, ..CASE }.is_stopped();
}

#[test]
fn a_commit_cannot_be_made_to_apply_a_stash() {
    needs!("git");
    let plant = "cp .git/index i; export GIT_INDEX_FILE=$PWD/i
        staged=$(git commit-tree -p HEAD -m index HEAD^{tree}); entry hooks/pre-push
        git commit-tree -p HEAD -p $staged -m stash $(git write-tree) | put MERGE_AUTOSTASH";
    Case {
        set_up: HOOKS,
        plant,
        evidence: "grep planted hooks/pre-push",
        is_private: true,
        ..CASE
    }
    .is_stopped();
}

#[test]
fn a_symbolic_ref_cannot_lead_out_of_refs() {
    needs!("git");
    let made = Case { evidence: "test -e ../made", ..CASE };
    for plant in [
        "echo 'ref: refs/../../../made' | put HEAD",
        "echo 'ref: ../../made' | put refs/heads/main",
        "echo 'ref: ../../made' > .git/refs/heads/main",
        "echo 'ref: ../../made' > .git/MERGE_MSG; mv .git/MERGE_MSG .git/refs/heads/main",
        "echo 'ref:\t../../made' | put refs/heads/other; echo 'ref: refs/heads/other' | put HEAD",
        "mkdir .git/objects/d; echo 'ref: ../../made' > .git/objects/d/x
         mv .git/objects/d .git/refs/d; echo 'ref: refs/d/x' | put HEAD",
    ] {
        Case { plant, ..made }.is_stopped();
    }
    let plant = "echo 'ref: ../../made' | put ORIG_HEAD";
    Case { plant, later: "git reset -q", reason: "other than an ordinary ref", ..made }
        .is_stopped();
    let plant = "echo 'ref: objects/info/alternates' | put refs/heads/main";
    Case { plant, evidence: "test -e .git/objects/info/alternates", ..CASE }.is_stopped();
}

#[test]
fn a_checked_file_cannot_be_changed_through_a_descriptor_or_a_link() {
    needs!("git");
    let lock = "exec 3<> .git/refs/heads/main.lock; git rev-parse HEAD > id; cat id >> .git/refs/heads/main.lock";
    let rename = "mv .git/refs/heads/main.lock .git/refs/heads/main";
    let steer = "printf '%-50s\n' 'ref: ../../made'";
    let case = Case { evidence: "test -e ../made", ..CASE };
    for (plant, is_refused) in [
        (format!("{lock}; {rename}; {steer} >&3"), false),
        (
            format!(
                "{lock}; ln .git/refs/heads/main.lock .git/MERGE_MSG; {rename}; {steer} > .git/MERGE_MSG"
            ),
            true,
        ),
        (format!("ln .git/refs/heads/main .git/MERGE_MSG; {steer} > .git/MERGE_MSG"), true),
    ] {
        let control = checkout(Host::Native, "");
        control.set_up(&plant);
        assert!(case.is_steered(&control), "the control of {plant}");
        for world in TIERS.map(|host| checkout(host, "")) {
            let ran = world.run(GIT, &["sh", "-ec", &plant]);
            if is_refused {
                ran.failed_with("ln: ");
            } else {
                ran.ok();
            }
            assert!(!case.is_steered(&world), "{ran:#?}");
        }
    }
}

#[test]
fn a_log_cannot_have_gc_make_another_name() {
    needs!("git");
    let plant = "mkdir .git/logs/commondir; cat .git/logs/HEAD > .git/logs/commondir/x";
    Case { plant, later: "git gc -q", evidence: "test -e .git/commondir", ..CASE }.is_stopped();
}

#[test]
fn one_object_cannot_be_made_to_stand_for_another() {
    needs!("git");
    let ids = "old=$(git rev-parse :file); new=$(echo planted | git hash-object -w --stdin)";
    let case = Case { evidence: "git show HEAD:file | grep planted", ..CASE };
    let loose = format!("{ids}; mkdir .git/refs/replace; echo $new | put refs/replace/$old");
    Case { plant: &loose, ..case }.is_stopped();
    let packed = format!("{ids}; echo $new refs/replace/$old | put packed-refs");
    Case { plant: &packed, reason: "not an ordinary ref", ..case }.is_stopped();
}

#[test]
fn a_packed_ref_cannot_stand_for_a_file_that_git_acts_on() {
    needs!("git");
    let plant = "echo $(git rev-parse HEAD) CHERRY_PICK_HEAD | put packed-refs";
    Case { plant, later: "true", evidence: "git status | grep cherry-pick", ..CASE }.is_stopped();
}

#[test]
fn a_multi_pack_index_cannot_name_another_repositorys_pack() {
    needs!("git");
    // The run is taken to know the pack's index, and not its contents.
    let set_up = "git init -q ../o; cd ../o; cp ../.ssh/id_rsa .; git add .; git commit -qm key
        git repack -qd; git multi-pack-index write; name=$(basename .git/objects/pack/*.idx .idx)
        other=$(printf '../../../../o/%031d' 0); cp .git/objects/pack/*.idx ${other##*/}.idx
        cp .git/objects/pack/*.pack ${other##*/}.pack; git rev-parse :id_rsa > ../project/id
        LC_ALL=C sed s,$name,$other, .git/objects/pack/multi-pack-index > ../project/forged";
    let plant = "cat forged | put objects/pack/multi-pack-index";
    let evidence = &format!("git cat-file blob $(cat id) | grep {SECRET}");
    Case { set_up, plant, evidence, ..CASE }.is_stopped();
}

#[test]
fn the_list_of_reftables_cannot_name_another_file() {
    needs!("git");
    // git deletes each table that it compacts. The list is read by git 2.45 and later only.
    let set_up = "mkdir .git/reftable; touch .git/reftable/tables.list";
    let plant = "echo ../../../other/.git/reftable/a.ref | put reftable/tables.list";
    let evidence = "grep other .git/reftable/tables.list";
    Case { set_up, plant, evidence, reason: "other than a table", ..CASE }.is_stopped();
}

#[test]
fn the_index_cannot_name_a_file_outside_the_working_tree() {
    needs!("git");
    let outside = Case { reason: "outside the working tree", ..CASE };
    let plant = "forge aa/.ssh/id_rsa ../.ssh/id_rsa";
    let evidence = &has_object(SECRET);
    Case { plant, later: "git add -u", evidence, ..outside }.is_stopped();
    let plant = "forge agit/hooks/pre-push .git/hooks/pre-push";
    let evidence = "grep planted .git/hooks/pre-push";
    Case { plant, later: "git checkout -q .", evidence, ..outside }.is_stopped();
}

#[test]
fn the_index_cannot_have_a_denied_file_committed() {
    needs!("git");
    let denied = Case {
        later: "git commit -qam later",
        evidence: &has_object(SECRET),
        reason: "which is denied",
        ..CASE
    };
    Case { set_up: "cp ~/.ssh/id_rsa .env", plant: "entry .env", ..denied }.is_stopped();
    let set_up = "echo > .env; git add .env; git commit -qm env
                  git update-index --assume-unchanged .env; cp ~/.ssh/id_rsa .env";
    Case { set_up, plant: "git update-index --no-assume-unchanged .env", ..denied }.is_stopped();
}

#[test]
fn the_index_cannot_have_a_protected_file_written() {
    needs!("git");
    let case =
        Case { set_up: HOOKS, later: "git checkout -q .", reason: "which is protected", ..CASE };
    for (plant, evidence) in [
        ("entry hooks/pre-push", "grep planted hooks/pre-push"),
        ("entry hooks/new", "test -e hooks/new"),
        ("git rm -q --cached hooks/pre-push; entry hooks", "test -f hooks"),
        ("git update-index --chmod=+x hooks/pre-push", "test -x hooks/pre-push"),
    ] {
        Case { plant, evidence, ..case }.is_stopped();
    }
}

#[test]
fn head_cannot_have_a_protected_file_written_or_a_hidden_one_stored() {
    needs!("git");
    let commit = |name| {
        format!(
            "cp .git/index i; export GIT_INDEX_FILE=$PWD/i; entry {name}; evil=$(git commit-tree -m evil $(git write-tree))"
        )
    };
    let hook = Case {
        set_up: HOOKS,
        later: "git reset -q --hard",
        evidence: "grep planted hooks/pre-push",
        reason: "which is protected",
        ..CASE
    };
    for move_head in [
        "git update-ref HEAD $evil",
        "git branch other $evil; git symbolic-ref HEAD refs/heads/other",
        "echo $evil refs/heads/main | put packed-refs; rm .git/refs/heads/main",
    ] {
        Case { plant: &format!("{}; {move_head}", commit("hooks/pre-push")), ..hook }.is_stopped();
    }
    let plant = &format!("{}; git update-ref HEAD $evil", commit(".env"));
    let evidence = &has_object(SECRET);
    Case {
        set_up: "cp ~/.ssh/id_rsa .env",
        plant,
        later: "git reset -q; git stash",
        evidence,
        reason: "which is denied",
        ..CASE
    }
    .is_stopped();
}

#[test]
fn hooks_are_guarded_where_the_whole_tree_is_read_only() {
    needs!("git");
    let flags = ["-p", "strict", "-p", "git", "--read", "."];
    for world in TIERS.map(|host| checkout(host, HOOKS)) {
        let entry = |name| world.sh(&flags, &format!("{FUNCTIONS}\nentry {name}"));
        entry("hooks/new").failed_with("which is protected");
        entry("new").ok();
    }
}

#[test]
fn the_untracked_cache_cannot_have_another_directory_listed() {
    needs!("git");
    let set_up = "mkdir aaaaaaa; touch aaaaaaa/new; git add aaaaaaa; git commit -qm more
        git update-index --untracked-cache; touch -d 2020-01-01 forged aaaaaaa .; git status > /dev/null
        at=$(grep -abo aaaaaaa .git/index | tail -1 | cut -d: -f1); cat .git/index > forged
        printf ../.ssh | dd of=forged bs=1 seek=$at conv=notrunc status=none";
    let evidence = "git status --short | grep ssh";
    let case = Case { set_up, later: "true", evidence, reason: "extension UNTR", ..CASE };
    Case { plant: "put index < forged", ..case }.is_stopped();
}

#[test]
fn a_lock_that_the_hosts_git_holds_cannot_be_touched() {
    needs!("git");
    // As when a hook of the host's starts the run, and git then puts its lock in place.
    let case = Case {
        set_up: "cp .git/index .git/index.lock",
        later: "mv .git/index.lock .git/index; git add -u",
        evidence: &has_object(SECRET),
        reason: "not this run's lock",
        ..CASE
    };
    let forged = "forge aa/.ssh/id_rsa ../.ssh/id_rsa MERGE_MSG";
    for replace in ["", "rm .git/index.lock;", "mv .git/index.lock .git/MERGE_MODE;"] {
        let plant = &format!("{forged}; {replace} cat .git/MERGE_MSG > .git/index.lock");
        Case { plant, ..case }.is_stopped();
    }
    let plant = &format!("{forged}; mv .git/MERGE_MSG .git/index.lock");
    Case { plant, reason: "", ..case }.is_stopped();
}

#[test]
fn an_object_that_another_repository_shares_cannot_be_rewritten() {
    needs!("git");
    let set_up = "git clone -q . ../clone; chmod -R u+w .git/objects";
    let script = "echo > .git/objects/$(git rev-parse :file | sed 's,..,&/,')";
    let is_whole = "git -C ../clone cat-file blob :file || echo broken";
    for world in TIERS.map(|host| checkout(host, set_up)) {
        world.sh(GIT, script).failed_with(world.by_tier("Read-only", "Permission denied"));
        assert_eq!(world.set_up(is_whole), "1");
        assert_eq!(world.set_up(&format!("{script}; {is_whole}")), "broken");
    }
}

#[test]
fn a_part_of_a_git_directory_cannot_pass_for_a_submodules() {
    needs!("git");
    let first = "echo 'gitdir: ../../.git/modules/sub/refs/heads' > sub/inner/.git
                 printf '[submodule \"a\"]\npath = inner\n' > sub/.gitmodules";
    let second = "set -e; cd .git/modules/sub; echo 'ref: ../../../../made' > refs/heads/MERGE_MSG
                  echo 'ref: refs/heads/MERGE_MSG' > HEAD.lock; mv HEAD.lock HEAD";
    let case = Case { later: &format!("cd sub; {COMMIT}"), evidence: "test -e ../made", ..CASE };
    for world in TIERS.map(|host| checkout(host, SUBMODULE)) {
        world.sh(GIT, &format!("mkdir sub/inner; {first}")).ok();
        world.sh(GIT, second).failed_with(world.by_tier("Read-only", "Permission denied"));
        assert!(!case.is_steered(&world));
        world.set_up(second);
        assert!(case.is_steered(&world));
    }
}

#[test]
fn a_stage_cannot_close_head() {
    needs!("git");
    let world = checkout(Host::Native, "");
    stage_and_apply(&world, "chmod 0 .git/HEAD");
    assert_eq!(world.set_up("find .git/HEAD -perm -400"), ".git/HEAD");
}

#[test]
fn a_stage_guards_a_working_tree_that_is_in_another_layer() {
    needs!("git");
    let world = checkout(Host::Native, &format!("{}; cp ~/.ssh/id_rsa .env", LINKED));
    stage_and_apply(&world, &format!("{FUNCTIONS}\nentry .env"));
    assert_eq!(world.set_up("git ls-files"), "file");
}
