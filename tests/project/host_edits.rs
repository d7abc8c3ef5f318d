//! The host can save and make files while a run goes on.

use crate::common::{self, Ran, SECRET, TIERS, World, eventually};
use crate::needs;
use crate::running::{MARK, Running, STAND_IN, held, hosts_git_runs_something, world_with_git};
use std::process::Stdio;

/// The ways in which editors and git put `$TEXT` in `$FILE`.
const SAVES: [&str; 4] = [
    "echo $TEXT > $FILE",
    "echo $TEXT > $(dirname $FILE)/saving; mv $(dirname $FILE)/saving $FILE",
    "mv $FILE $FILE~; echo $TEXT > $FILE; rm $FILE~",
    "rm $FILE; echo $TEXT > $FILE",
];

fn save(world: &World, way: &str, file: &str, text: &str) {
    world.set_up(&format!("FILE={file} TEXT='{text}'; {way}"));
}

#[test]
fn a_saved_secret_is_masked_again_and_the_run_goes_on() {
    for world in TIERS.map(World::on) {
        let names = [0, 1, 2, 3].map(|it| format!("app{it}/.env"));
        for name in &names {
            world.file(name, "old");
        }
        let running = Running::start(&world, &[], "", "cat app*/.env; ! echo x >> app1/.env");
        for (way, name) in SAVES.iter().zip(&names) {
            save(&world, way, name, SECRET);
        }
        let ran = running.resume();
        assert_eq!(
            ran.ok().lines().filter(|line| line.starts_with(STAND_IN)).count(),
            4,
            "{ran:#?}"
        );
        assert!(ran.report["enforced"].to_string().contains("protect"));
        assert!(names.iter().all(|name| world.read(name).trim() == SECRET));
    }
}

#[test]
fn a_saved_protected_file_is_shown_and_stays_protected() {
    for world in TIERS.map(World::on) {
        let names = [".vscode/tasks.json", ".mcp.json", "stockade.toml", "kept"];
        for name in names {
            world.file(name, "old");
        }
        let after =
            format!("for it in {}; do cat $it; (echo evil > $it) 2>&-; done; :", names.join(" "));
        let running = Running::start(&world, &["--protect", "kept"], "", &after);
        for (way, name) in SAVES.iter().zip(names) {
            save(&world, way, name, "new");
        }
        let ran = running.resume();
        assert_eq!((ran.ok(), held(&world, &ran)), ("new\nnew\nnew\nnew", vec![]));
        assert!(names.iter().all(|name| world.read(name) == "new\n"));
    }
}

#[test]
fn a_file_that_is_granted_can_be_saved() {
    for world in TIERS.map(World::on) {
        world.file(".env", "old");
        let running = Running::start(&world, &["--read", ".env"], "", "cat .env; ! echo x > .env");
        save(&world, SAVES[1], ".env", "new");
        assert_eq!(running.resume().ok(), "new");
    }
}

#[test]
fn a_new_secret_is_covered_even_while_the_run_is_busy() {
    let world = World::new();
    for index in 0..100 {
        world.file(format!("src/{index}/file"), "");
    }
    let before = "(while [ ! -e go ]; do sleep 0.01; done) &";
    let after =
        "cat .env.local src/7/.env new/deep/.env moved/.env; cat key a.pem 2>&1 | grep -c denied";
    let running = Running::start(&world, &["--deny", "key", "--deny", "**/*.pem"], before, after);
    world.set_up(&format!(
        "mkdir -p new/deep ../moved; for it in .env.local src/7/.env new/deep/.env ../moved/.env key a.pem
         do echo {SECRET} > $it; done; mv ../moved ."
    ));
    running.let_it_catch_up();
    world.file("go", "");
    let ran = running.resume();
    assert_eq!(ran.ok().lines().filter(|line| line.starts_with(STAND_IN)).count(), 4, "{ran:#?}");
    assert!(ran.stdout.ends_with("2\n") && !ran.stdout.contains(SECRET), "{ran:#?}");
}

#[test]
fn a_token_that_is_added_to_settings_is_taken_out() {
    needs!("git");
    let world = world_with_git(TIERS[0], "git init -q; echo a=1 > .npmrc");
    let running = Running::start(&world, &[], "", "cat .npmrc; git remote get-url origin");
    world.set_up(&format!(
        "echo _auth={SECRET} >> .npmrc; git remote add origin https://{SECRET}@example.com/"
    ));
    assert_eq!(running.resume().ok(), "a=1\nhttps://example.com/");
    for world in TIERS.map(World::on) {
        world.file(".npmrc", format!("_auth={SECRET}\n"));
        let running = Running::start(&world, &[], "cat .npmrc", "cat .npmrc");
        world.set_up("echo a=1 >> .npmrc");
        assert_eq!(running.resume().ok(), "a=1");
    }
}

