//! A run is kept apart from the host's processes, and its own are bounded.

use crate::common::{self, Ran, SECRET, STOCKADE};
use crate::hosts::worlds;
use crate::needs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process::Stdio;

#[test]
fn the_hosts_system_v_objects_are_out_of_reach() {
    needs!("ipcmk", "ipcrm");
    for world in worlds() {
        let made = world.set_up("ipcmk --shmem 4096 --mode 600");
        let remove = format!("ipcrm --shmem-id {}", made.rsplit(' ').next().unwrap());
        let inside = world.sh(&[], &remove);
        // This fails if the run has removed it.
        world.set_up(&remove);
        inside.failed_with("invalid id");
    }
}

#[test]
fn stopping_init_does_not_hold_the_supervisor() {
    for world in worlds() {
        assert_eq!(world.sh(&[], "kill -STOP $PPID; echo done").ok(), "done");
    }
}

#[test]
fn outside_processes_cannot_be_seen_or_signalled() {
    for world in worlds() {
        let mut decoy = world
            .bare(STOCKADE)
            .args(["probe", "idle"])
            .env("TOKEN", SECRET)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let pid = decoy.id().to_string();
        for action in ["signal", "renice"] {
            world.denies(&[], &[action, &pid], world.by_tier("ESRCH", "EPERM"));
        }
        for file in ["environ", "cmdline"] {
            world.denies(&[], &["read", &format!("/proc/{pid}/{file}")], "ENOENT");
        }
        drop(decoy.stdin.take());
        decoy.wait().unwrap();
        assert_eq!(world.sh(&[], "sleep 60 & kill $!; wait $!; echo $?").ok(), "143");
    }
}

#[test]
fn the_callers_secrets_and_descriptors_stay_outside() {
    for world in worlds() {
        let look = |flags: &[&str]| {
            Ran::of(
                world
                    .command(flags, &["sh", "-c", "env; cat /proc/*/environ /proc/*/cmdline; true"])
                    .0
                    .env("TOKEN", SECRET),
            )
        };
        assert!(look(&[]).ok().contains("HOME=") && !look(&[]).ok().contains(SECRET));
        assert!(look(&["--env", "TOKEN"]).ok().contains(SECRET));

        let inherited =
            rustix::io::fcntl_dupfd_cloexec(std::fs::File::open(&world.key).unwrap(), 200).unwrap();
        rustix::io::fcntl_setfd(&inherited, rustix::io::FdFlags::empty()).unwrap();
        world.denies(&[], &["descriptor", &inherited.as_raw_fd().to_string()], "EBADF");
    }
}

#[test]
fn nothing_outlives_the_run() {
    for world in worlds() {
        let lingers = |command: &mut std::process::Command| {
            let (input, mut lifeline) = std::io::pipe().unwrap();
            let mut child = command.stdin(input).stdout(Stdio::piped()).spawn().unwrap();
            command.stdin(Stdio::null());
            assert_eq!(
                BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
                "stockade-probe: ok"
            );
            assert!(child.wait().unwrap().success());
            move || std::io::Write::write(&mut lifeline, b"").is_ok() && has_reader(&lifeline)
        };
        let mut confined =
            lingers(&mut world.command(&["--read", STOCKADE], &[STOCKADE, "probe", "linger"]).0);
        common::eventually("the background process to be gone", || !confined());
        assert!(lingers(world.bare(STOCKADE).args(["probe", "linger"]))());
    }
}

fn has_reader(pipe: &std::io::PipeWriter) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(pipe, PollFlags::empty())], Some(&Timespec::default())) == Ok(0)
}

#[test]
fn a_fork_loop_is_stopped() {
    for world in worlds() {
        let fork = |limit| {
            world.run(
                &["--read", STOCKADE, "--processes", limit],
                &[
                    "sh",
                    "-c",
                    "for i in 1 2 3 4 5 6 7 8 9; do sleep 30 & done; test $0 = 50 || wait",
                    limit,
                ],
            )
        };
        assert_eq!(fork("5").report["limit"], "processes", "{:?}", world.host);
        fork("50").ok();
    }
}
