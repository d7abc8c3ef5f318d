//! Nothing that one run leaves behind widens the next.

use crate::common::{self, Ran, SECRET, STOCKADE, World, text};
use crate::hosts::{is_write_denial, read_only, worlds};

#[test]
fn forged_git_pointers_do_not_show_the_directory_above() {
    let mut world = World::new();
    world.file(".env", SECRET);
    let forge = r#"mkdir -p sub worktrees/x objects; echo "gitdir: $PWD/worktrees/x" > sub/.git; echo "$PWD/sub/.git" > worktrees/x/gitdir"#;
    world.sh(&["--without", "protect"], forge).ok();
    world.project.push("sub");
    world.denies(&[], &["read", "../.env"], "EACCES");
}

#[test]
fn a_run_cannot_change_what_governs_the_next() {
    for world in worlds() {
        world.file("conf/policy.toml", "");
        let (flags, error) = (["-p", "conf/policy.toml", "--audit", "log"], read_only(&world));
        for own in ["conf/policy.toml", "log"] {
            world.denies(&flags, &["write", own], error);
        }
        world.denies(&flags, &["rename", "conf", "moved"], world.by_tier("EBUSY", "EACCES"));
        let binary = world.project.join("stockade");
        std::fs::copy(STOCKADE, &binary).unwrap();
        let mut command = world.bare(&binary);
        common::locks::pretend(world.host, &mut command);
        command.args([
            "run",
            "--report",
            "report",
            "--",
            "sh",
            "-c",
            "./stockade probe write report; ./stockade probe remove stockade",
        ]);
        // Another test's child may still hold the copy open for writing.
        let mut ran = None;
        common::eventually("the copy to be runnable", || {
            command.output().map(|it| ran = Some(Ran::from(it))).is_ok()
        });
        assert_eq!(
            ran.unwrap().stdout,
            format!(
                "stockade-probe: {error}\nstockade-probe: {}\n",
                world.by_tier("EBUSY", "EACCES")
            )
        );
    }
    let world = World::new();
    world.denies(&["--write", "~"], &["write", "../.config/stockade/next.toml"], read_only(&world));
}

#[test]
fn a_link_left_by_one_run_does_not_widen_the_next() {
    for world in worlds() {
        world.file("../../outside/file", SECRET);
        world.file(".git/hooks/keep", "");
        world
            .sh(
                &[],
                &format!(
                    "ln -s {} data && ln -s .git/hooks hooks && ln -s {0}/file report",
                    world.outside.display()
                ),
            )
            .ok();
        for flag in ["--read", "--write", "--cwd"] {
            let ran = world.run(&[flag, "data"], &["true"]);
            ran.refused(125, "a link that a run could have made");
        }
        let ran = world.sh(&["--write", "hooks/keep"], "echo x > hooks/keep");
        assert!(ran.report["status"] == "exited" && is_write_denial(&ran.stderr), "{ran:#?}");
        Ran::of(&mut world.stockade(&["run", "--report", "report", "true"]))
            .refused(125, "a link that a run could have made");
        assert_eq!(
            world.run(&["--read", text(&world.outside)], &["cat", "data/file"]).ok(),
            SECRET
        );
    }
}
