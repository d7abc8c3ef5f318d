//! Signals reach the command, nothing outlives a run, and the ways that it can end are told apart.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, TIERS, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};
use std::time::Duration;
use stockade::{ErrorKind, Limit, Sandbox, Status};

/// Starts `script`, and waits for its first line.
fn start(world: &World, script: &str) -> (Child, std::path::PathBuf) {
    let (mut command, report) = world.command(&[], &["sh", "-c", script]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    (child, report)
}

fn send(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// How many processes work in this world's workspace.
fn processes_of(world: &World) -> usize {
    let all = std::fs::read_dir("/proc").unwrap().flatten();
    all.filter(|it| it.path().join("cwd").read_link().is_ok_and(|it| it == world.project)).count()
}

fn has_left_nothing(world: &World) -> bool {
    processes_of(world) == 0 && world.root.join("tmp").read_dir().unwrap().next().is_none()
}

#[test]
fn init_is_behind_the_walls_too() {
    let world = World::new();
    let (mut child, _) = start(&world, "echo; cat");
    let read = |path: String| std::fs::read_to_string(path).unwrap();
    let init = read(format!("/proc/{0}/task/{0}/children", child.id()));
    let status = read(format!("/proc/{}/status", init.split(' ').next().unwrap()));
    for line in ["CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "Seccomp:\t2"] {
        assert!(status.contains(line), "{status}");
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_stream_that_the_command_closes_ends_while_it_still_runs() {
    let world = World::new();
    let mut command = sandbox(&world).command("sh");
    command.args(["-c", "echo said; exec >&-; read -r line"]);
    let piped = stockade::Stdio::piped;
    let mut child = command.stdin(piped()).stdout(piped()).spawn().unwrap();
    let mut output = child.stdout.take().unwrap();
    let reader = std::thread::spawn(move || std::io::read_to_string(&mut output).unwrap());
    eventually("the output to end", || reader.is_finished());
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert!(reader.join().unwrap() == "said\n" && child.wait().success());
}

#[test]
fn the_command_may_use_every_processor_that_its_caller_may() {
    let (world, script) = (World::new(), "grep Cpus_allowed_list /proc/self/status");
    assert_eq!(world.run(&[], &["sh", "-c", script]).ok(), world.set_up(script));
}

fn sandbox(world: &World) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox
        .current_dir(&world.project)
        .rules()
        .env
        .set
        .insert("PATH".into(), common::SYSTEM_PATH.into());
    sandbox
}

#[test]
fn a_signal_to_stockade_ends_the_command() {
    for world in TIERS.map(World::on) {
        for signal in [Signal::TERM, Signal::USR1] {
            let (child, report) = start(&world, "echo; exec sleep 60");
            send(&child, signal);
            let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
            assert_eq!(ran.code, Some(128 + signal.as_raw()));
            assert_eq!(ran.report["status"], "signaled");
        }
    }
}

#[test]
fn the_command_can_handle_sigterm() {
    for world in TIERS.map(World::on) {
        let (child, _) = start(&world, "trap 'echo handled; exit 3' TERM; sleep 60 & echo; wait");
        send(&child, Signal::TERM);
        let ran = Ran::from(child.wait_with_output().unwrap());
        assert_eq!((ran.code, &*ran.stdout), (Some(3), "handled\n"));
    }
}

const DAEMONS: &str =
    "sleep 60 & (setsid sh -c \"trap '' TERM HUP; sleep 60\" &); mktemp > /dev/null";

#[test]
fn background_processes_die_with_the_run() {
    for world in TIERS.map(World::on) {
        let (mut child, _) = start(&world, &format!("{DAEMONS}; echo; read line; exit 0"));
        eventually("the daemons", || processes_of(&world) >= 4);
        assert!(child.wait().unwrap().success());
        assert!(has_left_nothing(&world));
    }
}

#[test]
fn killing_stockade_leaves_nothing_running() {
    for world in TIERS.map(World::on) {
        let (mut child, _) = start(&world, &format!("{DAEMONS}; echo; sleep 60"));
        eventually("the daemons", || processes_of(&world) >= 4);
        child.kill().and_then(|()| child.wait()).unwrap();
        eventually("everything to go", || has_left_nothing(&world));
    }
}

#[test]
fn killing_stockade_at_any_instant_leaves_nothing_running() {
    for world in TIERS.map(World::on) {
        // Whatever is left running holds this open.
        let (mut reader, writer) = std::io::pipe().unwrap();
        let began = std::time::Instant::now();
        world.run(&[], &["true"]).ok();
        let launch = began.elapsed();
        for step in 0..60 {
            let mut command = world.command(&[], &["sh", "-c", "sleep 90 & sleep 90"]).0;
            let mut child = command.stdout(writer.try_clone().unwrap()).spawn().unwrap();
            // This chooses the instant. Nothing is being waited for.
            std::thread::sleep(launch * step / 50);
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        drop(writer);
        rustix::io::ioctl_fionbio(&reader, true).unwrap();
        eventually("the pipe to close", || reader.read(&mut [0]).is_ok());
        eventually("everything to go", || has_left_nothing(&world));
    }
}

#[test]
fn a_sandbox_survives_the_thread_that_started_it() {
    let world = World::new();
    let mut command = sandbox(&world).command("cat");
    command.stdin(stockade::Stdio::piped()).stdout(stockade::Stdio::piped());
    let started = std::thread::spawn(move || (command.spawn().unwrap(), rustix::thread::gettid()));
    let (mut child, thread) = started.join().unwrap();
    let task = format!("/proc/self/task/{}", thread.as_raw_pid());
    eventually("the thread to exit", || !std::path::Path::new(&task).exists());
    child.stdin.as_mut().unwrap().write_all(b"alive").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((&*output.stdout, output.report.exit_code), (&b"alive"[..], Some(0)));
}

#[test]
fn a_thousand_launches_from_threads_all_succeed() {
    let world = World::new();
    let sandbox = sandbox(&world);
    let launch = |number: u32| {
        let output = sandbox.command("echo").arg(number.to_string()).output();
        assert!(
            output.report.success() && output.stdout == format!("{number}\n").as_bytes(),
            "{output:?}"
        );
    };
    std::thread::scope(|scope| {
        for thread in 0..8 {
            scope.spawn(move || (thread * 125..).take(125).for_each(launch));
        }
    });
}

#[test]
fn a_library_caller_can_signal_and_kill() {
    let world = World::new();
    let start = || {
        let mut command = sandbox(&world).command("sh");
        command
            .args(["-c", "echo; exec sleep 60"])
            .stdin(stockade::Stdio::null())
            .stderr(stockade::Stdio::null());
        let mut child = command.stdout(stockade::Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        child
    };
    let (signalled, killed) = (start(), start());
    signalled.signal(libc::SIGTERM);
    killed.kill();
    assert_eq!([signalled.wait().signal, killed.wait().signal], [Some(15), Some(9)]);
}

#[test]
fn the_library_tells_endings_apart() {
    let world = World::new();
    let ending = |sandbox: &Sandbox, argv: &[&str]| {
        let report = sandbox.command(argv[0]).args(&argv[1..]).output().report;
        (report.status, report.limit, report.error.map(|error| error.kind))
    };
    let plain = || sandbox(&world);
    assert_eq!(ending(&plain(), &["sh", "-c", "exit 125"]), (Status::Exited, None, None));
    assert_eq!(ending(&plain(), &["sh", "-c", "kill -KILL $$"]), (Status::Signaled, None, None));
    let slow = ending(plain().timeout(Duration::from_millis(50)), &["sleep", "20"]);
    assert_eq!(slow, (Status::Limit, Some(Limit::Timeout), None));
    let large = ending(plain().memory(16 << 20), &["sh", "-c", LARGE]);
    assert_eq!(large, (Status::Limit, Some(Limit::Memory), None));
    assert_eq!(ending(&plain(), &["absent"]), (Status::Refused, None, Some(ErrorKind::NotFound)));
    assert_eq!(
        ending(plain().read("absent"), &["true"]),
        (Status::Refused, None, Some(ErrorKind::Policy))
    );
}

const LARGE: &str = "kept=$(yes | head -c 40M); sleep 20";

#[test]
fn the_command_line_tells_endings_apart() {
    for world in TIERS.map(World::on) {
        world.file("data", "");
        let ending = |flags: &[&str], argv: &[&str]| {
            let Ran { code, report, .. } = world.run(flags, argv);
            let parts = [&report["status"], &report["limit"], &report["error"]["kind"]];
            let parts: Vec<_> = parts.iter().filter_map(|it| it.as_str()).collect();
            format!("{} {}", code.unwrap(), parts.join(" "))
        };
        assert_eq!(ending(&[], &["sh", "-c", "exit 125"]), "125 exited");
        assert_eq!(ending(&[], &["sh", "-c", "exit 137"]), "137 exited");
        assert_eq!(ending(&[], &["sh", "-c", "kill -KILL $$"]), "137 signaled");
        assert_eq!(ending(&["--memory", "16M"], &["sh", "-c", LARGE]), "137 limit memory");
        assert_eq!(ending(&["--timeout", "50ms"], &["sleep", "20"]), "124 limit timeout");
        assert_eq!(ending(&[], &["absent"]), "127 refused not_found");
        assert_eq!(ending(&[], &["./data"]), "126 refused not_runnable");
        assert_eq!(ending(&["--read", "absent"], &["true"]), "125 refused policy");
    }
}

#[test]
fn a_failure_to_build_the_walls_is_told_apart() {
    let world = World::new();
    let (mut command, report) = world.command(&[], &["echo", "ran"]);
    common::locks::fail(&mut command, libc::ENOMEM, common::locks::always(&[libc::SYS_setsid]));
    let ran = Ran::of(&mut command).with_report(&report);
    ran.refused(125, "could not be built");
    assert_eq!(ran.report["error"]["kind"], "setup");
}
