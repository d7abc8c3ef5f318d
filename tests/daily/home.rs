//! A run's own home.

use crate::common::{self, Host, Ran, SECRET, SYSTEM_PATH, TIERS, World, text};
use std::io::BufRead;
use std::process::Stdio;

const KEPT: &[&str] = &["--home", "project"];

fn home_path(world: &World, name: &[&str]) -> std::path::PathBuf {
    Ran::of(world.stockade(&["home", "path"]).args(name)).ok().into()
}

#[test]
fn by_default_it_is_writable_fresh_and_private() {
    for world in TIERS.map(World::on) {
        world.set_up("echo host > ~/.bashrc; mkdir ~/data; echo granted > ~/data/file");
        let script = "test ! -e ~/.bashrc && test ! -e ~/.config/a && mkdir -p ~/.config && echo 1 | tee ~/.bashrc ~/.config/a";
        world.sh(&[], script).ok();
        world.sh(&[], script).ok();
        assert_eq!(world.set_up("cat ~/.bashrc; ls -d ~/.config/a 2>&- || :"), "host");
        assert_eq!(world.sh(&["--read", "~/data"], "cat ~/data/file").ok(), "granted");
        let of_account =
            "test \"$(grep \"^[^:]*:x:$(id -u):\" /etc/passwd | cut -d: -f6)\" = \"$HOME\"";
        world.sh(&[], of_account).ok();
    }
}

#[test]
fn a_kept_home_lasts_and_is_the_projects_alone() {
    for world in TIERS.map(World::on) {
        world.set_up("mkdir ../other");
        world.sh(KEPT, "echo login > ~/.token").ok();
        assert_eq!(world.sh(KEPT, "cat ~/.token").ok(), "login");
        assert!(!world.home.join(".token").exists());
        for flags in [&[][..], &["--home", "project", "--cwd", "../other"], &["--home", "shared"]] {
            world.sh(flags, "cat ~/.token").failed_with("No such file");
        }
        world.sh(&["--home", "shared"], "echo both > ~/note").ok();
        assert_eq!(world.sh(&["--home", "shared", "--cwd", "../other"], "cat ~/note").ok(), "both");

        let stored = home_path(&world, &[]).join(".token");
        world.denies(&["--read", "~"], &["read", text(&stored)], "EACCES");
        let listed = Ran::of(&mut world.stockade(&["home", "list"]));
        assert!(listed.ok().contains("shared") && listed.stdout.contains(text(&world.project)));
        Ran::of(&mut world.stockade(&["home", "clear"])).ok();
        world.sh(KEPT, "cat ~/.token").failed_with("No such file");
        assert!(home_path(&world, &["shared"]).join("note").exists());
    }
}

#[test]
fn what_is_installed_in_it_runs_beside_the_hosts_tools() {
    for world in TIERS.map(World::on) {
        world.script("../.local/bin/hosts", "#!/bin/sh\necho host");
        let run = |argv: &[&str]| {
            let (mut command, report) = world.command(KEPT, argv);
            let path = format!("{}/.local/bin:{SYSTEM_PATH}", text(&world.home));
            Ran::of(command.env("PATH", path)).with_report(&report)
        };
        run(&[
            "sh",
            "-c",
            "printf '#!/bin/sh\\necho own' > ~/.local/bin/own; chmod +x ~/.local/bin/own",
        ])
        .ok();
        assert_eq!(run(&["own"]).ok(), "own");
        assert_eq!(run(&["sh", "-c", "own; hosts"]).ok(), "own\nhost");
        let refusal = world.by_tier("Read-only file system", "Permission denied");
        run(&["sh", "-c", "echo >> ~/.local/bin/hosts"]).failed_with(refusal);
        assert!(!world.home.join(".local/bin/own").exists());
    }
}

#[test]
fn it_has_its_own_stores_once_it_can_download() {
    for world in TIERS.map(World::on) {
        common::write(&world.home.join(".cargo/registry/entry"), "host");
        assert_eq!(world.sh(KEPT, "cat ~/.cargo/registry/entry").ok(), "host");
        let fetch = "cd ${CARGO_HOME:-~/.cargo} 2>&- || mkdir -p ~/.cargo; mkdir -p ~/.cargo/registry; echo own > ~/.cargo/registry/entry";
        world.sh(&["--home", "project", "--allow-host", "example.com"], fetch).ok();
        assert_eq!(world.sh(KEPT, "cat ~/.cargo/registry/entry").ok(), "own");
        assert_eq!(world.read("../.cargo/registry/entry"), "host");
    }
}

