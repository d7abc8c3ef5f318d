//! Started in a tracked subdirectory, a run can read the rest of the checkout.

use crate::common::{self, Ran, SECRET, TIERS, World};
use crate::needs;
use crate::running::{STAND_IN, world_with_git};

const MONOREPO: &str =
    "git init -q; mkdir -p packages/web untracked; echo top > README; touch packages/web/a
    git add .; git commit -qm first";

fn from(world: &World, dir: &str, flags: &[&str], script: &str) -> Ran {
    let (mut command, report) = world.command(flags, &["sh", "-c", script]);
    Ran::of(command.current_dir(world.project.join(dir))).with_report(&report)
}

#[test]
fn the_rest_of_the_checkout_is_read_only_and_masked() {
    needs!("git");
    for world in TIERS.map(|host| world_with_git(host, MONOREPO)) {
        world.file(".env", SECRET);
        let web = |flags: &[&str], script| from(&world, "packages/web", flags, script);
        assert_eq!(web(&[], "cat ../../README; git log --format=%s; touch b").ok(), "top\nfirst");
        assert!(web(&[], "cat ../../.env").ok().starts_with(STAND_IN));
        let refused = web(&[], "touch ../../new");
        refused.failed_with(world.by_tier("Read-only", "Permission denied"));
        refused.failed_with("--write ../..");
        let wide = ["--write", "../.."];
        assert!(web(&wide, "touch ../../new && cat ../../.env").ok().starts_with(STAND_IN));
        web(&wide, "touch ../../.git/hooks/pre-commit")
            .failed_with(world.by_tier("Read-only", "Permission denied"));
    }
}

#[test]
fn it_is_not_shown_unless_a_person_is_at_work_in_a_tracked_directory() {
    needs!("git");
    for world in TIERS.map(|host| world_with_git(host, MONOREPO)) {
        let hidden = world.by_tier("No such file", "Permission denied");
        from(&world, "untracked", &[], "cat ../README").failed_with(hidden);
        for flags in [&["--no-checkout"][..], &["-p", "strict"]] {
            from(&world, "packages/web", flags, "cat ../../README").failed_with(hidden);
        }
        world.set_up(
            "cd; git init -q; echo private > notes; mkdir dots; touch dots/a; git add dots",
        );
        from(&world, "../dots", &[], "cat ../notes").failed_with(hidden);
    }
}

#[test]
fn the_library_and_the_server_see_only_their_directory() {
    needs!("git");
    let set_up = "git init -q; mkdir web; echo top > README; touch web/a; git add .";
    common::in_own_process("the_library_and_the_server_see_only", set_up, |_| {
        let mut sandbox = stockade::Sandbox::new();
        let output = sandbox.current_dir("web").command("cat").arg("../README").output();
        assert_eq!((output.report.exit_code, &*output.stdout), (Some(1), &b""[..]));
        assert_eq!(sandbox.read("..").command("cat").arg("../README").output().stdout, b"top\n");
    });
}
