//! A limit gets the right verdict on a loaded machine, and a meter that cannot see says so.
#![cfg(target_os = "linux")]

mod common;

use common::{Host, Ran, STOCKADE, TIERS, World, text};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const M: u64 = 1 << 20;

struct Trial {
    limit: &'static str,
    setting: String,
    how: &'static str,
    amount: u64,
    is_over: bool,
}

fn trial(random: &mut fastrand::Rng) -> Trial {
    let is_over = random.bool();
    let memory = ["keep", "free", "child keep", "child free", "mapping keep"];
    // Each limit, the ways to use it, its value, and the margins above and below that.
    let (limit, ways, value, above, below) = match random.u8(..8) {
        0..4 => ("memory", &memory[..], random.u64(12..40) * M, M / 2..2 * M, M..3 * M),
        4 => ("cpu", &["compute", "child compute"][..], random.u64(30..60), 1..10, 8..15),
        // A loaded machine may well be this late to wake a program.
        5 => ("timeout", &["sleep", "child sleep"][..], random.u64(300..350), 1..10, 200..250),
        _ => ("output", &["print", "child print"][..], random.u64(3..300_000), 1..3, 0..2),
    };
    let unit = if ["cpu", "timeout"].contains(&limit) { "ms" } else { "" };
    let how = random.choice(ways).unwrap();
    // A mapping that no sample sees can count for a sixteenth of its size.
    let slack = if how.contains("mapping") { 4 * M } else { 0 };
    Trial {
        limit,
        setting: format!("limits.{limit} = '{value}{unit}'"),
        how,
        amount: if is_over { value + random.u64(above) } else { value - slack - random.u64(below) },
        is_over,
    }
}

/// What is wrong with the verdict on `trial`, if anything.
fn judge(world: &World, trial: &Trial) -> Option<String> {
    world.file("../limit.toml", &trial.setting);
    let ran = world.run(&["-p", "../limit.toml"], &["./use", trial.how, &trial.amount.to_string()]);
    let report = &ran.report;
    let mut is_right = match trial.is_over {
        true => report["limit"] == trial.limit && ran.code != Some(0),
        false => report["status"] == "exited" && ran.code == Some(0),
    };
    if trial.limit == "memory" {
        let peak = report["usage"]["peak_memory_kb"].as_u64().unwrap_or(0) << 10;
        let allowed = report["limits"]["memory"]["value"].as_u64().unwrap();
        is_right &= (peak > allowed) == trial.is_over && (trial.is_over || peak + M > trial.amount);
    }
    let Trial { setting, how, amount, .. } = trial;
    (!is_right).then(|| format!("{:?}, {setting}, {how} {amount}: {}", world.host, report["usage"]))
}

/// `scripts/stress` runs 2,000.
#[test]
fn short_programs_near_their_limits_get_the_right_verdicts() {
    needs!("gcc");
    let each = if std::env::var_os("STOCKADE_STRESS").is_some() { 500 } else { 40 };
    let is_done = AtomicBool::new(false);
    let wrong = std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let workers = [0, 1, 2, 3].map(|seed| {
            scope.spawn(move || {
                let world = World::on(TIERS[seed % 2]);
                world.file("use.c", include_str!("verdicts.c"));
                world.set_up("gcc -o use use.c; head -c 64M /dev/zero > large");
                let mut random = fastrand::Rng::with_seed(seed as u64);
                Vec::from_iter((0..each).filter_map(|_| judge(&world, &trial(&mut random))))
            })
        });
        let results = workers.map(|worker| worker.join());
        is_done.store(true, Relaxed);
        results.map(Result::unwrap).concat()
    });
    assert!(wrong.is_empty(), "{} of {}: {wrong:#?}", wrong.len(), 4 * each);
}

/// Runs stockade as a user whose `/proc` hides the processes that it may not trace.
fn with_hidepid(world: &World, flags: &str, argv: &[&str]) -> Ran {
    let report = world.root.join("report");
    let lock = world.by_tier("", "echo 0 > /proc/sys/user/max_user_namespaces;");
    let script = format!(
        "mount -o remount,hidepid=ptraceable /proc; {lock} \
         exec setpriv --inh-caps -all --ambient-caps -all {STOCKADE} run --report {} {flags} -- \"$@\"",
        text(&report)
    );
    let mut command = world.bare("unshare");
    command.args(["--map-user=1000", "--map-group=1000", "--keep-caps", "-pf", "--mount-proc"]);
    let ran = Ran::of(command.args(["sh", "-ec", &script, "sh"]).args(argv)).with_report(&report);
    assert_eq!(ran.report["isolation"], world.by_tier("namespaces", "landlock"), "{ran:#?}");
    ran
}

