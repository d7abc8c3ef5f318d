//! A run holds no privilege, and makes only the system calls that are allowed.

use crate::common::{self, SECRET, World};
use crate::hosts::worlds;

#[test]
fn calls_off_the_list_are_refused_and_no_privilege_is_held() {
    for world in worlds() {
        for (call, error) in [
            ("ptrace", "ENOSYS"),
            ("keyctl", "ENOSYS"),
            ("clone3", "ENOSYS"),
            ("ioctl", "EPERM"),
            ("clone", "EPERM"),
        ] {
            world.denies(&[], &["syscall", call], error);
        }
        world.denies(&[], &["privilege"], "EPERM");
        assert_eq!(world.probe(&["--allow-syscall", "ptrace"], &["syscall", "ptrace"]), "ok");
        world.file("deny.toml", "[syscalls]\ndeny = ['uname', 'socket']\n");
        world.denies(&["-p", "deny.toml"], &["syscall", "uname"], "EPERM");
        world.denies(&["-p", "deny.toml"], &["serve", "./own.sock"], "EPERM");
    }
}

#[test]
fn root_is_confined_as_tightly_as_anyone() {
    let world = World::new();
    let status = world.run(&[], &["cat", "/proc/self/status"]);
    let sets: Vec<_> = status.ok().lines().filter(|line| line.starts_with("Cap")).collect();
    // Only a privileged process can empty its bounding set. With no_new_privs it gives nothing.
    let keeps_bounds = !world.has_namespaces() && !common::is_root();
    let is_safe = |line: &&str| {
        line.ends_with("0000000000000000") || keeps_bounds && line.starts_with("CapBnd")
    };
    assert!(sets.len() == 5 && sets.iter().all(is_safe), "{sets:?}");
    // Each is only opened, so a broken wall would change nothing.
    for file in ["/proc/sys/kernel/core_pattern", "/proc/sys/kernel/pid_max"] {
        assert!(["EROFS", "EACCES"].contains(&&*world.probe(&[], &["write", file])), "{file}");
    }
    assert_eq!(world.probe(&[], &["read", "/proc/kpageflags"]), "EACCES");
    assert_eq!(world.probe(&[], &["read", "/etc/shadow"]), world.by_tier("ENOENT", "EACCES"));
    if common::is_root() {
        world
            .sh(&[], "touch tool && chmod 755 tool && chmod 4755 tool")
            .failed_with("not permitted");
        world.sh(&[], "chmod 2755 tool").failed_with("not permitted");
        assert_eq!(
            world.sh(&[], "mkdir shared; chmod 2775 shared; stat -c %a shared").ok(),
            "2775"
        );
        world.set_up("chmod 6755 tool");
    }
    world.file("closed", SECRET);
    world.set_up("chmod 0 closed");
    assert_eq!(world.probe(&[], &["read", "closed"]), "EACCES");
}
