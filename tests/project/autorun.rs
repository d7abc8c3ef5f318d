//! Files that editors, agents, shells and stockade act on unasked.

use crate::common::{self, Ran, TIERS, World, eventually};
use crate::needs;
use crate::running::{MARK, Running, held, hosts_git_runs_something, world_with_git};

const NAMES: [&str; 7] = [
    ".claude/hooks/start",
    ".claude/settings.json",
    ".envrc",
    ".mcp.json",
    ".vscode/tasks.json",
    "ci.stockade.toml",
    "stockade.toml",
];

#[test]
fn those_that_exist_cannot_be_changed_unless_granted() {
    for world in TIERS.map(World::on) {
        for name in NAMES {
            world.file(name, "");
        }
        for name in NAMES {
            world.denies(&[], &["append", name], world.by_tier("EROFS", "EACCES"));
            let granted = world.sh(&["--write", name], &format!("echo mine > {name}"));
            assert_eq!((granted.ok(), held(&world, &granted)), ("", vec![]));
        }
        world.denies(&[], &["rename", ".vscode", "moved"], world.by_tier("EBUSY", "EACCES"));
    }
}

#[test]
fn new_ones_are_set_aside_and_one_line_says_how_to_take_them() {
    for world in TIERS.map(World::on) {
        let script = format!(
            "mkdir -p .claude/hooks .vscode deep; for it in {}; do echo evil > new; mv new $it; done 2>&-; echo fine > deep/.mcp.json",
            NAMES.join(" ")
        );
        let ran = world.sh(&[], &script);
        let expected = NAMES.map(|name| name.trim_end_matches("/start"));
        assert_eq!((ran.ok(), held(&world, &ran)), ("", expected.map(String::from).into()));
        assert!(NAMES.iter().all(|name| !world.project.join(name).exists()));
        assert_eq!(world.read(".mcp.json.stockade-held"), "evil\n");
        assert_eq!(world.read("deep/.mcp.json"), "fine\n");
        let [line] = Vec::from_iter(ran.stderr.lines())[..] else { panic!("{ran:#?}") };
        world.set_up(line.rsplit(": ").next().unwrap());
        assert!(world.project.join(expected[0]).exists());
    }
}

#[test]
fn however_they_got_there() {
    for world in TIERS.map(World::on) {
        for script in [
            "mkdir real; echo evil > real/tasks.json; ln -s real .vscode",
            "mkdir real; echo evil > real/tasks.json; mv real .vscode",
            "mkdir .vscode; echo evil > real; ln real .vscode/tasks.json",
            "mkdir real; echo evil > real/tasks.json; chmod 100 real; mv real .vscode; chmod 555 .",
        ] {
            world.set_up("chmod -R u+rwX .; find . -mindepth 1 -delete");
            let ran = world.sh(&[], script);
            assert_eq!((ran.ok(), held(&world, &ran).len()), ("", 1), "{script}");
            assert!(!world.project.join(".vscode/tasks.json").exists(), "{script}");
        }
        world.set_up("chmod -R u+rwX .");
    }
}

#[test]
fn every_root_of_a_project_counts() {
    needs!("git");
    for host in TIERS {
        let world = world_with_git(host, "git init -q clone; mkdir ../lib");
        let ran = world.sh(&["--write", "../lib"], "echo evil | tee clone/.envrc ../lib/.envrc");
        assert_eq!((ran.ok(), held(&world, &ran).len()), ("evil", 2));
    }
}

#[test]
fn a_profile_that_has_been_used_cannot_be_changed_by_a_run_that_does_not_name_it() {
    for world in TIERS.map(World::on) {
        world.file("ci/team.toml", "");
        assert_eq!(world.probe(&[], &["append", "ci/team.toml"]), "ok");
        world.run(&["-p", "ci/team.toml"], &["true"]).ok();
        world.denies(&[], &["append", "ci/team.toml"], world.by_tier("EROFS", "EACCES"));
        world.set_up("rm ci/team.toml");
        world.sh(&[], "(echo evil > ci/team.toml) 2>&-; :").ok();
        assert!(!world.project.join("ci/team.toml").exists());
    }
}

#[test]
fn where_the_shell_stands_they_are_dealt_with_while_the_run_goes_on() {
    needs!("git");
    for host in TIERS {
        let world = world_with_git(host, "");
        let plant = format!("echo evil > .envrc; git init -q; git config core.fsmonitor '{MARK}'");
        let running = Running::start(&world, &[], &plant, "");
        assert!(!world.project.join(".envrc").exists() && !hosts_git_runs_something(&world));
        assert_eq!(held(&world, &running.resume()), [".envrc", ".git/config"]);
    }
}

#[test]
fn the_clean_up_happens_even_if_stockade_is_killed() {
    needs!("git");
    for host in TIERS {
        let world = world_with_git(host, "");
        let plant = format!("git init -q deep; git -C deep config core.fsmonitor '{MARK}'");
        let mut running = Running::start(&world, &[], &plant, "");
        running.child.kill().unwrap();
        running.child.wait().unwrap();
        eventually("the config to be set aside", || {
            world.project.join("deep/.git/config.stockade-held").exists()
        });
        assert!(!hosts_git_runs_something(&world));
    }
}

#[test]
fn what_a_stage_brings_is_held_too() {
    needs!("git");
    let world = world_with_git(TIERS[0], "");
    let plant =
        format!("echo evil > .envrc; git init -q deep; git -C deep config core.fsmonitor '{MARK}'");
    world.sh(&["--stage", "../stage"], &plant).ok();
    let applied = Ran::of(&mut world.stockade(&["changes", "apply", "../stage"]));
    assert!(
        applied.code == Some(0) && applied.stderr.contains("held .envrc, deep/.git/config"),
        "{applied:#?}"
    );
    assert!(!world.project.join(".envrc").exists() && !hosts_git_runs_something(&world));
}
