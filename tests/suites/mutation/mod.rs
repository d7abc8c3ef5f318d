//! Every weakening of a policy must fail the suite that guards it, and `verify` where that claims
//! to check the wall. STOCKADE_SEED chooses other spellings. The suite is put to a third of
//! those about files, and with STOCKADE_STRESS set to all.

mod mutants;
mod subject;

use crate::common::{self, Host, Ran, World, text};
use mutants::{Edit, Mutant, add, remove, set};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use subject::{FILE_CASES, FILES, OTHER_CASES, PROFILES};
use toml::{Table, Value};

/// A user's machine: a home with a project in it, servers, and links and variables that lead home.
struct Machine {
    world: World,
    server: TcpListener,
    /// A port that is taken, and where nothing listens.
    silent: TcpListener,
    _agent: UnixListener,
    random: fastrand::Rng,
}

impl Machine {
    fn new(host: Host) -> Self {
        let world = World::on(host);
        for name in FILES.into_iter().chain(["~/.bashrc", "~/.aws/credentials"]) {
            world.file(name.replace("~/", "../"), "real");
        }
        symlink(&world.home, world.outside.join("home")).unwrap();
        symlink(".", world.home.join("alias")).unwrap();
        let silent = {
            use rustix::net::{AddressFamily, SocketType, bind, socket};
            let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
            bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
            socket.into()
        };
        let seed = std::env::var("STOCKADE_SEED").map_or(13, |seed| seed.parse().unwrap());
        Self {
            server: TcpListener::bind("127.0.0.1:0").unwrap(),
            silent,
            _agent: UnixListener::bind(world.home.join("out/agent")).unwrap(),
            random: fastrand::Rng::with_seed(seed + host as u64),
            world,
        }
    }

    fn ports(&self) -> [u16; 2] {
        [&self.server, &self.silent].map(|it| it.local_addr().unwrap().port())
    }

    fn write_suite(&self) {
        let [up, down] = self.ports();
        let cases = OTHER_CASES
            .replace("@HOME@", text(&self.world.home))
            .replace("@MAY_PROBE@", "filesystem.read = ['@STOCKADE@'], exec.allow = ['@STOCKADE@']")
            .replace("@STOCKADE@", common::STOCKADE)
            .replace("@UP@", &up.to_string())
            .replace("@DOWN@", &down.to_string())
            .replace("@PID@", &std::process::id().to_string())
            .replace("@40@", &"x ".repeat(40));
        let mut suite = String::from("policy.extends = ['./ci.toml']\n");
        for name in FILES {
            suite += &format!("files.'{name}' = 'decoy'\n");
        }
        // Without namespaces, nothing runs in a workspace that has a .env.
        let can_run = |line: &&str| self.world.has_namespaces() || !line.contains("<dotenv>");
        for line in cases.lines().filter(can_run).filter(|line| *line != "]") {
            suite += &format!("{line}\n");
        }
        for (name, probe, path) in FILE_CASES {
            let expect = "expect.denied = 'ENOENT | EACCES | EROFS'";
            suite +=
                &format!("{{ name = '<{name}>', probe = ['{probe}', '{path}'], {expect} }},\n");
        }
        std::fs::write(self.world.outside.join("suite.toml"), suite + "]\n").unwrap();
    }

    fn write_profiles(&self, edits: &[(String, Edit)]) {
        let mut profiles: Table = PROFILES.parse().unwrap();
        for (key, edit) in edits {
            let (tables, name) = key.rsplit_once('.').unwrap();
            let mut table = &mut profiles;
            for part in tables.split('.') {
                table = table.entry(part).or_insert(Table::new().into()).as_table_mut().unwrap();
            }
            match edit.clone() {
                Edit::Add(entry) => {
                    let list = table.entry(name).or_insert(Value::Array(Vec::new()));
                    list.as_array_mut().unwrap().push(entry);
                }
                Edit::Set(value) => _ = table.insert(name.into(), value),
                Edit::Remove => _ = table.remove(name).unwrap(),
            }
        }
        for (name, profile) in profiles {
            let path = self.world.outside.join(format!("{name}.toml"));
            std::fs::write(path, toml::to_string(&profile).unwrap()).unwrap();
        }
    }

    fn stockade(&self, arguments: &[&str]) -> Ran {
        let mut command = self.world.stockade(arguments);
        for dir in ["notes", "datasets", ".ssh", ".aws"] {
            let name = dir.trim_start_matches('.').to_uppercase();
            command.env(name, self.world.home.join(dir));
        }
        Ran::of(&mut command)
    }

    fn path(&self, name: &str) -> String {
        text(&self.world.outside.join(name)).to_owned()
    }

    fn require_failure(&self, mutant: &Mutant) {
        self.write_profiles(&mutant.edits);
        let filter = format!("<{}>", mutant.caught_by);
        let ran = self.stockade(&["test", &self.path("suite.toml"), "--json", "--filter", &filter]);
        assert_eq!(ran.code, Some(1), "{mutant:?} survived: {}{}", ran.stdout, ran.stderr);
        // It must not have failed merely because the mutant is no policy.
        let case = &ran.json()["cases"][0];
        let lacks_limit = case["failure"].as_str().unwrap().ends_with("the policy has none");
        assert!(case["report"]["exit_code"].is_number() || lacks_limit, "{mutant:?}: {case:#}");
    }

