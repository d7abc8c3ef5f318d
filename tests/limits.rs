//! Each limit holds over the whole process tree, and says so. Every workload ends by itself if its
//! limit fails.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, TIERS, World};

/// Runs `argv` with `limits`, which are lines of a profile.
fn limited(world: &World, limits: &str, argv: &[&str]) -> Ran {
    let profile = world.root.join("limits.toml");
    common::write(&profile, format!("[limits]\n{limits}"));
    world.run(&["-p", common::text(&profile)], argv)
}

/// Requires that the run was ended for `limit`, and that both report and person were told how.
#[track_caller]
fn exceeded(ran: &Ran, limit: &str, value: &str, enforcers: &[&str]) {
    assert_eq!([&ran.report["status"], &ran.report["limit"]], ["limit", limit], "{ran:#?}");
    let enforcer = ran.report["limits"][limit]["enforced_by"].as_str().unwrap();
    assert!(enforcers.contains(&enforcer), "{ran:#?}");
    let told: Vec<_> = ran.stderr.lines().filter(|line| line.contains("stockade:")).collect();
    let line = format!("stockade: the run exceeded its {limit} limit of {value} (held by ");
    assert!(ran.code != Some(0) && told.len() == 1 && told[0].contains(&line), "{ran:#?}");
}

/// `hold` keeps what the program has taken for as many seconds as its argument says.
fn python(program: &str) -> String {
    format!(
        "import ctypes, mmap, os, sys, tempfile, threading, time\n\
         M = 1 << 20\n\
         def hold(): time.sleep(int(sys.argv[1]))\n\
         def fill(write, megabytes): [write(b'x' * M) for _ in range(megabytes)]\n\
         {program}\n\
         hold()"
    )
}

/// Requires that `program` exceeds `limit` at the first value, and runs well at the second.
#[track_caller]
fn needs_more(
    hosts: &[Host],
    limit: &str,
    [low, high]: [&str; 2],
    enforcers: &[&str],
    program: &str,
) {
    for world in hosts.iter().map(|&host| World::on(host)) {
        let run = |value: &str, seconds| {
            let quote = if value.ends_with('M') { "'" } else { "" };
            let setting = format!("{limit} = {quote}{value}{quote}");
            limited(&world, &setting, &["python3", "-c", &python(program), seconds])
        };
        exceeded(&run(low, "20"), limit, low, enforcers);
        run(high, "0").ok();
    }
}

#[track_caller]
fn counts_as_memory(hosts: &[Host], program: &str) {
    needs_more(hosts, "memory", ["64M", "512M"], &["sampling", "cgroup"], program);
}

#[test]
fn memory_of_one_process() {
    needs!("python3");
    counts_as_memory(&TIERS, "kept = b'x' * 100 * M");
}

#[test]
fn memory_is_summed_over_processes_even_in_other_sessions() {
    needs!("python3");
    counts_as_memory(&TIERS, "os.fork() or os.setsid(); os.fork(); kept = b'x' * 25 * M");
}

#[test]
fn shared_mappings_count_as_memory() {
    needs!("python3");
    counts_as_memory(&TIERS, "kept = mmap.mmap(-1, 100 * M); fill(kept.write, 100)");
}

#[test]
fn a_process_that_hides_its_mappings_is_still_counted() {
    needs!("python3");
    let undumpable = "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)";
    counts_as_memory(
        &TIERS,
        &format!("{undumpable}; kept = mmap.mmap(-1, 100 * M); fill(kept.write, 100)"),
    );
}

#[test]
fn a_memfd_counts_as_memory() {
    needs!("python3");
    counts_as_memory(&TIERS, "kept = open(os.memfd_create('m'), 'wb'); fill(kept.write, 100)");
}

#[test]
fn system_v_segments_count_as_memory() {
    needs!("python3");
    let program = "c = ctypes.CDLL(None); c.shmat.restype = ctypes.c_void_p\n\
                   for _ in range(10):\n \
                   at = c.shmat(c.shmget(0, 10 * M, 0o600), None, 0)\n \
                   ctypes.memset(at, 1, 10 * M); c.shmdt(ctypes.c_void_p(at))";
    counts_as_memory(&[Host::Native], program);
}

const NAMED_FILE: &str = "fill(open(tempfile.mkstemp()[0], 'wb').write, 100)";
const UNNAMED_FILE: &str = "kept = tempfile.TemporaryFile(); fill(kept.write, 100)";

#[test]
fn scratch_counts_as_memory() {
    needs!("python3");
    counts_as_memory(&TIERS, NAMED_FILE);
    counts_as_memory(&TIERS, UNNAMED_FILE);
}

