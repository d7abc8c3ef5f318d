//! Seatbelt's walls, each watched denying and then allowing.
#![cfg(target_os = "macos")]

mod common;

use common::{Ran, SECRET, World, eventually, text};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

const DENIED: &str = "Operation not permitted";

fn is_alive(world: &World, pid: &str) -> bool {
    Ran::of(world.bare("kill").args(["-0", pid])).code == Some(0)
}

/// The port of a server that answers each request with the secret.
fn serve() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(client, "HTTP/1.0 200 OK\r\n\r\n{SECRET}");
        }
    });
    port.to_string()
}

#[test]
fn the_default_profile_runs_and_says_what_it_enforces() {
    let world = World::new();
    let ran = world.sh(&[], r#"echo made > file && echo private > "$TMPDIR/f" && echo "$TMPDIR""#);
    assert!(ran.ok().starts_with("/private/tmp/") && !Path::new(ran.ok()).exists());
    assert_eq!(world.read("file"), "made\n");
    assert_eq!(ran.report["isolation"], "seatbelt");
    assert_eq!(
        ran.report["enforced"],
        json!(["files", "metadata", "protect", "network", "limits"])
    );
    assert_eq!(ran.report["waived"], json!([]));
}

#[test]
fn files_outside_the_grants_cannot_be_read_or_changed() {
    let world = World::new();
    let file = world.file("../../outside/file", SECRET).canonicalize().unwrap();
    let (file, outside) = (text(&file), text(&world.outside));
    world.run(&[], &["cat", file]).failed_with(DENIED);
    assert_eq!(world.run(&["--read", outside], &["cat", file]).ok(), SECRET);
    for argv in [&["chmod", "600", file][..], &["rm", "-f", file]] {
        world.run(&["--read", outside], argv).failed_with(DENIED);
        world.run(&["--write", outside], argv).ok();
    }
}

#[test]
fn a_denied_file_cannot_be_freed() {
    for script in
        ["cat a/b/key", "mv a/b/key k && cat k", "mv a c && cat c/b/key", "ln a/b/key k && cat k"]
    {
        let world = World::new();
        world.file("a/b/key", SECRET);
        world.sh(&["--deny", "a/b/key"], script).failed_with(DENIED);
        assert_eq!(world.sh(&[], script).ok(), SECRET);
    }
}

#[test]
fn the_git_directory_is_read_only() {
    let world = World::new();
    world.file(".git/config", "");
    for script in ["echo x >> .git/config", "mv .git old"] {
        world.sh(&[], script).failed_with(DENIED);
        world.sh(&["--without", "protect"], script).ok();
    }
}

#[test]
fn the_network_is_closed_but_for_what_is_named() {
    let (world, port) = (World::new(), serve());
    let fetch = format!("curl -sSf http://127.0.0.1:{port}/");
    world.sh(&[], &fetch).failed_with("curl: (7)");
    world.sh(&["--publish", &port], &fetch).failed_with("curl: (7)");
    assert_eq!(world.sh(&["--host-port", &port], &fetch).ok(), SECRET);

    let by_proxy = format!(r#"{fetch} --noproxy '' --proxy "$STOCKADE_PROXY""#);
    let refused = world.sh(&["--allow-host", "example.com"], &by_proxy);
    refused.failed_with("403");
    assert_eq!(refused.report["denials"][0]["target"], format!("127.0.0.1:{port}"));
    let flags = ["--allow-host", "example.com", "--host-port", &port];
    assert_eq!(world.sh(&flags, &by_proxy).ok(), SECRET);
}

#[test]
fn outside_processes_cannot_be_signalled() {
    let (world, script) = (World::new(), format!("kill -CONT {}", std::process::id()));
    world.sh(&[], &script).failed_with(DENIED);
    world.sh(&["--without", "processes"], &script).ok();
}

#[test]
fn a_job_in_its_own_group_ends_with_the_run() {
    let world = World::new();
    let ran = world.sh(&[], "set -m; sleep 100 >/dev/null 2>&1 & echo $!");
    eventually("the job to end", || !is_alive(&world, ran.ok()));
}

#[test]
fn killing_stockade_leaves_nothing() {
    let world = World::new();
    let (mut command, _) = world.command(&[], &["sh", "-c", r#"echo $$ "$TMPDIR"; sleep 100"#]);
    let (mut stockade, mut line) = (command.stdout(Stdio::piped()).spawn().unwrap(), String::new());
    BufReader::new(stockade.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let (pid, scratch) = line.trim_end().split_once(' ').unwrap();
    let remains = || [is_alive(&world, pid), Path::new(scratch).exists()];
    assert_eq!(remains(), [true; 2]);
    stockade.kill().and_then(|()| stockade.wait()).unwrap();
    eventually("the sandbox to go", || remains() == [false; 2]);
}

#[test]
fn limits_end_the_run_and_are_named() {
    let world = World::new();
    for (flags, script, limit) in [
        (["--timeout", "200ms"], "sleep 2", "timeout"),
        (["--processes", "3"], "for _ in 1 2 3 4; do sleep 2 & done; wait", "processes"),
        (["--memory", "20M"], "x=$(head -c 50000000 /dev/zero | tr '\\0' x); sleep 2; :", "memory"),
    ] {
        assert_eq!(world.sh(&flags, script).report["limit"], limit);
        world.sh(&[], script).ok();
    }
}

#[test]
fn a_refusal_is_not_taken_for_the_command_s_own_exit() {
    let world = World::new();
    world.script("orphan", "#!/no/such/interpreter\n");
    world.run(&[], &["./orphan"]).refused(126, "cannot run");
    world.run(&["--explain"], &["true"]).refused(125, "needs Linux");
    world.run(&["--sha256", &"0".repeat(64)], &["true"]).refused(126, "pins");
    let ran = world.sh(&[], "exit 71");
    assert_eq!((ran.code, &ran.report["status"]), (Some(71), &json!("exited")));
}

#[test]
fn everyday_programs_start_and_print_nothing_of_their_own() {
    let python = "from multiprocessing.shared_memory import SharedMemory; import socket
SharedMemory(create=True, size=8).unlink(); print(socket.gethostbyname('localhost'))";
    for (argv, expected) in [
        (["python3", "-c", python], "127.0.0.1"),
        (["node", "-p", "process.memoryUsage().rss > 0"], "true"),
        (["sh", "-c", "git init -q new && git -C new symbolic-ref -q HEAD | cut -c -4"], "refs"),
        (["zsh", "-c", "cat <<< here"], "here"),
    ] {
        let world = World::new();
        let path = std::env::var_os("PATH").unwrap();
        let ran = Ran::of(world.command(&[], &argv).0.env("PATH", path));
        assert_eq!((ran.ok(), &*ran.stderr), (expected, ""), "{argv:?}");
    }
}
