//! Denied paths cannot be read.

use crate::common::{self, Ran, SECRET, World};
use crate::hosts::{hidden, worlds};
use std::os::unix::fs::symlink;
use std::process::Stdio;

#[test]
fn a_denied_path_fails_to_open_and_never_reads_as_empty() {
    for world in worlds() {
        for name in [
            "data/secrets/key",
            "data/one.pem",
            "data/deep/two.pem",
            "data/secrets/public",
            "data/open",
        ] {
            world.file(format!("../../outside/{name}"), SECRET);
        }
        let path = |name: &str| format!("{}/data/{name}", world.outside.display());
        let (all, secrets, glob, public) =
            (path(""), path("secrets"), path("**/*.pem"), path("secrets/public"));
        let flags = ["--read", &all, "--deny", &secrets, "--deny", &glob, "--read", &public];
        for name in ["one.pem", "deep/two.pem"] {
            world.denies(&flags, &["read", &path(name)], "EACCES");
        }
        world.denies(&flags, &["read", &path("secrets/key")], hidden(&world));
        world.denies(&flags, &["list", &secrets], "EACCES");
        assert_eq!(
            [&public, &path("open")].map(|it| world.probe(&flags, &["read", it])),
            ["ok", "ok"]
        );
    }
}

#[test]
fn dot_env_is_hidden_or_nothing_runs() {
    for world in worlds() {
        world.file(".env", SECRET);
        if world.has_namespaces() {
            world.denies(&[], &["read", ".env"], "EACCES");
        } else {
            world.run(&[], &["cat", ".env"]).refused(125, "--without protect");
        }
        assert_eq!(world.run(&["--read", ".env"], &["cat", ".env"]).ok(), SECRET);
        let waived = world.run(&["--without", "protect"], &["cat", ".env"]);
        assert_eq!(
            (waived.ok(), &waived.report["waived"]),
            (SECRET, &serde_json::json!(["protect"]))
        );
    }
}

#[test]
fn a_dot_env_directory_is_denied_unless_it_is_a_python_environment() {
    let world = World::new();
    world.file(".env/file", SECRET);
    world.denies(&[], &["read", ".env/file"], "EACCES");
    world.file(".env/pyvenv.cfg", "");
    assert_eq!(world.probe(&[], &["read", ".env/file"]), "ok");
}

#[test]
fn a_run_is_ended_if_the_host_uncovers_a_denied_file() {
    let world = World::new();
    world.file(".env", "old");
    let (mut command, report) = world.command(&[], &["sh", "-c", "touch started; sleep 100"]);
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    common::eventually("the command to start", || world.project.join("started").exists());
    world.set_up("echo new > saved && mv saved .env");
    let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
    assert!(ran.code == Some(137) && ran.stderr.contains("the host replaced"), "{ran:?}");
    assert!(!ran.report["enforced"].to_string().contains("protect"));
}

#[test]
fn so_is_a_staged_run_if_the_file_is_outside_its_overlays() {
    let world = World::new();
    world.file("../data/key", "old");
    let flags = ["--stage", "../stage", "--read", "../data", "--deny", "../data/key"];
    let (mut command, report) = world.command(&flags, &["sh", "-c", "echo up; sleep 100"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0; 3]).unwrap();
    world.set_up("echo new > ../data/saved && mv ../data/saved ../data/key");
    let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
    assert!(ran.code == Some(137) && ran.stderr.contains("the host replaced"), "{ran:?}");
}

#[test]
fn a_denied_link_cannot_be_removed_to_free_its_target() {
    let world = World::new();
    world.file("config/dev", SECRET);
    symlink("config/dev", world.project.join(".env")).unwrap();
    world.denies(&[], &["read", "config/dev"], "EACCES");
    assert_eq!(world.probe(&[], &["rename", "config", "moved"]), "EBUSY");
    world.denies(&[], &["remove", ".env"], "EBUSY");
}

#[test]
fn closing_a_directory_does_not_hide_a_denied_file_from_the_next_launch() {
    let world = World::new();
    world.file("dir/secret", SECRET);
    for rule in ["dir/secret", "**/secret"] {
        world.set_up("chmod 0 dir");
        let ran = world.sh(&["--deny", rule], "chmod 755 dir && cat dir/secret");
        // Root can see past the directory, and so hides what is in it. Anyone else is refused.
        assert_eq!(ran.code, Some(if common::is_root() { 1 } else { 125 }), "{ran:#?}");
        assert!(ran.stderr.contains("Permission denied") && ran.stdout.is_empty(), "{ran:#?}");
    }
    assert_eq!(world.set_up("chmod 755 dir && cat dir/secret"), SECRET);
}
