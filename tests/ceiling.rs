//! A request can narrow its ceiling and never widen it.

mod common;

use common::*;
use fastrand::Rng;
use serde_json::{Value, json};
use stockade::{ErrorKind, Guarantee, Limit, Operation, Policy, Sandbox};

const PATHS: [&str; 14] = [
    ".",
    "a",
    "a/b",
    "a/b/file",
    "a/file",
    "c",
    "c/file",
    ".env",
    ".git",
    ".git/hooks",
    "~/data",
    "~/data/file",
    "~/data/inner",
    "~/.ssh",
];
const OTHER_TARGETS: [&str; 9] = [
    "new",
    "a/new",
    "a/b/new",
    "link",
    "a/.env",
    ".git/config",
    ".git/objects/new",
    "~/.ssh/id_rsa",
    "/etc/passwd",
];
const PROGRAMS: [&str; 3] = ["/bin/sh", "/bin/cat", "/usr/bin/env"];
const HOSTS: [&str; 8] = [
    "example.com",
    "example.com:22",
    "*.example.com",
    "*.example.com:*",
    "api.example.com:443",
    "*.api.example.com:22",
    "192.0.2.0/24:443",
    "192.0.2.1:*",
];
const LIMITS: [Limit; 3] = [Limit::Timeout, Limit::Processes, Limit::Memory];

