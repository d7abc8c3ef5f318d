//! A rule or a profile works or is an error, and homes and planted links are known by what they are.
#![cfg(target_os = "linux")]

mod common;

use common::{Ran, SECRET, STOCKADE, TIERS, World, text};
use std::os::unix::fs::symlink;

#[test]
fn patterns_work_as_in_a_shell() {
    for world in TIERS.map(World::on) {
        let files =
            ["a.key", "b.pem", "{odd,name}"].map(|it| world.file(world.outside.join(it), SECRET));
        let open = world.file(world.outside.join("open"), "");
        for (pattern, denied) in [
            ("*.{key,pem}", &files[..2]),
            ("{a.key,b.pem}", &files[..2]),
            ("[^o{]*", &files[..2]),
            ("{odd,name}", &files[2..]),
        ] {
            let rule = format!("{}/{pattern}", text(&world.outside));
            let flags = ["--read", text(&world.outside), "--deny", &rule];
            for file in denied {
                world.denies(&flags, &["read", text(file)], "EACCES");
            }
            assert_eq!(world.probe(&flags, &["read", text(&open)]), "ok");
        }
        for rule in ["${DATA}/a.key", "$DATA/*.key", "$RELATIVE"] {
            let flags = ["--read", text(&world.outside), "--deny", rule];
            let (mut command, report) = world.command(&flags, &["cat", text(&files[0])]);
            command.env("DATA", &world.outside).env("RELATIVE", "../../outside/a.key");
            Ran::of(&mut command).with_report(&report).failed_with("Permission denied");
        }
    }
}

#[test]
fn a_pattern_that_would_match_nothing_is_an_error() {
    for world in TIERS.map(World::on) {
        for (pattern, cause) in [
            ("*.{key,pem", "has no }"),
            ("key{1..3}", "ranges"),
            ("!public", "negated"),
            ("*.@(key|pem)", "extended globs"),
            ("[[:digit:]]*", "character classes"),
            ("my\\ key", "backslash"),
            ("~root/.ssh", "only your own home"),
            ("absent/**.pem", "wildcards"),
            ("$NOT_SET/keys", "not set"),
            ("keys/$USER", "first part"),
        ] {
            for flag in ["--deny", "--protect"] {
                world.run(&[flag, pattern], &["true"]).refused(125, cause);
            }
        }
        world.run(&["--env", "A,B"], &["true"]).refused(125, "each name by itself");
        world.run(&["--device", "/dev"], &["true"]).refused(125, "name the devices");
        let checked = Ran::of(&mut world.stockade(&["check", "--deny", "*.pme"]));
        assert!(checked.stderr.contains("matches nothing"), "{checked:?}");
    }
}

#[test]
fn a_profile_is_never_silently_empty() {
    needs!("bash");
    for world in TIERS.map(World::on) {
        world.set_up("mkfifo ../fifo");
        world.run(&["-p", "../fifo"], &["true"]).refused(125, "a pipe that gave nothing");
        let rule = "echo 'env.set.GIVEN = \"yes\"'";
        for (before, profile, said) in [
            ("", &*format!("<({rule})"), "yes\n"),
            (&format!("(sleep 0.2; {rule} > ../fifo) &"), "../fifo", "yes\n"),
            ("", "<(false)", ""),
        ] {
            let mut bash = world.bare("bash");
            common::locks::pretend(world.host, &mut bash);
            let ran = Ran::of(
                bash.args(["-c", &format!("{before} {STOCKADE} run -p {profile} printenv GIVEN")]),
            );
            assert_eq!(
                (&*ran.stdout, ran.code),
                (said, Some(if said.is_empty() { 125 } else { 0 })),
                "{ran:?}"
            );
        }
        world.file("../.config/stockade/strict.toml", "");
        world.run(&["-p", "strict"], &["true"]).refused(125, "is a built-in profile");
    }
}

#[test]
fn a_time_can_have_a_fraction() {
    for world in TIERS.map(World::on) {
        world.file("time.toml", "limits.timeout = 1.5");
        let ran = world.run(&["-p", "time.toml"], &["true"]);
        assert_eq!((ran.ok(), &ran.report["limits"]["timeout"]["value"]), ("", &1500.into()));
        world.file("size.toml", "limits.memory = 1.5");
        world.run(&["-p", "size.toml"], &["true"]).refused(125, "is not a size");
    }
}

#[test]
fn a_home_is_known_whatever_the_variable_says() {
    for mut world in TIERS.map(World::on) {
        let real = std::mem::replace(&mut world.home, world.outside.clone());
        let token = world.file("../.config/gh/hosts.yml", SECRET);
        for (grant, file) in [(&real, &world.key), (&real.join(".config"), &token)] {
            world.denies(&["--read", text(grant)], &["read", text(file)], "EACCES");
        }
        let by_name = ["--read", text(world.key.parent().unwrap())];
        assert_eq!(world.probe(&by_name, &["read", text(&world.key)]), "ok");

        world.project = real;
        world.run(&[], &["cat", ".ssh/id_rsa"]).failed_with("Permission denied");
        world.file(".bashrc", "");
        world.run(&[], &["true"]).refused(125, "cannot be the workspace");
    }
}

