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
fn a_file_or_a_directory_is_denied_inside_a_writable_grant() {
    for world in worlds() {
        world.file("keys/key", SECRET);
        world.denies(&["--deny", "keys/key"], &["read", "keys/key"], "EACCES");
        world.sh(&["--deny", "keys/key"], "echo new > keys/new && cat keys/new").ok();
        world.denies(&["--deny", "keys"], &["list", "keys"], "EACCES");
    }
}

#[test]
fn dot_env_is_masked() {
    for world in worlds() {
        world.file(".env", SECRET);
        assert!(world.run(&[], &["cat", ".env"]).ok().starts_with("# stockade hid this file"));
        assert_eq!(world.run(&["--read", ".env"], &["cat", ".env"]).ok(), SECRET);
        let waived = world.run(&["--without", "protect"], &["cat", ".env"]);
        assert_eq!(
            (waived.ok(), &waived.report["waived"]),
            (SECRET, &serde_json::json!(["protect"]))
        );
    }
}

#[test]
fn a_file_that_the_host_replaces_is_denied_again() {
    let world = World::new();
    world.file("key", "old");
    let script = "touch started; until [ -e go ]; do sleep 0.01; done; sleep 1; cat key";
    let (mut command, report) = world.command(&["--deny", "key"], &["sh", "-c", script]);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    common::eventually("the command to start", || world.project.join("started").exists());
    world.set_up("echo new > saved && mv saved key && touch go");
    Ran::from(child.wait_with_output().unwrap())
        .with_report(&report)
        .failed_with("Permission denied");
}

#[test]
fn a_masked_link_cannot_be_removed_to_free_its_target() {
    for world in worlds() {
        world.file("config/dev", SECRET);
        symlink("config/dev", world.project.join(".env")).unwrap();
        world.denies(&[], &["read", "config/dev"], "EACCES");
        let pinned = world.by_tier("EBUSY", "EACCES");
        assert_eq!(world.probe(&[], &["rename", "config", "moved"]), pinned);
        world.denies(&[], &["remove", ".env"], pinned);
    }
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