#[test]
fn what_is_only_reserved_or_shared_by_a_fork_is_not_counted_again() {
    needs!("python3");
    let program = python(
        "reserved = mmap.mmap(-1, 1024 * M, mmap.MAP_PRIVATE); kept = b'x' * 40 * M\n\
         shared = mmap.mmap(-1, 20 * M); fill(shared.write, 20); os.fork(); os.fork(); os.fork()",
    );
    for world in TIERS.map(World::on) {
        limited(&world, "memory = '128M'", &["python3", "-c", &program, "1"]).ok();
    }
}

#[test]
fn scratch_size() {
    needs!("python3");
    for program in [NAMED_FILE, UNNAMED_FILE] {
        // Where the write fails, an unnamed file would go with the program's exit.
        let program = format!("try: {program}\nexcept OSError as error: print(error)");
        needs_more(&[Host::Native], "scratch_size", ["8M", "200M"], &["tmpfs"], &program);
        needs_more(&[Host::Docker], "scratch_size", ["8M", "200M"], &["sampling"], &program);
    }
}

#[test]
fn a_file_with_many_names_counts_once() {
    let script = "cd ${TMPDIR:-/tmp}; head -c 3M /dev/zero > a; ln a b; ln a c; ln a d";
    for world in TIERS.map(World::on) {
        limited(&world, "scratch_size = '8M'", &["sh", "-c", script]).ok();
    }
}

#[test]
fn all_scratch_paths_share_one_size() {
    let script =
        "for dir in /tmp /dev/shm ~/.cache; do head -c 3M /dev/zero > $dir/$$ || exit; done";
    let world = World::new();
    let ran = limited(&world, "scratch_size = '8M'", &["sh", "-c", script]);
    exceeded(&ran, "scratch_size", "8M", &["tmpfs"]);
    limited(&world, "scratch_size = '9M'", &["sh", "-c", script]).ok();
}

const COUNTING: &[&str] = &["pid_max", "rlimit", "cgroup", "sampling"];

#[test]
fn processes() {
    for world in TIERS.map(World::on) {
        let script = |count, last| format!("for n in $(seq {count}); do sleep 20 & done; {last}");
        exceeded(&world.sh(&["--processes", "8"], &script(40, "wait")), "processes", "8", COUNTING);
        world.sh(&["--processes", "8"], &script(7, "exit")).ok();
    }
}

#[test]
fn a_build_that_gives_up_at_the_process_limit_is_told_of_it() {
    needs!("make");
    for world in TIERS.map(World::on) {
        world.file("Makefile", "all: 1 2 3 4 5 6 7 8\n1 2 3 4 5 6 7 8:\n\t@sleep 0.2\n");
        exceeded(&world.run(&["--processes", "5"], &["make", "-j8"]), "processes", "5", COUNTING);
        world.run(&["--processes", "20"], &["make", "-j8"]).ok();
    }
}

#[test]
fn threads_count_as_processes() {
    needs!("python3");
    let program = "try: [threading.Thread(target=hold).start() for _ in range(40)]\n\
                   except RuntimeError: pass";
    needs_more(&TIERS, "processes", ["8", "64"], COUNTING, program);
}

#[test]
fn the_kernel_refuses_the_processes_that_exceed_the_limit_even_to_root() {
    let world = World::new();
    let ran =
        world.sh(&["--processes", "8"], "for n in $(seq 40); do sleep 20 & echo $n; done; wait");
    if common::available(
        ran.report["limits"]["processes"]["enforced_by"] != "sampling",
        "Linux 6.14",
    ) {
        assert!(ran.stdout.lines().count() <= 8, "{ran:#?}");
    }
}

#[test]
fn processes_that_have_ended_are_not_counted() {
    for world in TIERS.map(World::on) {
        world.sh(&["--processes", "4"], "for n in $(seq 400); do /bin/true; done").ok();
    }
}

#[test]
fn a_fork_loop_is_ended() {
    for world in TIERS.map(World::on) {
        // 255 processes at the most.
        let script = "fork() { command eval 'f $1 &'; }
                      f() { [ $1 = 0 ] || { fork $(($1 - 1)); fork $(($1 - 1)); }; exec sleep 20; }
                      f 7 2> /dev/null";
        exceeded(&world.sh(&["--processes", "20"], script), "processes", "20", COUNTING);
    }
}