#[test]
fn staged_and_strict_runs_read_it_and_never_change_it() {
    for world in TIERS.map(World::on) {
        world.sh(KEPT, "echo kept > ~/file").ok();
        let mut ways = vec![vec!["-p", "strict"]];
        ways.extend(world.has_namespaces().then(|| vec!["--stage", "../../review"]));
        for flags in ways {
            let script = "cat ~/file; echo changed > ~/file; echo > ~/new; rm -f ~/file";
            assert_eq!(world.sh(&[&flags, KEPT].concat(), script).stdout, "kept\n", "{flags:?}");
            assert_eq!(world.sh(KEPT, "cat ~/file; test ! -e ~/new").ok(), "kept");
        }
    }
}

#[test]
fn a_ceiling_must_allow_one() {
    let world = World::new();
    world.file("../allows.toml", "filesystem.home = 'project'");
    world
        .sh(&["--ceiling", "workspace", "--home", "project"], "true")
        .refused(125, "filesystem.home");
    world
        .sh(&["--ceiling", "../allows.toml", "--home", "other"], "true")
        .refused(125, "filesystem.home");
    world.sh(&["--ceiling", "../allows.toml", "--home", "project"], "true").ok();
}

#[test]
fn a_link_that_a_run_leaves_in_it_leads_nowhere() {
    for world in TIERS.map(World::on) {
        let plant = format!(
            "ln -s {0} ~/.config; ln -s {1} ~/.npmrc; ln -s {0} ~/data",
            text(&world.outside),
            text(&world.key)
        );
        world.sh(KEPT, &plant).ok();
        world.set_up("mkdir -p ~/.config/pip ~/data; echo index | tee ~/.config/pip/pip.conf ~/.npmrc ~/data/f");
        let flags = ["--home", "project", "--read", "~/data"];
        assert_eq!(
            world.sh(&flags, "cat ~/.config/pip/pip.conf ~/.npmrc ~/data/f").ok(),
            "index\nindex\nindex"
        );
        assert_eq!(world.set_up("ls -A ../../outside; cat ~/.ssh/id_rsa"), SECRET);
        // What was put there for one run's grants is gone in the next.
        world.sh(KEPT, "test ! -e ~/data").ok();
    }
}

#[test]
fn one_that_is_in_use_is_not_cleared_and_bad_names_are_refused() {
    let world = World::on(Host::Native);
    let (mut command, _) = world.command(KEPT, &["sh", "-c", "echo; read line"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    Ran::of(&mut world.stockade(&["home", "clear"])).refused(125, "a run is using it");
    drop(child.stdin.take());
    child.wait().unwrap();
    for name in ["../x", "", ".", "a b"] {
        world.sh(&["--home", name], "true").refused(125, "is not a home");
    }
    world
        .sh(&["--home", "project", "--read", "~"], "true")
        .refused(125, "cannot be the run's home");
}

#[test]
fn tools_in_the_hosts_cache_can_be_used_and_not_changed() {
    for world in TIERS.map(World::on) {
        for (cache, moved) in [(".cache", false), ("elsewhere", true)] {
            let tool = world.script(
                format!("../{cache}/ms-playwright/chromium-1/chrome"),
                "#!/bin/sh\necho browser",
            );
            common::write(&world.home.join(cache).join("mail/inbox"), SECRET);
            let script = "~/.cache/ms-playwright/chromium-1/chrome; test ! -e ~/.cache/mail && echo >> ~/.cache/ms-playwright/chromium-1/chrome";
            let (mut command, report) = world.command(&[], &["sh", "-c", script]);
            command.envs(moved.then(|| ("XDG_CACHE_HOME", world.home.join(cache))));
            let ran = Ran::of(&mut command).with_report(&report);
            assert_eq!(ran.stdout, "browser\n", "{ran:#?}");
            ran.failed_with(world.by_tier("Read-only file system", "Permission denied"));
            assert_eq!(world.read(tool), "#!/bin/sh\necho browser");
        }
    }
}

#[test]
fn a_grant_cannot_be_moved_away_from_its_covers() {
    let world = World::new();
    world.set_up("mkdir -p ~/.config/app/data");
    let flags = ["--read", "~/.config/app/data"];
    for dir in [".config", ".config/app"] {
        let (from, to) = (world.home.join(dir), world.home.join(format!("{dir}-moved")));
        assert_eq!(world.probe(&flags, &["rename", text(&from), text(&to)]), "EBUSY");
    }
    world.set_up("mv ~/.config ~/.config-moved");
}
