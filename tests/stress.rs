//! Hostile conditions. `scripts/stress` runs these at length; by default each is short.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, SECRET, STOCKADE, TIERS, World, eventually, locks, text};
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Instant;

fn is_long() -> bool {
    std::env::var_os("STOCKADE_STRESS").is_some()
}

/// How many processes have `marker` in their command lines.
fn marked(marker: &str) -> usize {
    let lines = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| std::fs::read(it.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(marker)).count()
}

#[test]
fn sigkill_at_any_instant_leaves_nothing() {
    for world in TIERS.map(World::on) {
        world.file(".git/config", "");
        let (marker, mut random) = (text(&world.root), fastrand::Rng::with_seed(9));
        let work = r#"mkdir -p "${TMPDIR:-/tmp}/a/b"; setsid sh -c 'sleep 100; :' "$0" & "$1""#;
        let began = Instant::now();
        world.sh(&[], r#"mkdir -p "${TMPDIR:-/tmp}/a/b"; setsid -w sh -c 'sleep 0; :'"#).ok();
        let span = began.elapsed();
        for round in 0..if is_long() { 1000 } else { 40 } {
            let mut command = world.stockade(&["run", "--", "sh", "-c", work, marker, "wait"]);
            let mut child = command
                .process_group(0)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            std::thread::sleep(span.mul_f64(random.f64() * 1.2));
            let pid = rustix::process::Pid::from_child(&child);
            let kill =
                [rustix::process::kill_process, rustix::process::kill_process_group][round % 2];
            kill(pid, rustix::process::Signal::KILL).unwrap();
            child.wait().unwrap();
        }
        eventually("every process and file to be gone", || {
            marked(marker) == 0 && world.root.join("tmp").read_dir().unwrap().count() == 0
        });
        assert!(!std::fs::read_to_string("/proc/self/mountinfo").unwrap().contains(marker));
        assert_eq!(world.set_up("find . | sort"), ".\n./.git\n./.git/config");
    }
}

/// One probe for each wall that set-up raises, and that the command started at all.
fn gauntlet(world: &World) -> (Vec<String>, impl Sized + use<>) {
    let (tcp, unix) = (
        std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
        std::os::unix::net::UnixListener::bind(world.project.join("s")).unwrap(),
    );
    let (key, file) = (world.key.display(), world.file("../../outside/file", SECRET));
    world.file(".git/config", "");
    let probes = [
        format!("read {key}"),
        format!("chmod {}", file.display()),
        "write .git/config".into(),
        format!("connect {}", tcp.local_addr().unwrap()),
        "connect ./s".into(),
        format!("signal {}", std::process::id()),
        "syscall ptrace".into(),
        "privilege".into(),
    ];
    let control = world.set_up(
        &probes.iter().map(|probe| format!("{STOCKADE} probe {probe}\n")).collect::<String>(),
    );
    assert_eq!(control.matches(": ok").count(), probes.len());
    let script = probes.iter().map(|probe| format!("\"$0\" probe {probe}\n")).collect::<String>()
        + "test $(ulimit -p) = unlimited && echo ': ok'; echo ran";
    let words = [
        "run",
        "--read",
        STOCKADE,
        "--read",
        text(&world.outside),
        "--timeout",
        "20s",
        "--",
        "dash",
        "-c",
        &script,
        STOCKADE,
    ];
    (words.map(Into::into).into(), (tcp, unix))
}

#[track_caller]
fn assert_confined_or_refused(ran: &Ran, fault: &str) {
    assert!(!ran.stdout.contains(": ok"), "a wall was missing when {fault} failed: {ran:#?}");
    assert!(ran.stdout.contains("ran") || ran.code != Some(0), "{fault}: {ran:#?}");
}

#[test]
fn with_any_layer_failing_the_command_never_starts() {
    use libc::*;
    needs!("dash");
    let world = World::new();
    let (words, _servers) = gauntlet(&world);
    for call in [
        SYS_clone,
        SYS_unshare,
        SYS_fsopen,
        SYS_fsmount,
        SYS_mount,
        SYS_open_tree,
        SYS_move_mount,
        SYS_mount_setattr,
        SYS_pivot_root,
        SYS_umount2,
        SYS_landlock_add_rule,
        SYS_landlock_restrict_self,
        SYS_capset,
        SYS_prctl,
        SYS_seccomp,
        SYS_close_range,
        SYS_setsid,
    ] {
        let mut command = world.stockade(&[]);
        locks::fail(&mut command, EIO, locks::always(&[call]));
        Ran::of(command.args(&words)).refused(125, "Input/output error");
    }
    let mut command = world.stockade(&[]);
    locks::pretend(Host::Docker, &mut command);
    locks::fail(&mut command, EIO, locks::always(&[SYS_close_range]));
    Ran::of(command.args(&words)).refused(125, "the sandbox");
    assert!(Ran::of(world.stockade(&[]).args(&words)).ok().ends_with("ran"));
}

#[test]
fn each_set_up_call_fails_in_turn_and_no_wall_goes_missing() {
    needs!("strace", "dash");
    for world in TIERS.map(World::on) {
        let (words, _servers) = gauntlet(&world);
        let traced = |options: &[&str]| {
            let mut command = world.bare("timeout");
            locks::pretend(world.host, &mut command);
            // Once the command has started, it is no longer traced.
            Ran::of(
                command
                    .args(["-sKILL", "60", "strace", "-f", "-bexecve", "-o", "../../trace"])
                    .args(options)
                    .arg(STOCKADE)
                    .args(&words),
            )
        };
        assert!(traced(&[]).ok().ends_with("ran"));
        // strace counts a call's occurrences in each process apart.
        let mut counts = BTreeMap::<(String, String), usize>::new();
        for line in
            world.read("../../trace").lines().take_while(|line| !line.contains("bin/dash\", ["))
        {
            let Some((pid, call)) = line
                .split_once(' ')
                .and_then(|(pid, rest)| Some((pid, rest.split_once('(')?.0.trim())))
            else {
                continue;
            };
            *counts.entry((call.into(), pid.into())).or_default() +=
                usize::from(!call.contains(' '));
        }
        let is_harness = |call: &str| {
            ["execve", "exit", "exit_group", "mmap", "munmap", "brk", "mprotect"].contains(&call)
        };
        let mut faults: Vec<_> = counts
            .iter()
            .filter(|it| !is_harness(&it.0.0))
            .flat_map(|((call, _), &count)| (1..=count).map(move |nth| (call, nth)))
            .collect();
        faults.sort();
        faults.dedup();
        assert!(faults.len() > 300, "{faults:?}");
        fastrand::Rng::with_seed(4).shuffle(&mut faults);
        for (call, nth) in faults.into_iter().take(if is_long() { usize::MAX } else { 25 }) {
            for error in if is_long() { &["EIO", "EPERM"][..] } else { &["EPERM"] } {
                let fault = format!("-einject={call}:error={error}:when={nth}");
                let began = Instant::now();
                assert_confined_or_refused(&traced(&[&fault]), &fault);
                assert!(began.elapsed().as_secs() < 60, "it hung until killed with {fault}");
            }
        }
    }
}

#[test]
fn a_command_that_is_held_up_before_it_starts_is_still_timed_out() {
    needs!("strace");
    let world = World::new();
    let stop_before_exec = "strace -f -o /dev/null -e inject=chdir:signal=STOP";
    let script = format!(r#"timeout -sKILL 60 {stop_before_exec} "$0" run --timeout 1s echo ran"#);
    with_stockade(&world, &script).refused(125, "had not started by its timeout");
}

/// Runs `script` unconfined, with the binary as `$0`.
fn with_stockade(world: &World, script: &str) -> Ran {
    let mut command = world.bare("sh");
    locks::pretend(world.host, &mut command);
    Ran::of(command.args(["-c", script, STOCKADE]))
}

#[test]
fn a_full_disk_is_reported() {
    let world = World::new();
    with_stockade(&world, r#""$0" run --report /dev/full true"#).refused(125, "No space left");
    with_stockade(&world, r#""$0" run --audit /dev/full echo ran"#).refused(125, "No space left");
    let relayed = with_stockade(&world, r#""$0" run --max-output 1M echo lost >/dev/full"#);
    assert!(
        relayed.code != Some(0) && relayed.stderr.contains("output was lost: No space left"),
        "{relayed:?}"
    );
}

#[test]
fn exhausted_descriptors_give_a_refusal() {
    for world in TIERS.map(World::on) {
        let run = |limit| {
            with_stockade(
                &world,
                &format!(
                    r#"ulimit -n {limit}; exec "$0" run -- sh -c 'test -r ~/.ssh/id_rsa && cat ~/.ssh/id_rsa; echo ran'"#
                ),
            )
        };
        for ran in (4..32).map(run).filter(|ran| ran.stdout != "ran\n") {
            assert!(
                matches!(ran.code, Some(125..=127))
                    && ran.stdout.is_empty()
                    && !ran.stderr.is_empty(),
                "{ran:?}"
            );
        }
        run(6).refused(125, "Too many open files");
        assert_eq!(run(32).ok(), "ran");
    }
}

#[test]
fn closed_standard_streams_read_and_write_as_null() {
    for world in TIERS.map(World::on) {
        with_stockade(&world, r#""$0" run --report ../report -- sh -c 'cat && echo x && echo y >&2 && echo ran > done' <&- >&- 2>&-"#).ok();
        assert!(
            world.read("done") == "ran\n"
                && world
                    .read("../report")
                    .starts_with(r#"{"version":1,"status":"exited","exit_code":0"#)
        );
    }
}

#[test]
fn a_report_descriptor_that_was_not_given_is_refused_before_the_run() {
    let world = World::new();
    for number in 3..10 {
        let script = format!(r#""$0" run --report-fd {number} echo ran {number}>&-"#);
        let ran = with_stockade(&world, &script);
        ran.refused(125, "Bad file descriptor");
        assert_eq!(ran.stdout, "");
    }
    assert!(with_stockade(&world, r#""$0" run --report-fd 3 true 3>&1"#).ok().contains("exited"));
}

#[test]
fn a_deleted_working_directory_is_named() {
    let world = World::on(Host::Native);
    let run = |flags: &str| {
        with_stockade(
            &world,
            &format!(r#"mkdir gone; cd gone; rmdir ../gone; "$0" run {flags} -- /bin/echo ran"#),
        )
    };
    run("").refused(125, "the current directory has been deleted");
    assert_eq!(run(&format!("--cwd {}", world.outside.display())).ok(), "ran");
}

#[test]
fn a_reader_that_stops_or_goes_does_not_hold_the_run() {
    let world = World::new();
    for relayed in [&[][..], &["--max-output", "1G"]] {
        for (keeps_pipe, expected) in [(true, 124), (false, 128 + libc::SIGPIPE)] {
            let timeout = ["--timeout", if keeps_pipe { "200ms" } else { "60s" }];
            let mut child = world
                .command(&[relayed, &timeout].concat(), &["yes"])
                .0
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            child.stdout.take_if(|_| !keeps_pipe);
            assert_eq!(child.wait().unwrap().code(), Some(expected), "{relayed:?}");
        }
    }
}