#[test]
fn by_default_processes_and_scratch_are_limited_and_nothing_else() {
    for world in TIERS.map(World::on) {
        let ran = world.sh(&[], "for n in $(seq 300); do sleep 20 & done");
        ran.ok();
        let limits = ran.report["limits"].as_object().unwrap();
        assert_eq!(limits["processes"]["value"], 4096);
        assert!(limits["scratch_size"]["value"].as_u64() > Some(64 << 20));
        assert!(["memory", "timeout", "cpu", "output"].iter().all(|it| !limits.contains_key(*it)));
    }
}

#[test]
fn cpu_time_is_summed_over_processes() {
    needs!("python3");
    // No one of them comes near the limit, and with SIGCHLD ignored nobody is charged for them.
    for reaping in ["SIG_DFL", "SIG_IGN"] {
        let program = format!(
            "import os, signal, time\n\
             signal.signal(signal.SIGCHLD, signal.{reaping})\n\
             for _ in range(30):\n \
             if os.fork() == 0:\n  \
             while time.process_time() < 0.15: pass\n  \
             os._exit(0)\n \
             try: os.wait()\n \
             except ChildProcessError: pass\n\
             print('finished')"
        );
        for world in TIERS.map(World::on) {
            let ran = limited(&world, "cpu = '400ms'", &["python3", "-c", &program]);
            exceeded(&ran, "cpu", "400ms", &["sampling"]);
            assert_eq!(ran.stdout, "");
        }
    }
}

#[test]
fn waiting_takes_no_cpu_time() {
    for world in TIERS.map(World::on) {
        limited(&world, "cpu = '200ms'", &["sleep", "0.4"]).ok();
    }
}

#[test]
fn timeout() {
    for world in TIERS.map(World::on) {
        let ran = world.run(&["--timeout", "100ms"], &["sleep", "20"]);
        exceeded(&ran, "timeout", "100ms", &["supervisor"]);
        assert_eq!((ran.code, &ran.report["signal"]), (Some(124), &15.into()));
        world.run(&["--timeout", "60s"], &["true"]).ok();
    }
}

#[test]
fn a_timeout_cannot_be_ignored_or_stopped() {
    for world in TIERS.map(World::on) {
        let ran =
            world.sh(&["--timeout", "500ms"], "trap '' TERM; kill -STOP $$; sleep 20; echo late");
        exceeded(&ran, "timeout", "500ms", &["supervisor"]);
        assert_eq!((ran.code, &*ran.stdout), (Some(124), ""));
    }
}

#[test]
fn file_size() {
    for world in TIERS.map(World::on) {
        let write = |size| {
            limited(
                &world,
                "file_size = '1M'",
                &["sh", "-c", &format!("head -c {size} /dev/zero > f")],
            )
        };
        exceeded(&write("2M"), "file_size", "1M", &["rlimit"]);
        assert_eq!(world.read("f").len(), 1 << 20);
        write("1M").ok();
    }
}

#[test]
fn open_files() {
    needs!("python3");
    let argv = ["python3", "-c", "kept = [open('/dev/null') for _ in range(50)]"];
    for world in TIERS.map(World::on) {
        let ran = limited(&world, "open_files = 32", &argv);
        ran.failed_with("Too many open files");
        assert_eq!(ran.report["limits"]["open_files"]["enforced_by"], "rlimit");
        limited(&world, "open_files = 64", &argv).ok();
    }
}

#[test]
fn a_run_cannot_raise_its_rlimits() {
    for world in TIERS.map(World::on) {
        let set =
            |to| limited(&world, "open_files = 32", &["sh", "-c", &format!("ulimit -n {to}")]);
        set(33).failed_with("Operation not permitted");
        set(31).ok();
    }
}

#[test]
fn output_is_cut_at_the_limit() {
    for world in TIERS.map(World::on) {
        let ran = world.sh(&["--max-output", "10K"], "yes | head -c 10M; sleep 20");
        exceeded(&ran, "output", "10K", &["supervisor"]);
        assert_eq!(ran.stdout, "y\n".repeat(5 << 10));
        assert_eq!(world.sh(&["--max-output", "10K"], "yes | head -c 10K").stdout, ran.stdout);
        world.sh(&["--max-output", "10K"], "yes | head -c 10K").ok();
    }
}

#[test]
fn both_streams_share_the_output_limit() {
    for world in TIERS.map(World::on) {
        let ran = world.sh(&["--max-output", "10"], "printf @@@@@@; printf @@@@@@ >&2");
        exceeded(&ran, "output", "10", &["supervisor"]);
        assert_eq!((ran.stdout + &ran.stderr).matches('@').count(), 10);
    }
}
