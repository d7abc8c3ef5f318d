//! A stage on a full filesystem, or at something that is no directory.

use crate::common::{self, Ran, STOCKADE};
use crate::needs;
use crate::staged::{FILES, Staged, tree};

/// Runs `script` with the stage `$stage` on a small tmpfs, after a run that has filled it.
/// `$s` is stockade.
fn when_full(it: &Staged, options: &str, fill: &str, script: &str) -> Ran {
    let script = format!(
        "s=$0; mkdir ../small; mount -t tmpfs -o {options} none ../small; stage=$HOME/small/review
        if $s run --stage $stage -- sh -ec 'echo new > a; rm -r d; {fill}'; then exit 9; fi
        {script}"
    );
    let ran = Ran::of(it.bare("unshare").args(["-rm", "sh", "-ec", &script, STOCKADE]));
    assert!(ran.stderr.contains("No space left on device"), "{ran:#?}");
    ran
}

/// Out of blocks, and out of inodes.
const FULL: [(&str, &str); 2] = [
    ("size=1m", "cat /dev/zero > fill"),
    ("nr_inodes=64", "mkdir fill; for i in $(seq 99); do : > fill/$i; done"),
];

/// Takes what the end of the run has freed.
const TOP_UP: &str = "for i in $(seq 99); do head -c 64K /dev/zero > ../small/$i || true; done";

#[test]
fn a_full_stage_is_discarded() {
    needs!("unshare", "mount");
    for (options, fill) in FULL {
        let it = Staged::new(FILES);
        let before = tree(&it.project);
        let script = format!("{TOP_UP}; $s changes discard $stage; test ! -e $stage");
        when_full(&it, options, fill, &script).ok();
        assert_eq!(tree(&it.project), before);
    }
}

#[test]
fn a_full_stage_is_shown_and_applied() {
    needs!("unshare", "mount");
    for (options, fill) in FULL {
        let it = Staged::new(FILES);
        let script = format!(
            "{TOP_UP}; $s changes diff $stage; $s changes apply $stage a; $s changes apply $stage"
        );
        let ran = when_full(&it, options, fill, &script);
        assert!(ran.ok().contains("-old\n+new\n"), "{ran:#?}");
        assert_eq!(it.set_up("cat a; ls"), "new\na\nb\nfill");
    }
}

#[test]
fn a_full_stage_refuses_another_run_and_still_sees_conflicts() {
    needs!("unshare", "mount");
    let (it, (options, fill)) = (Staged::new(FILES), FULL[0]);
    let script = format!(
        "{TOP_UP} 2> /dev/null; $s run --stage $stage -- echo started 2>&1 || echo $?
        echo mine > a; $s changes apply $stage"
    );
    let ran = when_full(&it, options, fill, &script);
    assert!(ran.stdout.ends_with("No space left on device (os error 28)\n125\n"), "{ran:#?}");
    assert!(ran.code == Some(1) && ran.stderr.contains("conflict: a "), "{ran:#?}");
}

#[test]
fn an_apply_into_a_full_filesystem_fails_and_finishes_once_there_is_space() {
    needs!("unshare", "mount");
    let it = Staged::new("true");
    let script = "mount -t tmpfs -o size=1m none ../../outside; cd ../../outside; mkdir p; cd p
        echo old > a; $0 run --stage ../review -- sh -c 'mkdir n; echo new | tee a > n/b'
        cat /dev/zero > ../fill 2> /dev/null || $0 changes apply ../review 2>&1 || cat a
        rm ../fill; $0 changes apply ../review > /dev/null; cat a n/b";
    let ran = Ran::of(it.bare("unshare").args(["-rm", "sh", "-ec", script, STOCKADE]));
    assert!(ran.ok().ends_with("No space left on device (os error 28)\nold\nnew\nnew"), "{ran:#?}");
}

#[test]
fn only_a_directory_is_opened_as_a_stage() {
    let it = Staged::new("mkfifo ../pipe; : > ../file; mkdir ../odd; mkfifo ../odd/stage.json");
    for (place, error) in [
        ("../pipe", "Not a directory"),
        ("../pipe/below", "Not a directory"),
        ("../file", "Not a directory"),
        ("../odd", "not a stage"),
    ] {
        // A hang is a failure too.
        let refuses = |words: &[&str]| {
            Ran::of(it.bare("timeout").args(["-sKILL", "60", STOCKADE]).args(words))
                .refused(125, error)
        };
        for verb in ["diff", "apply", "discard"] {
            refuses(&["changes", verb, place]);
        }
        refuses(&["run", "--stage", place, "--", "true"]);
    }
}