const ALLOCATE: &str = "import time; kept = b'x' * 100 * 2**20; time.sleep(20)";

#[test]
fn limits_hold_where_proc_hides_init() {
    needs!("python3", "unshare", "setpriv");
    for world in TIERS.map(World::on) {
        let ran = with_hidepid(&world, "--memory 50M", &["python3", "-c", ALLOCATE]);
        assert!(ran.report["limit"] == "memory" && ran.report["signal"].is_number(), "{ran:#?}");
        with_hidepid(&world, "--memory 50M", &["python3", "-c", "import time; time.sleep(0.3)"])
            .ok();
    }
}

#[test]
fn a_run_that_cannot_be_measured_is_ended() {
    needs!("python3", "unshare", "setpriv");
    for world in TIERS.map(World::on) {
        // A program that cannot be read is not dumpable. Only root can still see into it.
        world.set_up("cp /bin/sleep closed; chmod 100 closed");
        let is_measured = world.has_namespaces() && common::is_root();
        let seconds = if is_measured { "0.5" } else { "20" };
        let ran = with_hidepid(&world, "--memory 50M", &["./closed", seconds]);
        assert_eq!(ran.code, Some(if is_measured { 0 } else { 137 }), "{ran:#?}");
        assert_eq!(ran.stderr.contains("could not be measured"), !is_measured);
        assert_eq!(ran.report["enforced"].to_string().contains("limits"), is_measured);
        with_hidepid(&world, "", &["./closed", "0.5"]).ok();
    }
}

#[test]
fn a_proc_of_another_pid_namespace_is_a_refusal() {
    needs!("unshare");
    let world = World::new();
    let mut command = world.bare("unshare");
    command.args(["-Urpf", STOCKADE, "run", "--memory", "50M", "true"]);
    Ran::of(&mut command).refused(125, "`limits` guarantee");
}

#[track_caller]
fn counts_as_memory(hosts: &[Host], program: &str) {
    let program = format!(
        "import ctypes, os, resource, socket, sys, threading, time\n\
         resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096)); M = 2**20\n\
         def memfd(): kept = os.memfd_create('m'); [os.write(kept, b'x' * M) for _ in range(60)]\n\
         {program}\n\
         time.sleep(int(sys.argv[1]))"
    );
    for world in hosts.iter().map(|&host| World::on(host)) {
        let ran = world.run(&["--memory", "32M"], &["python3", "-c", &program, "20"]);
        assert_eq!(ran.report["limit"], "memory", "{:?}: {ran:#?}", world.host);
        world.run(&["--memory", "512M"], &["python3", "-c", &program, "0"]).ok();
    }
}

#[test]
fn a_memfd_counts_however_it_is_hidden() {
    needs!("python3");
    counts_as_memory(&TIERS, "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0); memfd()");
    // close_range(2) with CLOSE_RANGE_UNSHARE gives a thread descriptors of its own.
    counts_as_memory(
        &TIERS,
        "def apart(): ctypes.CDLL(None).syscall(436, 999, 999, 2); memfd(); time.sleep(int(sys.argv[1]))\n\
         threading.Thread(target=apart).start()",
    );
}

#[test]
fn what_waits_in_pipes_and_sockets_counts_as_memory() {
    needs!("python3");
    counts_as_memory(
        &TIERS,
        "for _ in range(600): os.write(os.pipe2(os.O_NONBLOCK)[1], b'x' * 65536)",
    );
    counts_as_memory(
        &TIERS,
        "kept = [socket.socketpair() for _ in range(400)]\n\
         for end, _ in kept: end.send(b'x' * 150000, socket.MSG_DONTWAIT)",
    );
}

#[test]
fn a_closed_directory_does_not_hide_scratch() {
    let world = World::on(Host::Docker);
    let script = "cd $TMPDIR; mkdir -m 300 d; head -c 20M /dev/zero > d/f; sleep $0; stat -c %a d";
    for (size, seconds, limit) in
        [("8M", "20", "scratch_size".into()), ("1G", "0.2", serde_json::Value::Null)]
    {
        world.file("../size.toml", format!("limits.scratch_size = '{size}'"));
        let ran = world.run(&["-p", "../size.toml"], &["sh", "-c", script, seconds]);
        assert_eq!(ran.report["limit"], limit, "{ran:#?}");
        assert!(!limit.is_null() || ran.ok() == "300");
    }
}