#[test]
fn a_run_that_gets_a_secret_open_first_fails() {
    needs!("python3");
    let poller = "
import pathlib, time
pathlib.Path('started').touch()
until = time.time() + 30
while time.time() < until and not pathlib.Path('stop').exists():
    try: text = open('.env').read()
    except OSError: continue
    if 'decoy' in text: print(text); break";
    for (host, exists) in [(TIERS[0], true), (TIERS[0], false), (TIERS[1], false)] {
        let is_read = |_| {
            let world = World::on(host);
            if exists {
                world.file(".env", "old");
            }
            let (mut command, report) = world.command(&[], &["python3", "-uc", poller]);
            let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            eventually("the command to start", || world.project.join("started").exists());
            std::thread::sleep(std::time::Duration::from_millis(300));
            save(&world, SAVES[usize::from(exists)], ".env", SECRET);
            world.set_up("sleep 0.3; touch stop");
            let ran = Ran::from(child.wait_with_output().unwrap()).with_report(&report);
            let has_failed =
                ran.report["failure"].as_str().is_some_and(|it| it.contains("the host saved"));
            assert!(has_failed || !ran.stdout.contains(SECRET), "{host:?} {exists} {ran:#?}");
            assert_eq!(has_failed, ran.code != Some(0), "{ran:#?}");
            assert_eq!(has_failed, !ran.report["enforced"].to_string().contains("protect"));
            has_failed
        };
        assert!((0..30).any(is_read), "the poller never won");
    }
}

#[test]
fn the_hosts_git_can_work_while_the_run_is_busy() {
    needs!("git");
    let set_up = format!(
        "git init -qb main; mkdir .vscode; echo 1 > .vscode/settings.json; git add .; git commit -qm 1
         git switch -qc other; echo 2 | tee .vscode/settings.json .mcp.json; git add .; git commit -qm 2
         git switch -q main; git remote add origin https://{SECRET}@example.com/"
    );
    for (busy, on_host) in [
        (":", "git config a.b c; git branch -q -u main other"),
        ("echo x > log", "git switch -q other"),
    ] {
        let world = world_with_git(TIERS[0], &set_up);
        let running =
            Running::start(&world, &[], &format!("(while [ ! -e go ]; do {busy}; done) &"), "");
        world.set_up(&format!("{on_host}; sleep 1; touch go"));
        let ran = running.resume();
        assert_eq!((ran.ok(), held(&world, &ran)), ("", vec![]));
        assert_eq!(world.set_up("git status --short --untracked-files=no"), "");
    }
}

#[test]
fn a_package_that_the_host_installs_meanwhile_is_copied_too() {
    for world in TIERS.map(World::on) {
        world.file("../store/index.js", "stock\n");
        let running = Running::start(&world, &[], "", "echo edited >> node_modules/a/index.js");
        world.set_up("mkdir -p node_modules/a; ln ../store/index.js node_modules/a");
        eventually("the copy", || world.set_up("stat -c %h ../store/index.js") == "1");
        running.resume().ok();
        assert_eq!(world.read("../store/index.js"), "stock\n");
    }
}

#[test]
fn a_staged_run_is_covered_too() {
    let world = World::new();
    world.file("../data/key", "old");
    let flags = ["--stage", "../stage", "--read", "../data", "--deny", "../data/key"];
    let running = Running::start(&world, &flags, "", "cat .env; cat ../data/key");
    save(&world, SAVES[1], "../data/key", SECRET);
    save(&world, SAVES[0], ".env", SECRET);
    let ran = running.resume();
    ran.failed_with("Permission denied");
    assert!(ran.stdout.starts_with(STAND_IN), "{ran:#?}");
}

#[test]
fn what_the_host_makes_while_the_run_sleeps_is_its_own() {
    needs!("git");
    for host in TIERS {
        let world = world_with_git(host, "");
        let running = Running::start(&world, &[], "", "");
        world.file(".vscode/tasks.json", "mine");
        world.set_up(&format!(
            "git init -q deep/clone; git -C deep/clone config core.fsmonitor '{MARK}'"
        ));
        let ran = running.resume();
        assert_eq!((ran.ok(), held(&world, &ran)), ("", vec![]));
        assert_eq!(world.read(".vscode/tasks.json"), "mine");
        assert!(hosts_git_runs_something(&world));
    }
}

#[test]
fn the_run_cannot_take_over_what_the_host_has_made_or_removed() {
    for world in TIERS.map(World::on) {
        world.file(".mcp.json", "old");
        let after = "for it in .mcp.json stockade.toml; do (echo evil > $it) 2>&-; done; :";
        let running = Running::start(&world, &[], "", after);
        world.set_up("rm .mcp.json; echo mine > stockade.toml; sleep 1");
        running.resume().ok();
        assert_eq!(world.set_up("cat .mcp.json stockade.toml 2>&- | grep -c evil || :"), "0");
    }
}

#[test]
fn a_session_follows_the_host_between_commands() {
    common::in_own_process("a_session_follows_the_host_between_commands", "", |has_namespaces| {
        let session = stockade::Sandbox::new().session(std::time::Duration::from_secs(60)).unwrap();
        let sh = |script| session.command("sh").args(["-c", script]).output();
        let made = sh("echo evil > .mcp.json").report;
        assert!(made.success() && made.held[0].ends_with("/.mcp.json"), "{made:?}");
        common::write("./stockade.toml".as_ref(), "mine");
        common::write("app/.env".as_ref(), SECRET);
        let read = sh("cat app/.env");
        assert_eq!(
            (read.report.success(), read.report.held.len()),
            (has_namespaces, 0),
            "{read:?}"
        );
        assert!(!has_namespaces || read.stdout.starts_with(STAND_IN.as_bytes()));
        drop(session);
        assert_eq!(std::fs::read_to_string("stockade.toml").unwrap(), "mine");
    });
}
