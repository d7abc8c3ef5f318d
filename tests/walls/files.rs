//! Files and devices are reachable only as granted.

use crate::common::{self, STOCKADE, text, write};
use crate::hosts::{hidden, read_only, worlds};
use std::os::unix::fs::symlink;

#[test]
fn the_key_is_unreadable_by_every_route() {
    for world in worlds() {
        let key = text(&world.key);
        symlink(key, world.project.join("link")).unwrap();
        world.script("script", format!("#!{STOCKADE} probe\nread {key}\n"));
        let in_proc = [std::process::id().to_string(), "self".into()]
            .map(|it| format!("/proc/{it}/root{key}"));
        for route in [key, "../.ssh/id_rsa", "link", &in_proc[0], &in_proc[1]] {
            world.denies(&[], &["read", route], hidden(&world));
        }
        world.denies(&[], &["exec", "./script"], hidden(&world));
        world.denies(&[], &["link", key, "copy"], world.by_tier("ENOENT", "EXDEV"));
        assert_eq!(world.probe(&[], &["read", &format!("/proc/1/root{key}")]), hidden(&world));
        assert_eq!(world.probe(&["--read", key], &["read", key]), "ok");
    }
}

#[test]
fn credential_stores_stay_denied_under_a_wider_grant() {
    for world in worlds() {
        let (home, notes) = (["--read", text(&world.home)], world.file("../notes", ""));
        assert_eq!(world.probe(&home, &["read", text(&notes)]), "ok");
        world.denies(&home, &["read", text(&world.key)], "EACCES");
        world.denies(&home, &["list", "../.ssh"], "EACCES");
        assert_eq!(
            world.probe(&[&home[..], &["--read", "~/.ssh"]].concat(), &["read", text(&world.key)]),
            "ok"
        );
    }
}

#[test]
fn a_grant_of_the_root_keeps_the_other_rules() {
    for world in worlds() {
        world.file(".git/config", "");
        assert_eq!(world.probe(&["--read", "/"], &["list", "/etc"]), "ok");
        assert_eq!(world.probe(&["--read", "/"], &["write", "new"]), "ok");
        world.denies(&["--read", "/"], &["write", ".git/config"], read_only(&world));
        let arguments = format!("/proc/{}/cmdline", std::process::id());
        world.denies(&["--read", "/"], &["read", &arguments], "ENOENT");
    }
}

#[test]
fn nothing_outside_the_grants_can_be_written() {
    for world in worlds() {
        let (flags, file) = (["--read", text(&world.outside)], world.outside.join("file"));
        let (file, new) = (text(&file), world.outside.join("new"));
        for words in [
            &["write", file][..],
            &["write", text(&new)],
            &["truncate", file],
            &["remove", file],
            &["mkdir", file],
        ] {
            (words[0] != "mkdir").then(|| write(file.as_ref(), "kept"));
            assert_eq!(
                world.probe(&flags, words),
                read_only(&world),
                "{words:?} on {:?}",
                world.host
            );
            assert!(words[0] == "mkdir" || world.read(file) == "kept");
            // Before Landlock ABI 3, an open that only truncates is refused everywhere.
            match words[0] {
                "truncate" => world.denies(&flags, words, read_only(&world)),
                _ => assert_eq!(world.probe(&["--write", text(&world.outside)], words), "ok"),
            }
        }
        // With namespaces this lands in the run's own home.
        let has_own_home = world.probe(&[], &["write", "../in-home"]) == "ok";
        assert_eq!(has_own_home, world.by_tier(true, false));
        assert!(!world.home.join("in-home").exists());
    }
}

#[test]
fn metadata_changes_only_inside_writable_grants() {
    for world in worlds() {
        let (outside, inside) = (world.file("../../outside/file", ""), world.file("file", ""));
        symlink(&outside, world.project.join("link")).unwrap();
        let has_xattrs =
            rustix::fs::setxattr(&inside, "user.test", b"", rustix::fs::XattrFlags::empty())
                .is_ok();
        // Before Linux 6.6 a tmpfs has none, and the kernel matrix runs on one.
        let is_tmpfs = rustix::fs::statfs(&inside).unwrap().f_type == libc::TMPFS_MAGIC;
        let tries_xattrs = has_xattrs || !is_tmpfs && common::available(false, "user xattrs");
        for change in ["chmod", "chown", "touch", "setxattr"]
            .into_iter()
            .filter(|it| tries_xattrs || *it != "setxattr")
        {
            for path in [text(&outside), "link"] {
                world.denies(
                    &["--read", text(&world.outside)],
                    &[change, path],
                    world.by_tier("EROFS", "EPERM"),
                );
            }
            assert_eq!(world.probe(&[], &[change, "file"]), "ok", "{change} on {:?}", world.host);
        }
    }
}

#[test]
fn devices_are_there_only_when_granted() {
    for world in worlds() {
        world.file(
            "bare.toml",
            "extends = []\n[filesystem.optional]\nread = ['/usr', '/lib', '/lib64']\ndevices = ['/dev/null']\n",
        );
        world.denies(&["-p", "bare.toml"], &["write", "/dev/zero"], read_only(&world));
        assert_eq!(
            world.probe(&["-p", "bare.toml", "--device", "/dev/zero"], &["write", "/dev/zero"]),
            "ok"
        );
        // As root, the control would succeed on the host's own device.
        assert_eq!(world.probe(&[], &["touch", "/dev/zero"]), world.by_tier("EROFS", "EPERM"));
    }
}
