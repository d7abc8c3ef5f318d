//! A run ends in good order, and stops when stockade is stopped.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, TIERS, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::process::{Child, Stdio};
use std::time::Duration;

/// Waits for a signal, takes a moment to clean up, and leaves the file that its argument names.
const TIDY: &str =
    "trap 'sleep 0.2; echo tidied > $1; exit' TERM INT; : > $1.ready; sleep 30 & wait";

fn start(world: &World, flags: &[&str], script: &str) -> impl FnOnce(&dyn Fn(&Child)) -> Ran {
    world.file("tidy", TIDY);
    let (mut command, report) = world.command(flags, &["sh", "-c", script]);
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    move |meanwhile| {
        meanwhile(&child);
        Ran::from(child.wait_with_output().unwrap()).with_report(&report)
    }
}

fn await_file(world: &World, name: &str) {
    eventually(name, || world.project.join(name).exists());
}

fn send(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

#[test]
fn what_a_command_leaves_running_can_finish() {
    needs!("bash", "xz");
    for world in TIERS.map(World::on) {
        let ran = world.run(&[], &["bash", "-c", "exec > >(sleep 0.2; tee log); seq 3"]);
        assert_eq!((ran.ok(), &*world.read("log")), ("1\n2\n3", "1\n2\n3\n"));
        assert_eq!((&*ran.stderr, &ran.report["killed"]), ("", &0.into()));
        world.run(&[], &["bash", "-c", "seq 200000 | tee >(xz > out.xz) > /dev/null"]).ok();
        assert_eq!(world.set_up("xz -d < out.xz | tail -n 1"), "200000");
    }
}

#[test]
fn a_daemon_is_told_to_end_then_killed_and_that_is_reported() {
    for world in TIERS.map(World::on) {
        let daemons =
            "setsid sh tidy polite & setsid sh -c \"trap '' TERM; exec sleep 30\" & echo done";
        let ran = start(&world, &[], daemons)(&|_| {});
        assert_eq!((ran.ok(), &*world.read("polite")), ("done", "tidied\n"));
        assert_eq!((&ran.report["status"], &ran.report["killed"]), (&"exited".into(), &3.into()));
        let told = ran.stderr.lines().collect::<Vec<_>>();
        assert!(
            matches!(told[..], [line] if line.contains("3 processes") && line.contains("killed"))
        );
    }
}

#[test]
fn at_the_timeout_every_process_can_clean_up() {
    for world in TIERS.map(World::on) {
        let script = "sh tidy child & setsid sh tidy session & wait";
        let ran = start(&world, &["--timeout", "1s"], script)(&|_| {});
        assert_eq!((ran.code, &ran.report["killed"]), (Some(124), &0.into()), "{ran:#?}");
        assert_eq!([world.read("child"), world.read("session")], ["tidied\n"; 2]);
    }
}

#[test]
fn a_signal_that_ends_the_command_reaches_every_process() {
    for world in TIERS.map(World::on) {
        let ran = start(&world, &[], "sh tidy child & setsid sh tidy session & wait")(&|child| {
            await_file(&world, "child.ready");
            await_file(&world, "session.ready");
            send(child, Signal::TERM);
        });
        assert_eq!((ran.code, &ran.report["killed"]), (Some(143), &0.into()), "{ran:#?}");
        assert_eq!([world.read("child"), world.read("session")], ["tidied\n"; 2]);
    }
}

#[test]
fn sigint_reaches_the_child_that_a_shell_is_waiting_for() {
    for world in TIERS.map(World::on) {
        let ran = start(&world, &[], "sh tidy child; echo went on")(&|child| {
            await_file(&world, "child.ready");
            send(child, Signal::INT);
        });
        assert_eq!((ran.code, &*ran.stdout, &*world.read("child")), (Some(130), "", "tidied\n"));
    }
}

#[test]
fn a_hook_that_is_cut_short_puts_back_the_edits_that_it_set_aside() {
    needs!("git");
    const HOOK: &str = "#!/bin/sh\ntrap 'sleep 0.2; mv aside edits; exit 1' TERM INT\n\
                        mv edits aside; sleep 30 & wait";
    for world in TIERS.map(World::on) {
        world.set_up("git init -q; echo 1 > file; git add file; echo unstaged > edits");
        world.file(".git/hooks/pre-commit", HOOK);
        world.set_up("chmod +x .git/hooks/pre-commit");
        let commit = "exec git -c user.name=A -c user.email=a@example.com commit -qam first";
        let timed_out = start(&world, &["-p", "git", "--timeout", "2s"], commit)(&|_| {});
        assert_eq!((timed_out.code, &*world.read("edits")), (Some(124), "unstaged\n"));
        let interrupted = start(&world, &["-p", "git"], commit)(&|child| {
            await_file(&world, "aside");
            send(child, Signal::TERM);
        });
        assert_eq!((interrupted.code, &*world.read("edits")), (Some(143), "unstaged\n"));
        assert!(!world.project.join(".git/index.lock").exists());
    }
}

#[test]
fn after_a_limit_is_exceeded_every_process_can_clean_up_and_print() {
    for world in TIERS.map(World::on) {
        let script = "trap 'seq 99999; echo tidied > command; exit 0' TERM; sh tidy child &
                      until [ -e child.ready ]; do sleep 0.01; done; seq 999; wait";
        let ran = start(&world, &["--max-output", "4"], script)(&|_| {});
        assert_eq!((ran.code, &*ran.stdout), (Some(137), "1\n2\n"), "{ran:#?}");
        assert_eq!([world.read("command"), world.read("child")], ["tidied\n"; 2]);
    }
}

#[test]
fn a_run_that_goes_on_allocating_gets_no_time_to_clean_up() {
    needs!("python3");
    let program = "import signal, time\n\
                   signal.signal(signal.SIGTERM, signal.SIG_IGN); kept = []\n\
                   for _ in range(400): kept.append(b'x' * 2**20); time.sleep(0.002)\n\
                   print('finished')";
    for world in TIERS.map(World::on) {
        let ran = world.run(&["--memory", "32M"], &["python3", "-c", program]);
        assert_eq!((&ran.report["limit"], &*ran.stdout), (&"memory".into(), ""), "{ran:#?}");
        assert!(ran.stderr.contains("1 process had to be killed"), "{ran:#?}");
    }
}

#[test]
fn a_session_ends_in_good_order() {
    let world = World::new();
    world.file("tidy", TIDY);
    let session =
        stockade::Sandbox::new().current_dir(&world.project).session(Duration::MAX).unwrap();
    let mut cut_short = session.command_within("sh", Duration::from_secs(1));
    let output = cut_short.args(["-c", "sh tidy child & wait"]).output();
    assert_eq!((output.report.exit_status(), &*world.read("child")), (124, "tidied\n"));
    let background = "sh tidy background > /dev/null 2>&1 &";
    assert!(session.command("sh").args(["-c", background]).status().success());
    await_file(&world, "background.ready");
    drop(session);
    assert_eq!(world.read("background"), "tidied\n");
}

/// The state of each process whose arguments end in `marker`.
fn states(marker: &str) -> String {
    let ending = format!("\0{marker}\0");
    let mut states = String::new();
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        let read = |name| std::fs::read_to_string(entry.path().join(name)).unwrap_or_default();
        if read("comm") == "sh\n" && read("cmdline").ends_with(&ending) {
            states.extend(read("stat").split(") ").nth(1).and_then(|it| it.chars().next()));
        }
    }
    states
}

#[test]
fn the_run_stops_while_stockade_is_stopped() {
    for world in TIERS.map(World::on) {
        world.set_up("mkfifo go");
        let marker = common::text(&world.project);
        let script = format!("setsid sh -c 'read line < go' {marker} & wait; echo done");
        let ran = start(&world, &[], &script)(&|child| {
            eventually("the worker", || states(marker) == "S");
            send(child, Signal::STOP);
            eventually("the worker to stop", || states(marker) == "T");
            send(child, Signal::CONT);
            eventually("the worker to go on", || states(marker) == "S");
            world.set_up("echo > go");
        });
        assert_eq!(ran.ok(), "done");
    }
}