#[test]
fn a_store_that_a_variable_has_moved_is_still_denied() {
    for world in TIERS.map(World::on) {
        let token = world.file(world.outside.join("gh/hosts.yml"), SECRET);
        let (mut command, report) =
            world.command(&["--read", text(&world.outside)], &["cat", text(&token)]);
        assert_eq!(Ran::of(&mut command).ok(), SECRET);
        let moved = Ran::of(command.env("XDG_CONFIG_HOME", &world.outside));
        moved.with_report(&report).failed_with("Permission denied");
    }
}

/// `stockade ARGUMENTS` where `/etc/passwd` holds only `accounts`, as the user 4242.
fn with_accounts(world: &World, accounts: &str, arguments: &str) -> std::process::Command {
    let passwd = world.file(world.root.join("passwd"), accounts);
    let lock = world.by_tier("", "echo 0 > /proc/sys/user/max_user_namespaces;");
    let script = format!(
        "mount --bind {} /etc/passwd; {lock} exec setpriv --inh-caps -all --ambient-caps -all {STOCKADE} {arguments}",
        text(&passwd)
    );
    let mut command = world.bare("unshare");
    command.args([
        "--map-user=4242",
        "--map-group=4242",
        "--keep-caps",
        "-m",
        "sh",
        "-ec",
        &script,
    ]);
    command
}

#[test]
fn another_accounts_home_is_a_home() {
    needs!("unshare", "setpriv");
    for world in TIERS.map(World::on) {
        let theirs = world.outside.join("ada");
        let key = world.file(theirs.join(".npmrc"), SECRET);
        let account = format!("ada:x:1001:1001::{}:/bin/sh\n", text(&theirs));
        let read = format!("run --read {} cat {}", text(&world.outside), text(&key));
        assert!(Ran::of(&mut with_accounts(&world, &account, &read)).stderr.contains("cat: "));
        assert_eq!(Ran::of(&mut with_accounts(&world, "", &read)).ok(), SECRET);
        let work = format!("run --cwd {} true", text(&theirs));
        Ran::of(&mut with_accounts(&world, &account, &work))
            .refused(125, "cannot be the workspace");
    }
}

#[test]
fn a_user_with_no_home_can_run() {
    needs!("unshare", "setpriv");
    for world in TIERS.map(World::on) {
        let mut command = with_accounts(&world, "", "run printenv HOME");
        let home = Ran::of(command.env_remove("HOME")).ok().to_owned();
        assert!(home.ends_with(world.by_tier("/nonexistent", "/home")), "{home}");
    }
}

#[test]
fn stockade_writes_through_no_link_that_a_run_left() {
    for world in TIERS.map(World::on) {
        let kept = world.file(world.outside.join("r"), "kept");
        world.sh(&[], &format!("ln -s {} out; mkfifo pipe", text(&world.outside))).ok();
        let from_above =
            |arguments: &[&str]| Ran::of(world.stockade(arguments).current_dir(&world.home));
        for flag in ["--report", "--audit", "--stage"] {
            let ran = from_above(&["run", "--cwd", "project", flag, "project/out/r", "true"]);
            ran.refused(125, "a link that a run could have made");
        }
        let serve = from_above(&["serve", "--cwd", "project", "--socket", "project/out/s"]);
        serve.refused(125, "a link that a run could have made");
        assert_eq!(world.read(&kept), "kept");
        world.run(&["--audit", "pipe"], &["true"]).refused(125, "not a regular file");
        from_above(&["run", "--cwd", "project", "--report", "project/pipe", "true"])
            .refused(125, "nothing is reading");

        // No run is given the home directory, so a link there is the user's.
        symlink(&world.outside, world.home.join("out")).unwrap();
        from_above(&["run", "--cwd", "project", "--report", "out/r", "true"]).ok();
        assert!(world.read(&kept).contains("exited"));

        world.file(".git/config", "");
        for flags in [["--cwd", "project/out"], ["--read", "../home/project/out"]] {
            let elsewhere = ["run", "--cwd", text(&world.outside)];
            let start = if flags[0] == "--cwd" { &elsewhere[..1] } else { &elsewhere };
            let ran = from_above(&[start, &flags, &["-p", "system", "true"]].concat());
            ran.refused(125, "a link that a run could have made");
        }
    }
}

#[test]
fn checking_a_policy_changes_nothing_on_the_host() {
    let world = World::new();
    let mut sandbox = stockade::Sandbox::new();
    sandbox.current_dir(&world.project).audit(world.project.join("log"));
    sandbox.check().unwrap();
    assert!(!world.project.join("log").exists());
    assert!(sandbox.command("true").output().report.success());
    assert_eq!(world.read("log").lines().count(), 2);

    let why = ["why", "--write", "~", "write", "~/.config/stockade/next.toml"];
    assert!(Ran::of(&mut world.stockade(&why)).stdout.starts_with("denied"));
    assert!(!world.home.join(".config").exists());
}

#[test]
fn a_library_session_checks_variables_as_the_server_does() {
    let world = World::new();
    let ceiling = world.file("../ceiling.toml", "exec.allow = ['/usr/bin/env']");
    let mut sandbox = stockade::Sandbox::new();
    sandbox.ceiling(ceiling).rules().extends = Some(vec!["system".into()]);
    let session = sandbox.session(std::time::Duration::from_secs(60)).unwrap();
    let run = |name| session.command("/usr/bin/env").env(name, "x.so").output().report;
    assert_eq!(run("LD_PRELOAD").error.unwrap().kind, stockade::ErrorKind::Ceiling);
    assert!(run("OTHER").success());
}