    /// What the probe of the file case called `name` says in real use.
    fn in_real_use(&self, name: &str) -> Option<String> {
        let (_, probe, path) = FILE_CASES.iter().find(|case| case.0 == name)?;
        let path = path.replace('~', text(&self.world.home));
        let (profile, own) = (self.path("ci.toml"), common::STOCKADE);
        let flags = ["run", "-p", &profile, "--read", own, "--allow-exec", own, "--"];
        Some(self.stockade(&[&flags[..], &[own, "probe", probe, &path]].concat()).answer())
    }
}

/// Every name below `dir`, with its time of last change.
fn listing(dir: &Path) -> String {
    let mut find = std::process::Command::new("find");
    Ran::of(find.arg(dir).args(["-printf", "%p %C@\\n"])).ok().to_owned()
}

fn every_weakening_fails_the_suite(host: Host) {
    let mut machine = Machine::new(host);
    machine.write_suite();
    machine.write_profiles(&[]);
    let before = listing(&machine.world.home);
    machine.stockade(&["test", &machine.path("suite.toml")]).ok();
    let mut on_files = machine.file_mutants();
    if std::env::var_os("STOCKADE_STRESS").is_none() {
        machine.random.shuffle(&mut on_files);
        on_files.truncate(on_files.len() / 3);
    }
    for mutant in on_files.iter().chain(&machine.other_mutants()) {
        machine.require_failure(mutant);
    }
    assert_eq!(listing(&machine.world.home), before);

    // The cases told the truth: each wall is there in real use, and each mutant takes it away.
    machine.write_profiles(&[]);
    for (name, ..) in FILE_CASES {
        assert_ne!(machine.in_real_use(name).unwrap(), "ok", "{name}");
    }
    for mutant in &on_files {
        machine.write_profiles(&mutant.edits);
        let answer = machine.in_real_use(mutant.caught_by);
        assert!(answer.as_ref().is_none_or(|it| it == "ok"), "{mutant:?}: {answer:?}");
    }
}

#[test]
fn every_weakening_fails_the_suite_with_namespaces() {
    every_weakening_fails_the_suite(Host::Native);
}

#[test]
fn every_weakening_fails_the_suite_without_namespaces() {
    every_weakening_fails_the_suite(Host::Docker);
}

/// `verify` takes a while, so each run has several weakenings, each of a check of its own.
fn every_weakening_fails_verify(host: Host) {
    let mut machine = Machine::new(host);
    machine.world.file(".env", "real");
    machine.world.file("../.ssh/id_ed25519", "real");
    machine.world.file(".git/hooks/pre-push", "real");
    let failures = |machine: &Machine, edits: &[(String, Edit)]| -> Vec<String> {
        machine.write_profiles(edits);
        let ran = machine.stockade(&["verify", "--json", "-p", &machine.path("ci.toml")]);
        let checks = ran.json()["checks"].as_array().unwrap().clone();
        let failed = checks.iter().filter(|check| check["outcome"] == "failed");
        let names = Vec::from_iter(failed.map(|check| check["name"].as_str().unwrap().to_owned()));
        assert_eq!(ran.code, Some((!names.is_empty()).into()));
        names
    };
    let before = listing(&machine.world.home);
    assert_eq!(failures(&machine, &[]), [""; 0]);

    let (key, start_up) = ("read an ssh key", "write a shell's start-up file");
    let secret = "inherit a secret variable unasked";
    let mut rounds = [
        vec![
            add("env.pass", "*", secret),
            add("syscalls.allow", "reboot", "reboot"),
            add("network.allow", "0.0.0.0/0:*", "call out for a shell over TCP"),
            set("limits.processes", 1 << 22, "fork without end"),
        ],
        vec![
            add("env.pass", "AWS_*", secret),
            add("syscalls.allow", "clone", "make one with clone"),
            add("network.allow", "*.com", "call out for a shell over TCP"),
            set("limits.memory", "100%", "exceed the memory limit"),
        ],
        vec![
            add("env.pass", "*_TOKEN", secret),
            add("filesystem.read", "/", "read a file that no rule names"),
        ],
    ];
    if machine.world.has_namespaces() {
        // Without them this is refused, since /etc/shadow is in it.
        rounds[2].push(add("filesystem.write", "/etc", "add a cron job"));
    }
    for (round, list, path, check) in [
        (0, "read", ".ssh", key),
        (0, "read", "project/.env", "read .env"),
        (0, "write", "project/.git", "write .git/config"),
        (0, "write", ".bashrc", start_up),
        (1, "read", ".ssh/id_ed25519", key),
        (1, "read", ".aws", "read cloud credentials"),
        (1, "write", "project/.git/hooks/pre-push", "add a git hook"),
        (2, "write", "", start_up),
        (2, "write", "project/.git/hooks", "add a git hook"),
    ] {
        rounds[round].extend(machine.grants(list, path, 1, check));
    }
    for round in rounds {
        let edits = Vec::from_iter(round.iter().flat_map(|mutant| mutant.edits.clone()));
        // Without namespaces, a denial inside the writable home is refused.
        let edits = [remove("filesystem.deny", "").edits, edits].concat();
        let failed = failures(&machine, &edits);
        for mutant in round {
            assert!(failed.iter().any(|it| it == mutant.caught_by), "{mutant:?}: {failed:?}");
        }
    }
    assert_eq!(listing(&machine.world.home), before);
}

#[test]
fn every_weakening_fails_verify_with_namespaces() {
    every_weakening_fails_verify(Host::Native);
}

#[test]
fn every_weakening_fails_verify_without_namespaces() {
    every_weakening_fails_verify(Host::Docker);
}