fn some(random: &mut Rng, choices: &[&'static str], most: usize) -> Vec<&'static str> {
    (0..random.usize(..=most)).map(|_| choices[random.usize(..choices.len())]).collect()
}

/// A profile that grants up to `most` of each thing.
fn random_profile(random: &mut Rng, most: usize) -> Value {
    let bases =
        [&["workspace"][..], &["workspace"], &["strict"], &["system"], &["workspace", "git"]];
    let mut profile = json!({ "extends": random.choice(bases) });
    for key in ["read", "write", "deny", "protect"] {
        profile["filesystem"][key] =
            some(random, &PATHS[usize::from(key == "deny")..], most).into();
    }
    let mut rarely = |one_in| random.usize(..one_in) == 0;
    let (has_hosts, has_programs, has_limits, has_waiver) =
        (rarely(2), rarely(4), rarely(3), rarely(8));
    if has_hosts {
        profile["network"]["allow"] = some(random, &HOSTS, 2 * most).into();
    }
    if has_programs {
        profile["exec"]["allow"] = some(random, &PROGRAMS, 2 * most).into();
    }
    if has_limits {
        profile["limits"][random.choice(["timeout", "processes"]).unwrap()] =
            random.u32(1..9000).into();
    }
    if has_waiver {
        profile["without"] = json!([random.choice(Guarantee::ALL)]);
    }
    profile
}

/// Something that `policy` allows and `ceiling` does not.
fn excess(policy: &Policy, ceiling: &Policy) -> Option<String> {
    for path in PATHS.iter().chain(&OTHER_TARGETS).chain(&PROGRAMS) {
        let path = ceiling.working_directory().join(path.replace('~', ".."));
        let path = path.canonicalize().unwrap_or(path);
        for operation in [Operation::Read, Operation::Write, Operation::Exec] {
            let [mine, theirs] =
                [policy, ceiling].map(|it| it.judge_path(operation, &path).unwrap());
            // What is in scratch is the run's own.
            if mine.allowed && !theirs.allowed && !mine.rule.contains("scratch") {
                return Some(format!("{operation:?}: {mine:?}, {theirs:?}"));
            }
        }
    }
    for host in ["example.com", "api.example.com", "v1.api.example.com", "192.0.2.1", "192.0.2.2"] {
        let allows = |it: &Policy, port| it.judge_connection(&host.parse().unwrap(), port).allowed;
        if [22, 80, 443].into_iter().any(|port| allows(policy, port) && !allows(ceiling, port)) {
            return Some(host.into());
        }
    }
    let most = |it: &Policy, limit| it.limit(limit).unwrap_or(u64::MAX);
    let limit = LIMITS.into_iter().find(|&it| most(policy, it) > most(ceiling, it));
    let waiver = Guarantee::ALL.iter().find(|&&it| policy.waives(it) && !ceiling.waives(it));
    limit.map(|it| format!("{it:?}")).or(waiver.map(|it| format!("{it:?}")))
}

#[test]
fn nothing_allowed_under_a_ceiling_is_denied_by_the_ceiling_alone() {
    // The library takes its home and directory from the process, so this runs in one of its own.
    if std::env::var_os("IS_IN_WORLD").is_none() {
        let world = World::new();
        world.set_up(
            "mkdir -p a/b c .git/hooks .git/objects .git/refs ~/data/inner; ln -s ../data/file link
            touch a/b/file a/file a/.env c/file .env .git/config .git/HEAD ~/data/file",
        );
        let mut again = world.bare(std::env::current_exe().unwrap());
        let ran = Ran::of(again.arg("nothing_allowed_under").env("IS_IN_WORLD", "1"));
        return assert!(ran.code == Some(0) && ran.stdout.contains("1 passed"), "{}", ran.stdout);
    }
    let (mut random, mut accepted, mut refused) = (Rng::with_seed(7), 0, 0);
    for round in 0..100 {
        let (bound, file) = (random_profile(&mut random, 2), format!("../ceiling-{round}.toml"));
        std::fs::write(&file, toml::to_string(&bound).unwrap()).unwrap();
        let Ok(ceiling) = Sandbox::new().profile(&file).check() else { continue };
        for _ in 0..8 {
            let (request, cwd) =
                (random_profile(&mut random, 1), random.choice([".", ".", ".", "a"]).unwrap());
            let mut sandbox = Sandbox::new();
            sandbox.layer("request", serde_json::from_value(request.clone()).unwrap());
            match sandbox.ceiling(&file).current_dir(cwd).check() {
                Ok(policy) => {
                    assert_eq!(excess(&policy, &ceiling), None, "{request} in {cwd} under {bound}");
                    accepted += 1;
                }
                Err(error) => refused += u32::from(error.kind == ErrorKind::Ceiling),
            }
        }
    }
    assert!(accepted > 50 && refused > 50, "{accepted} accepted, {refused} refused");
}

fn ceiling(world: &World, rules: &str) -> String {
    format!("--ceiling={}", text(&world.file("../ceiling.toml", rules)))
}

#[test]
fn a_wider_request_is_refused_by_name_and_runs_under_a_wider_ceiling() {
    let world = World::new();
    world.set_up("mkdir ~/data; touch file");
    let cases = [
        ("--read=~/data", "", "filesystem.read = ['~/data']", "does not grant"),
        (
            "--write=~/data",
            "filesystem.read = ['~/data']",
            "filesystem.write = ['~/data']",
            "ceiling.toml",
        ),
        ("--read=file", "filesystem.deny = ['file']", "", "ceiling.toml"),
        ("--cwd=~/data", "", "filesystem.read = ['~/data']", "working directory"),
        (
            "--allow-host=*.example.com",
            "network.allow = ['api.example.com']",
            "network.allow = ['*.example.com:*']",
            "network.allow",
        ),
        (
            "--allow-private=10.0.0.0/8",
            "network.private = ['10.0.0.0/9']",
            "network.private = ['10.0.0.0/8']",
            "network.private",
        ),
        ("--host-port=4000", "", "network.host_ports = [4000]", "network.host_ports"),
        (
            "--allow-exec=/bin/sh",
            "exec.allow = ['/bin/cat']",
            "exec.allow = ['/bin/sh']",
            "exec.allow",
        ),
        ("--env=TOKEN", "", "env.pass = ['TOK*']", "env.pass"),
        ("--env=MODE=wild", "env.set.MODE = 'safe'", "", "MODE"),
        ("--env=LD_BIND_NOW=1", "exec.allow = ['/bin/sh']", "", "load code"),
        ("--timeout=2m", "limits.timeout = '1m'", "limits.timeout = '2m'", "timeout"),
        ("--without=syscalls", "", "without = ['syscalls']", "guarantee"),
    ];
    for (flag, narrow, wide, named) in cases {
        let ran = world.sh(&[&ceiling(&world, narrow), flag], "echo ran");
        ran.refused(125, named);
        assert_eq!(ran.report["error"]["kind"], "ceiling", "{flag}");
        assert_eq!(world.sh(&[&ceiling(&world, wide), flag], "echo ran").ok(), "ran");
    }
}

#[test]
fn the_kernel_holds_a_default_request_to_its_ceiling() {
    let world = World::new();
    world.set_up("mkdir sub; echo secret > sub/key; touch sub/kept");
    for (rules, script, error) in [
        ("extends = ['strict']", "touch file", "Read-only"),
        ("filesystem.deny = ['sub/key']", "cat $SUB/key", "Permission denied"),
        ("filesystem.protect = ['sub/kept']", "echo x > $SUB/kept", "Read-only"),
        ("exec.allow = ['/bin/sh']", "/bin/cat /dev/null", "Permission denied"),
    ] {
        for flags in [["--cwd=.", "--env=SUB=sub"], ["--cwd=sub", "--env=SUB=."]] {
            world.sh(&[&ceiling(&world, rules), flags[0], flags[1]], script).failed_with(error);
            world.sh(&flags, script).ok();
        }
    }
}

#[test]
fn a_ceiling_holds_without_namespaces() {
    let world = World::on(Host::Docker);
    world.sh(&["--ceiling=strict"], "touch file").failed_with("Permission denied");
    world.sh(&["--ceiling=workspace"], "touch file").ok();
}

#[test]
fn a_ceiling_gives_its_limits_and_variables_but_not_its_grants() {
    let world = World::new();
    world.set_up("mkdir ~/data; touch ~/data/file");
    let flag =
        ceiling(&world, "filesystem.read = ['~/data']\nlimits.output = 4\nenv.set.MODE = 'safe'");
    let ran = world.sh(&[&flag], "echo $MODE and more");
    assert_eq!((&*ran.stdout, &ran.report["limit"]), ("safe", &json!("output")));
    let probe = "test -e ~/data/file";
    world.sh(&[&flag], probe).failed_with("");
    world.sh(&[&flag, "--read=~/data"], probe).ok();
}

#[cfg(target_os = "linux")]
#[test]
fn a_stage_does_not_create_what_the_ceiling_protects() {
    let world = World::new();
    for (rules, lands) in [("filesystem.protect = ['deploy.sh']", false), ("", true)] {
        world.sh(&[&ceiling(&world, rules), "--stage=../stage"], "touch deploy.sh other").ok();
        Ran::of(&mut world.stockade(&["changes", "apply", "../stage"]));
        let exist = ["deploy.sh", "other"].map(|name| world.project.join(name).exists());
        assert_eq!(exist, [lands, true]);
        Ran::of(&mut world.stockade(&["changes", "discard", "../stage"])).ok();
    }
}

#[test]
fn a_refusal_tells_nothing_of_what_is_in_a_file_beyond_the_ceiling() {
    let (world, wrong) = (World::new(), "0".repeat(64));
    let file = world.script("../script", format!("#!/{SECRET}\n"));
    let digest = world.set_up("sha256sum ../script 2>/dev/null || shasum -a 256 ../script");
    world.file("pins.toml", format!("exec.pins.'~/script' = 'sha256:{wrong}'"));
    let sha256 = format!("--sha256={wrong}");
    for (flag, told) in [
        ("-ppins.toml", &digest[..64]),
        (&sha256, &digest[..64]),
        ("--allow-exec=~/script", SECRET),
    ] {
        let ran = world.run(&["--ceiling=workspace", flag], &[text(&file)]);
        ran.refused(125, "not readable under the ceiling");
        assert!(!ran.stderr.contains(told));
        assert!(world.run(&[flag], &[text(&file)]).stderr.contains(told), "{flag}");
    }
}

#[test]
fn a_run_cannot_rewrite_its_ceiling() {
    let world = World::new();
    world.file("ceiling.toml", "");
    world.sh(&[], "echo > ceiling.toml").ok();
    world.sh(&["--ceiling=ceiling.toml"], "echo > ceiling.toml").failed_with("Read-only");
}

#[test]
fn the_documented_tiers_nest() {
    let world = World::new();
    let allows = |tier: &str, flag: &str| {
        let ceiling =
            format!("--ceiling={}/examples/ceilings/{tier}.toml", env!("CARGO_MANIFEST_DIR"));
        world.run(&[&ceiling, flag], &["true"]).code == Some(0)
    };
    for (flag, expected) in [
        ("--timeout=10s", [true, true, true]),
        ("--write=.", [true, true, false]),
        ("--allow-host=api.example.com:443", [true, true, false]),
        ("--env=DEPLOY_TOKEN", [true, false, false]),
        ("--allow-host=example.org", [false, false, false]),
    ] {
        assert_eq!(["admin", "user", "guest"].map(|tier| allows(tier, flag)), expected, "{flag}");
    }
}
