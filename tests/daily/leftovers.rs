//! Nothing that a run leaves in scratch is lost in silence.

use crate::common::{self, Ran, TIERS, World, text};
use crate::needs;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

fn kept(ran: &Ran, path: impl AsRef<Path>) -> PathBuf {
    let dir = ran.report["leftovers"].as_str().unwrap_or_else(|| panic!("{ran:#?}"));
    Path::new(dir).join(path.as_ref().strip_prefix("/").unwrap())
}

#[test]
fn a_file_that_is_moved_to_scratch_is_kept_out_of_reach() {
    for world in TIERS.map(World::on) {
        world.file("keep.txt", "precious");
        let ran = world.sh(&[], "mv keep.txt ${TMPDIR:-/tmp}/");
        let copy = kept(&ran, "/tmp/keep.txt");
        assert_eq!(world.read(&copy), "precious");
        assert!(
            ran.stderr.lines().count() == 1 && ran.stderr.contains("/tmp/keep.txt"),
            "{ran:#?}"
        );
        world.denies(&["--read", "~"], &["read", text(&copy)], "EACCES");
        assert!(Ran::of(&mut world.stockade(&["leftovers"])).ok().contains("/tmp/keep.txt"));
        Ran::of(&mut world.stockade(&["leftovers", "--clear"])).ok();
        assert!(!copy.exists());
    }
}

#[test]
fn so_is_what_a_run_leaves_when_it_is_ended() {
    for world in TIERS.map(World::on) {
        let script = "mkdir -p ~/out/shut; echo result > ~/out/shut/f; chmod 0 ~/out/shut/f ~/out/shut; sleep 30";
        let ran = world.sh(&["--timeout", "2s"], script);
        assert_eq!(
            (ran.code, &*world.read(kept(&ran, world.home.join("out/shut/f")))),
            (Some(124), "result\n")
        );
    }
}

#[test]
fn caches_are_not_kept_and_stray_files_are_not_named() {
    for world in TIERS.map(World::on) {
        let ran = world.sh(
            &[],
            "mkdir -p ~/.cache/pip ~/.npm/_logs; echo | tee ~/.cache/pip/a ~/.npm/_logs/b",
        );
        assert!(ran.report["leftovers"].is_null() && ran.stderr.is_empty(), "{ran:#?}");
        let ran = world.sh(&[], "echo > $(mktemp)");
        assert!(ran.report["leftovers"].is_string() && ran.stderr.is_empty(), "{ran:#?}");
        let venv = "d=~/.cache/pypoetry/virtualenvs/p; mkdir -p $d; echo > $d/pyvenv.cfg";
        assert!(world.sh(&[], venv).stderr.contains("--home project keeps it"));
        assert!(world.sh(&["-p", "strict"], "echo > ~/f").report["leftovers"].is_null());
    }
}

#[test]
fn there_is_a_bound_on_size_and_age() {
    let world = World::new();
    let store = world.home.join(".local/state/stockade/leftovers");
    for name in ["2001-01-01T00.00.00Z_4096_a", "2999-01-01T00.00.00Z_5000000000_b"] {
        common::write(&store.join(name).join("tmp/f"), "");
    }
    let ran = world.sh(&[], "truncate -s 2G /tmp/huge; echo > /tmp/small");
    assert!(
        ran.stderr.contains("/tmp/huge was not kept") && kept(&ran, "/tmp/small").exists(),
        "{ran:#?}"
    );
    assert_eq!(store.read_dir().unwrap().count(), 1);
}

#[test]
fn no_link_is_followed_and_no_hook_is_left_live() {
    needs!("git");
    for world in TIERS.map(World::on) {
        let script = format!(
            "cd ${{TMPDIR:-/tmp}}; ln -s {} link; git init -q r; git -C r config core.fsmonitor 'touch ran; false'",
            text(world.key.parent().unwrap())
        );
        let ran = world.sh(&[], &script);
        assert!(kept(&ran, "/tmp/link").is_symlink());
        assert!(!world.read(kept(&ran, "/tmp/r/.git/config")).contains("fsmonitor"));
    }
}

#[test]
fn the_directories_above_a_workspace_are_not_scratch() {
    for world in TIERS.map(World::on) {
        world.set_up("mkdir -p ../../outside/ws/data ~/src/ws/data");
        for workspace in [world.outside.join("ws"), world.home.join("src/ws")] {
            let ran = world.sh(&["--cwd", text(&workspace)], "mv data ../data");
            ran.failed_with(world.by_tier("Read-only file system", "Permission denied"));
            world.set_up(&format!("cd {}; mv data ../data", text(&workspace)));
        }
    }
}

#[test]
fn what_is_written_to_a_file_that_the_host_has_replaced_is_kept() {
    for world in TIERS.map(World::on) {
        let state = world.file("../state.json", "old\n");
        let script = "exec 3>> ~/state.json; echo; read line; sleep 0.05; echo mine >&3";
        let (mut command, report) =
            world.command(&["--write", "~/state.json"], &["sh", "-c", script]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        std::io::BufReader::new(child.stdout.take().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        world.set_up("echo new > ~/next; mv ~/next ~/state.json");
        child.stdin.take().unwrap().write_all(b"\n").unwrap();
        let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
        assert!(ran.code == Some(125) && ran.stderr.contains("the host replaced"), "{ran:#?}");
        assert_eq!(world.read(kept(&ran, &state)), "old\nmine\n");
        world.sh(&["--write", "~/state.json"], "echo more >> ~/state.json").ok();
        assert_eq!(world.read(&state), "new\nmore\n");
    }
}

#[test]
fn a_file_that_is_moved_into_a_cache_is_kept_too() {
    for world in TIERS.map(World::on) {
        for cache in ["~/.cache", "/dev/shm"] {
            world.set_up("mkdir data; echo mine > data/f; touch -d 2001-01-01 data data/f");
            let ran = world.sh(&[], &format!("mv data {cache}/"));
            assert!(ran.stderr.contains("there is a copy"), "{ran:#?}");
            let dir = ran.report["leftovers"].as_str().unwrap();
            assert_eq!(world.set_up(&format!("cat $(find {dir} -name f)")), "mine");
        }
    }
}

#[test]
fn a_file_that_is_moved_into_a_kept_home_is_named() {
    for world in TIERS.map(World::on) {
        world.file("notes", "mine");
        let ran = world.sh(&["--home", "project"], "mv notes ~/notes");
        let (_, place) = ran.stderr.trim_end().split_once("it is at ").unwrap();
        assert_eq!(world.set_up(&format!("cat {place}")), "mine");
    }
}

#[test]
fn the_first_ones_are_kept_when_the_home_is_granted() {
    let world = World::new();
    let ran = world.sh(&["--write", "~"], "echo x > /tmp/f");
    ran.ok();
    assert!(kept(&ran, "/tmp/f").exists());
}
