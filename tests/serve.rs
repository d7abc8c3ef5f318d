//! `stockade serve`, spoken to as a client would.
#![cfg(target_os = "linux")]

mod common;

use base64::{Engine, prelude::BASE64_STANDARD};
use common::*;
use serde_json::{Value, json};
use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

const WAITS: &str = "echo up; exec sleep 600";

/// Killed when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Client(BufReader<UnixStream>);

fn serve(world: &World, flags: &[&str]) -> (Process, Client) {
    serve_as(world.stockade(&["serve"]).args(flags))
}

fn serve_as(command: &mut Command) -> (Process, Client) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let theirs = OwnedFd::from(theirs);
    command.stdin(theirs.try_clone().unwrap()).stdout(theirs);
    (Process(command.spawn().unwrap()), Client::on(ours))
}

fn listen(world: &World, socket: &Path) -> Process {
    let mut command = world.stockade(&["serve", "--warm", "0", "--socket", text(socket)]);
    let server = Process(command.spawn().unwrap());
    eventually("the server to listen", || UnixStream::connect(socket).is_ok());
    server
}

fn sh(script: &str, mut params: Value) -> Value {
    params["argv"] = json!(["sh", "-c", script]);
    params
}

impl Client {
    fn on(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        Self(BufReader::new(stream))
    }

    fn at(socket: &Path) -> Self {
        Self::on(UnixStream::connect(socket).unwrap())
    }

    fn line(&mut self, line: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(&[line.as_ref(), b"\n"].concat()).unwrap();
    }

    fn send(&mut self, id: u64, method: &str, params: Value) {
        self.line(
            json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).to_string(),
        );
    }

    fn notify(&mut self, method: &str, id: u64) {
        self.line(json!({"jsonrpc": "2.0", "method": method, "params": {"id": id}}).to_string());
    }

    #[track_caller]
    fn next(&mut self) -> Value {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    #[track_caller]
    fn call(&mut self, method: &str, params: Value) -> Value {
        self.send(0, method, params);
        let answer = self.next();
        assert_eq!(answer["id"], 0, "{answer}");
        answer
    }

    #[track_caller]
    fn run(&mut self, script: &str, params: Value) -> Value {
        let mut answer = self.call("run", sh(script, params));
        assert!(answer["error"].is_null(), "{answer}");
        answer["result"].take()
    }

    /// The output of a script that must succeed.
    #[track_caller]
    fn ok(&mut self, script: &str, params: Value) -> String {
        let result = self.run(script, params);
        assert_eq!(result["exit_status"], 0, "{result}");
        result["stdout"].as_str().unwrap().trim_end().into()
    }

    /// Starts a script that says `up`, and waits until it has.
    #[track_caller]
    fn start(&mut self, id: u64, script: &str, mut params: Value) {
        params["stream"] = true.into();
        self.send(id, "run", sh(script, params));
        assert_eq!(self.next()["params"], json!({"id": id, "stream": "stdout", "data": "up\n"}));
    }

    /// The parameters of a run in a new session.
    #[track_caller]
    fn session(&mut self, params: Value) -> Value {
        let mut answer = self.call("session.open", params);
        assert!(answer["result"]["session"].is_number(), "{answer}");
        answer["result"].take()
    }
}

#[track_caller]
fn says(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|it| it.contains(part)), "expected {part:?} in {text}");
}

/// The state and parent of a process or thread.
fn stat(dir: &Path) -> Option<(String, u32)> {
    let stat = fs::read_to_string(dir.join("stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

fn children(parent: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let theirs = entries.filter(|it| stat(&it.path()).is_some_and(|it| it.1 == parent));
    theirs.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect()
}

fn name(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default().trim().into()
}

/// The sandboxes of a server.
fn inits(server: u32) -> Vec<u32> {
    children(server).into_iter().filter(|&pid| name(pid) != "stockade-forker").collect()
}

fn descendants(parent: u32) -> Vec<u32> {
    children(parent).into_iter().flat_map(|pid| [vec![pid], descendants(pid)].concat()).collect()
}

#[track_caller]
fn all_end(pids: &[u32]) {
    assert!(!pids.is_empty());
    let has_ended = |pid| stat(format!("/proc/{pid}").as_ref()).is_none_or(|it| it.0 == "Z");
    eventually("processes to end", || pids.iter().all(has_ended));
}

#[test]
fn input_and_output_are_binary_safe() {
    for world in TIERS.map(World::on) {
        let (_server, mut client) = serve(&world, &[]);
        let bytes = BASE64_STANDARD.encode(Vec::from_iter((0..=255).cycle().take(300_000)));
        assert!(
            client.ok("cat", json!({"stdin": {"base64": bytes}, "encoding": "base64"})) == bytes
        );
        let result = client.run(r"cat; printf '\377' >&2; exit 3", json!({"stdin": "é"}));
        let seen = ["stdout", "stderr", "exit_status"].map(|key| result[key].clone());
        assert_eq!(seen, [json!("é"), json!("\u{fffd}"), json!(3)]);
        assert_eq!(client.ok("cat; echo $WORD", json!({"env": {"WORD": "set"}})), "set");
    }
}

#[test]
fn a_bad_request_gets_an_error_and_the_server_goes_on() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let run =
        |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"run","params":{params}}}"#);
    for (line, code) in [
        ("{".to_owned(), -32700),
        ("[".repeat(100_000), -32700),
        ("[]".into(), -32600),
        (r#"{"id":1,"method":"run"}"#.into(), -32600),
        (r#"{"jsonrpc":"2.0","id":{},"method":"run"}"#.into(), -32600),
        ("x".repeat(16 << 20), -32600),
        ("x".repeat(17 << 20), -32600),
        (r#"{"jsonrpc":"2.0","id":1,"method":"walk"}"#.into(), -32601),
        (run("{}"), -32602),
        (run(r#"[["true"]]"#), -32602),
        (run(r#"{"argv":[]}"#), -32602),
        (run(r#"{"argv":["true"],"polcy":{}}"#), -32602),
        (run(r#"{"argv":["true"],"stdin":{"base64":"?"}}"#), -32602),
        (run(r#"{"argv":["true"],"session":7}"#), -32602),
        (run(r#"{"argv":["true"],"policy":{"extends":["../.ssh/id_rsa"]}}"#), -32602),
    ] {
        client.line(&line);
        assert_eq!(client.next()["error"]["code"], code, "{line:.80}");
    }
    client.line(b"\"\xff\"");
    assert_eq!(client.next()["error"]["code"], -32700);
    assert_eq!(client.run("\0", json!({}))["report"]["error"]["kind"], "usage");
    assert_eq!(client.run(&":".repeat(8 << 20), json!({}))["report"]["status"], "refused");
    assert_eq!(client.ok("echo alive", json!({})), "alive");
}

#[test]
fn a_notification_is_never_answered() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    for (method, params) in [("walk", json!({})), ("run", json!({})), ("cancel", json!(7))] {
        client.line(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string());
    }
    assert_eq!(client.ok("sleep 0.1; echo next", json!({})), "next");
}

#[test]
fn a_server_that_is_short_of_descriptors_says_that_it_is_busy() {
    for world in TIERS.map(World::on) {
        let script = format!("ulimit -n 1024; exec {STOCKADE} serve");
        let mut command = world.bare("sh");
        common::locks::pretend(world.host, &mut command);
        let (_server, mut client) = serve_as(command.args(["-c", &script]));
        (0..250).for_each(|id| client.send(id, "run", sh("sleep 1", json!({"stream": true}))));
        let (busy, ran): (Vec<_>, Vec<_>) =
            (0..250).map(|_| client.next()).partition(|it| it["error"]["code"] == -32001);
        assert!(!busy.is_empty() && ran.len() >= 32, "{} ran", ran.len());
        ran.iter().for_each(|it| assert_eq!(it["result"]["exit_status"], 0, "{it}"));
    }
}

#[test]
fn concurrent_runs_keep_their_output_apart_and_leave_nothing_behind() {
    let world = World::new();
    let (server, mut client) = serve(&world, &["--warm", "0"]);
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", server.0.id())).unwrap().count();
    client.call("cancel", json!({"id": 0}));
    let before = descriptors();
    (0..64).for_each(|id| client.send(id, "run", sh("cat", json!({"stdin": id.to_string()}))));
    for answer in (0..64).map(|_| client.next()) {
        assert_eq!(answer["result"]["stdout"], answer["id"].to_string(), "{answer}");
    }
    eventually("the runs to be gone", || {
        descriptors() <= before && children(server.0.id()).is_empty()
    });
}

#[test]
fn too_many_requests_are_turned_away() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &["--warm", "0"]);
    let mut params = client.session(json!({}));
    params["argv"] = json!(["sleep", "600"]);
    // The opening of the session may still count, so this can come one request early.
    (0..=256).for_each(|id| client.send(id, "run", params.clone()));
    assert_eq!(client.next()["error"]["code"], -32001);
}

#[test]
fn an_id_names_one_request_at_a_time() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    client.start(0, WAITS, json!({}));
    says(&client.call("run", sh("true", json!({})))["error"]["message"], "still running");
}

#[test]
fn a_stream_keeps_characters_whole_and_stays_within_its_window() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let params = json!({"stream": true, "window": 1, "stdin": "€".repeat(100_000)});
    client.send(1, "run", sh("cat", params));
    let (mut text, mut message) = (String::new(), client.next());
    // Were a second piece sent, it would come before this answer.
    assert_eq!(client.ok("echo other", json!({})), "other");
    while let Some(data) = message["params"]["data"].as_str() {
        text += data;
        client.notify("output.taken", 1);
        message = client.next();
    }
    assert!(text == "€".repeat(100_000));
    assert_eq!(
        (&message["result"]["exit_status"], &message["result"]["stdout"]),
        (&json!(0), &json!(""))
    );
}

#[test]
fn output_that_is_held_is_bounded() {
    let world = World::new();
    let ceiling = world.file("../ceiling.toml", "without = ['limits']");
    let (_server, mut client) = serve(&world, &["--ceiling", text(&ceiling)]);
    for params in [json!({}), json!({"policy": {"without": ["limits"]}, "env": {"A": "b"}})] {
        let result = client.run("yes xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx | head -c 20M", params);
        assert_eq!(result["report"]["limit"], "output");
        assert_eq!(result["stdout"].as_str().unwrap().len(), 16 << 20);
    }
}

#[test]
fn cancel_kills_that_run_alone() {
    for world in TIERS.map(World::on) {
        let (_server, mut client) = serve(&world, &[]);
        for params in [json!({}), client.session(json!({}))] {
            client.start(1, WAITS, params.clone());
            client.start(2, WAITS, params.clone());
            // This one is cancelled before it can have started.
            client.send(3, "run", sh("sleep 600", params));
            for id in [3, 2, 1] {
                client.notify("cancel", id);
                let answer = client.next();
                assert_eq!(
                    (&answer["id"], &answer["result"]["exit_status"]),
                    (&json!(id), &json!(137))
                );
            }
        }
        assert_eq!(client.call("cancel", json!({"id": 1}))["result"]["cancelled"], false);
    }
}

#[test]
fn everything_ends_with_the_client_or_the_server() {
    for (host, kills_server) in TIERS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let world = World::on(host);
        let (mut server, mut client) = serve(&world, &[]);
        let session = client.session(json!({}));
        client.ok("sleep 600 >/dev/null 2>&1 &", session);
        client.start(1, "sleep 600 & echo up; wait", json!({}));
        let all = descendants(server.0.id());
        if kills_server {
            server.0.kill().unwrap();
        } else {
            drop(client);
            assert!(server.0.wait().unwrap().success());
            // Not even a zombie, which a container with no init would keep.
            assert!(all.iter().all(|&pid| name(pid) != "stockade-forker"));
        }
        all_end(&all);
        eventually("scratch to go", || fs::read_dir(world.root.join("tmp")).unwrap().count() == 0);
    }
}

#[test]
fn a_client_of_the_socket_takes_only_its_own_runs_with_it() {
    let world = World::new();
    let socket = world.root.join("socket");
    let server = listen(&world, &socket);
    let (mut leaves, mut stays) = (Client::at(&socket), Client::at(&socket));
    let session = leaves.session(json!({}));
    // It stops reading with output still to come.
    leaves.send(1, "run", sh("yes", json!({"stream": true})));
    assert_eq!(leaves.next()["method"], "output");
    let theirs = descendants(server.0.id());
    says(&stays.call("run", sh("true", session))["error"]["message"], "no such session");
    stays.start(1, WAITS, json!({}));
    drop(leaves);
    all_end(&theirs);
    assert_eq!(stays.call("cancel", json!({"id": 2}))["result"]["cancelled"], false);
    stays.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(stays.next()["result"]["exit_status"], 137);
}

#[test]
fn the_socket_is_for_its_user_alone() {
    let world = World::new();
    let socket = world.project.join("socket");
    let mut server = listen(&world, &socket);
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let result = Client::at(&socket).run("touch other && rm other socket", json!({}));
    says(&result["stderr"], "cannot remove 'socket'");
    if is_root() {
        for path in socket.ancestors().take_while(|it| it.starts_with(&world.root)) {
            fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
        }
        let as_nobody = || {
            rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
            Client::at(&socket)
        };
        let mut stranger = std::thread::scope(|scope| scope.spawn(as_nobody).join().unwrap());
        assert_eq!(stranger.0.read(&mut [0]).unwrap(), 0);
    }
    Ran::of(&mut world.stockade(&["serve", "--socket", text(&socket)])).refused(125, "in use");
    assert_eq!(Client::at(&socket).ok("echo mine", json!({})), "mine");
    let pid = rustix::process::Pid::from_child(&server.0);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert_eq!((server.0.wait().unwrap().code(), socket.exists()), (Some(143), false));
}

/// Runs with `params` until one gets a sandbox that was there before it was asked for. Then waits
/// for the next to be built.
fn warm_up(server: &Process, client: &mut Client, params: &Value) {
    let server = server.0.id();
    let settled = || {
        let is_asleep = |pid: &u32| {
            let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            threads.filter_map(|it| stat(&it.path())).all(|it| it.0 == "S")
        };
        eventually("a warm sandbox", || {
            !inits(server).is_empty() && descendants(server).iter().chain([&server]).all(is_asleep)
        });
        inits(server)
    };
    client.ok("true", params.clone());
    eventually("a warm sandbox to be used", || {
        let waiting = settled();
        client.start(1, WAITS, params.clone());
        let is_used = waiting.into_iter().flat_map(children).any(|it| name(it) != "stockade-init");
        client.notify("cancel", 1);
        client.next();
        is_used
    });
    settled();
}

#[test]
fn a_warm_run_is_confined_as_a_cold_one_whatever_has_changed() {
    let reads_data = json!({"filesystem": {"read": ["~/data"]}});
    let profile = "mkdir -p ~/.config/stockade; cd ~/.config/stockade";
    let with_profile = |rules: &str| format!("({profile}; echo '{rules}' > mine.toml)");
    // What is there at first, the policy, what then changes, a probe, and what that then says.
    let cases = [
        ("", json!({}), "echo secret > .env", "cat .env", "Permission denied"),
        (
            "touch .env",
            json!({}),
            "echo secret > new; mv new .env",
            "cat .env",
            "Permission denied",
        ),
        ("touch .env", json!({}), "rm .env; echo secret > .env", "cat .env", "Permission denied"),
        ("", json!({}), "echo secret > real; ln -s real .env", "cat real", "Permission denied"),
        ("", json!({}), "mkdir .git", "touch .git/config", "Read-only"),
        ("mkdir .git", json!({}), "mv .git old; mkdir .git", "touch .git/config", "Read-only"),
        ("mkdir .git", json!({}), "rmdir .git; mkdir .git", "touch .git/config", "Read-only"),
        (
            "mkdir sub; touch sub/a.key",
            json!({"filesystem": {"deny": ["**/*.key"]}}),
            "echo secret > sub/b.key",
            "cat sub/b.key",
            "Permission denied",
        ),
        (
            "mkdir sub; touch sub/key",
            json!({"filesystem": {"deny": ["sub/key"]}}),
            "mv sub old; mkdir sub; echo secret > sub/key",
            "cat sub/key",
            "Permission denied",
        ),
        (
            "mkdir out",
            json!({"extends": ["strict"], "filesystem": {"write": ["out"]}}),
            "rmdir out; ln -s ../../outside out",
            "touch out/file",
            "link",
        ),
        (
            "touch ~/data/file",
            reads_data,
            "mv ~/data ~/old; mkdir ~/data",
            "cat ~/data/file",
            "No such file",
        ),
        (
            &(with_profile("") + "; echo secret > file"),
            json!({"extends": ["mine"]}),
            &with_profile(r#"filesystem.deny = ["file"]"#),
            "cat file",
            "Permission denied",
        ),
    ];
    for (at_first, policy, change, probe, expected) in cases {
        let world = World::new();
        world.set_up(&format!("mkdir ~/data; {at_first}"));
        let ceiling = world.file("../ceiling.toml", "filesystem.read = ['~/data']");
        let [(server, mut warm), (_server, mut cold)] =
            ["1", "0"].map(|count| serve(&world, &["--ceiling", text(&ceiling), "--warm", count]));
        let params = json!({ "policy": policy });
        warm_up(&server, &mut warm, &params);
        world.set_up(change);
        let [warm, cold] = [&mut warm, &mut cold].map(|client| {
            let result = client.run(probe, params.clone());
            let report = &result["report"];
            json!([result["exit_status"], result["stdout"], result["stderr"], report["error"]])
        });
        assert_eq!(warm, cold, "{change}");
        assert!(warm[0] != 0 && warm.to_string().contains(expected), "{change}: {warm}");
        world.set_up(&probe.replace("~/data", "~/old"));
    }
}

#[test]
fn a_warm_run_sees_what_the_host_has_mounted_since() {
    needs!("unshare", "nsenter", "mount");
    let world = World::new();
    world.file("sub/covered", "");
    let mut in_own_mounts = world.bare("unshare");
    let (server, mut client) = serve_as(in_own_mounts.args(["-Urm", STOCKADE, "serve"]));
    warm_up(&server, &mut client, &json!({}));
    assert_eq!(client.ok("ls sub", json!({})), "covered");
    let enter = format!("nsenter -t {} -U -m -w --preserve-credentials", server.0.id());
    world.set_up(&format!("{enter} mount -t tmpfs none sub"));
    assert_eq!(client.ok("ls sub", json!({})), "");
}

#[test]
fn a_warm_sandbox_is_used_once_and_for_its_own_policy() {
    let world = World::new();
    let (server, mut client) = serve(&world, &["--audit", "log"]);
    warm_up(&server, &mut client, &json!({}));
    let strict = json!({"policy": {"extends": ["strict"]}});
    says(&client.run("touch file", strict)["stderr"], "Read-only");
    for _ in 0..6 {
        client.ok("test ! -e /tmp/used && touch /tmp/used file", json!({}));
    }
}

#[test]
fn a_commands_own_variables_and_timeout_are_judged_alike_warm_or_cold() {
    let world = World::new();
    let ceiling = world.file("../ceiling.toml", "env.set.MODE = 'safe'\nlimits.timeout = '1m'");
    let [(_server, mut warm), (_other, mut cold)] =
        ["1", "0"].map(|count| serve(&world, &["--ceiling", text(&ceiling), "--warm", count]));
    let lax =
        json!({"env": {"set": {"MODE": "lax", "A": "policy's"}}, "limits": {"timeout": "1h"}});
    let cases = [
        (json!({"env": {"A": "one"}, "timeout": "5s"}), "one safe"),
        (json!({"env": {"A": "two"}}), "two safe"),
        (json!({}), " safe"),
        (json!({"env": {"MODE": "lax"}}), "wider than the ceiling"),
        (json!({"env": {"A=": ""}}), "name cannot be"),
        (json!({"timeout": "2m"}), "wider than the ceiling"),
        (json!({"policy": lax, "env": {"MODE": "safe"}, "timeout": "9s"}), "policy's safe"),
        (json!({"policy": lax, "env": {"MODE": "safe"}}), "wider than the ceiling"),
        (json!({"env": {"PATH": "/nowhere"}}), "not found in PATH"),
    ];
    for (params, expected) in cases.iter().chain(&cases) {
        let [warm, cold] = [&mut warm, &mut cold].map(|client| {
            let result = client.run("echo \"$A $MODE\"", params.clone());
            json!([result["stdout"], result["report"]["error"], result["report"]["limits"]])
        });
        assert_eq!(warm, cold, "{params}");
        assert!(warm.to_string().contains(expected), "{params}: {warm}");
    }
}

#[test]
fn the_server_outlives_whatever_it_keeps_waiting() {
    let world = World::new();
    let (server, mut client) = serve(&world, &[]);
    let commands = |server| Vec::from_iter(inits(server).into_iter().flat_map(children));
    for victims in [commands, inits, children] {
        warm_up(&server, &mut client, &json!({}));
        let victims = victims(server.0.id());
        world.set_up(&format!(
            "kill -9 {}",
            json!(victims).to_string().replace(['[', ',', ']'], " ")
        ));
        all_end(&victims);
        all_end(&inits(server.0.id()));
        for _ in 0..6 {
            says(&client.run("touch ~/file", json!({}))["stderr"], "Read-only");
        }
    }
}

#[test]
fn sandboxes_are_warm_again_after_namespaces_were_withheld_for_a_while() {
    needs!("unshare", "nsenter");
    let world = World::new();
    let (server, mut client) = serve_as(world.bare("unshare").args(["-r", STOCKADE, "serve"]));
    let allow = |count: u32| {
        let setting = format!("echo {count} > /proc/sys/user/max_user_namespaces");
        world.set_up(&format!(
            "nsenter --preserve-credentials -U -t {} sh -c '{setting}'",
            server.0.id()
        ))
    };
    warm_up(&server, &mut client, &json!({}));
    allow(0);
    eventually("the warm sandboxes to be used up", || {
        client.run(":", json!({}))["report"]["isolation"] == "landlock"
    });
    allow(100);
    warm_up(&server, &mut client, &json!({}));
    assert_eq!(client.run(":", json!({}))["report"]["isolation"], "namespaces");
}

#[test]
fn a_session_shares_scratch_and_background_processes_until_it_is_closed() {
    for world in TIERS.map(World::on) {
        let (server, mut client) = serve(&world, &["--warm", "0"]);
        let session = client.session(json!({}));
        client.ok("sleep 600 >/dev/null 2>&1 & echo $! > ${TMPDIR:-/tmp}/pid", session.clone());
        let theirs = descendants(server.0.id());
        let hasty = json!({"session": session["session"], "timeout": "50ms"});
        assert_eq!(client.run("sleep 600", hasty)["exit_status"], 124);
        let probe = "kill -0 $(cat ${TMPDIR:-/tmp}/pid)";
        client.ok(probe, session.clone());
        let other = client.session(json!({}));
        says(&client.run(probe, other)["stderr"], "No such file");
        assert_eq!(client.call("session.close", session.clone())["result"]["closed"], true);
        all_end(&theirs);
        says(&client.call("run", sh("true", session))["error"]["message"], "no such session");
    }
}

/// `/proc/self/exe`, as the interpreter of a sandbox's first program, is stockade on the host's mount.
#[test]
fn a_script_cannot_reach_the_servers_own_program_by_naming_it_as_its_interpreter() {
    for (host, is_listed) in
        [(Host::Native, false), (Host::Native, true), (Host::NoLandlock, false)]
    {
        let world = World::on(host);
        world.set_up(&format!("cp {} decoy; chmod 755 decoy", STOCKADE));
        // A suite, so that stockade goes on to read the next one, which never ends.
        world.script("script", "#!/proc/self/exe test\n[[case]]\nname = 'a'\nprobe = ['env', 'A']\nexpect.denied = 'EPERM'");
        let mut command = world.bare(world.project.join("decoy"));
        locks::pretend(host, &mut command);
        let (_server, mut client) = serve_as(command.arg("serve"));
        let listed =
            ["./decoy", "./script", "/bin/sh", "/bin/sleep", "/bin/chmod", "/usr/bin/mkfifo"];
        let session =
            client.session(json!({"policy": {"exec": {"allow": is_listed.then_some(listed)}}}));
        client.ok(
            "mkfifo /tmp/suite; exec 3<>/tmp/suite; sleep 600 >/dev/null 2>&1 &",
            session.clone(),
        );
        let start = json!({"argv": ["./script", "/tmp/suite"], "session": session["session"]});
        if host == Host::Native && !is_listed {
            says(
                &client.call("run", start)["result"]["report"]["error"]["message"],
                "Permission denied",
            );
            continue;
        }
        client.send(1, "run", start);
        let change = "until for exe in /proc/[0-9]*/exe; do test $exe -ef decoy && break; done; \
            do sleep 0.01; done; chmod 777 $exe; chmod 777 /proc/self/fd/4 4<$exe";
        let result = client.run(change, json!({"session": session["session"], "timeout": "30s"}));
        says(&result["stderr"], "Operation not permitted");
        assert_eq!(world.set_up("stat -c %a decoy; chmod 777 decoy"), "755");
    }
}

#[test]
fn a_program_is_refused_in_a_session_as_it_is_outside_one() {
    for world in TIERS.map(World::on) {
        let hidden = world.script(world.home.join("tool"), "#!/bin/sh");
        world.file("plain", "");
        world.set_up(text(&hidden));
        let (_server, mut client) = serve(&world, &[]);
        let session = client.session(json!({}));
        for (program, status) in
            [(text(&hidden), 126), ("./plain", 126), ("/usr", 126), ("./no", 127), ("no", 127)]
        {
            let [within, alone] = [&session["session"], &Value::Null].map(|session| {
                let result =
                    &client.call("run", json!({"argv": [program], "session": session}))["result"];
                json!([
                    result["exit_status"],
                    result["report"]["error"]["kind"],
                    result["report"]["denials"]
                ])
            });
            assert!(within == alone && within[0] == status, "{program}: {within} {alone}");
        }
        client.ok("true", session);
    }
}

#[test]
fn a_session_shares_its_loopback() {
    needs!("python3", "bash");
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let session = client.session(json!({}));
    let listens = "import socket, os, time; s = socket.create_server(('127.0.0.1', 4000))\n\
        os.write(1, b'up\\n'); time.sleep(600)";
    client.start(1, &format!("python3 -c \"{listens}\""), session.clone());
    let probe = "bash -c ': <>/dev/tcp/127.0.0.1/4000'";
    client.ok(probe, session);
    says(&client.run(probe, json!({}))["stderr"], "Connection refused");
}

#[test]
fn a_session_expires() {
    for world in TIERS.map(World::on) {
        let (server, mut client) = serve(&world, &["--warm", "0"]);
        let session = client.session(json!({"expiry": "500ms"}));
        // On a slow host it has expired already.
        assert_ne!(
            client.call("run", sh("sleep 600", session.clone()))["result"]["exit_status"],
            0
        );
        eventually("the session to go", || {
            client.call("run", sh("true", session.clone()))["error"]["code"] == -32602
        });
        assert_eq!(children(server.0.id()), [0; 0]);
    }
}

#[test]
fn requests_and_sessions_stay_under_the_ceiling() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let reads = json!({"policy": {"filesystem": {"read": [world.outside]}}});
    for wider in [reads.clone(), json!({"cwd": world.outside})] {
        assert_eq!(client.run("true", wider.clone())["report"]["error"]["kind"], "ceiling");
        assert_eq!(client.call("session.open", wider)["error"]["data"]["kind"], "ceiling");
    }
    let rules = "filesystem.read = ['../../outside']\nexec.allow = ['/bin/sh']\n\
        env.set.MODE = 'safe'\nlimits.timeout = '5m'";
    let ceiling = world.file("ceiling.toml", rules);
    let (_server, mut client) = serve(&world, &["--ceiling", text(&ceiling)]);
    client.ok("true", reads);
    assert_eq!(client.run("true", json!({"timeout": "6m"}))["report"]["error"]["kind"], "ceiling");
    let mut session = client.session(json!({}));
    for name in ["MODE", "LD_PRELOAD", "MODE=wild"] {
        session["env"] = json!({ name: "wild" });
        assert_eq!(client.call("run", sh("true", session.clone()))["error"]["code"], -32000);
        assert_eq!(
            client.run("true", json!({"env": session["env"]}))["report"]["status"],
            "refused"
        );
    }
    (session["env"], session["timeout"]) = (json!({"OTHER": "set"}), "1h".into());
    let result = client.run("echo $MODE $OTHER", session);
    assert_eq!(result["stdout"], "safe set\n");
    assert_eq!(result["report"]["limits"]["timeout"]["value"], 300_000);
}

#[test]
fn a_stage_is_reviewed_and_applied_only_where_the_ceiling_allows() {
    let world = World::new();
    let (_server, mut client) = serve(&world, &[]);
    let stage = json!({"stage": world.root.join("tmp/stage")});
    client.ok("echo new > file", stage.clone());
    says(&client.call("changes.diff", stage.clone())["result"]["changes"][0]["diff"], "+new");
    let (_guest, mut guest) = serve(&world, &["--ceiling", "strict"]);
    for method in ["changes.diff", "changes.apply", "changes.discard"] {
        assert_eq!(guest.call(method, stage.clone())["error"]["data"]["kind"], "ceiling");
    }
    assert!(!world.project.join("file").exists());
    client.call("changes.apply", stage.clone());
    assert_eq!(world.read("file"), "new\n");
    assert_eq!(client.call("changes.discard", stage)["result"], json!({}));
    let elsewhere = client.call("run", sh("true", json!({"stage": world.outside.join("stage")})));
    assert_eq!(elsewhere["error"]["data"]["kind"], "ceiling");
    assert_eq!(fs::read_dir(&world.outside).unwrap().count(), 0);
}

#[test]
fn a_diff_does_not_quote_a_file_that_the_ceiling_denies() {
    let world = World::new();
    world.file("key", SECRET);
    world.sh(&["--stage=../../tmp/stage"], "rm key").ok();
    let ceiling = world.file("../ceiling.toml", "filesystem.deny = ['key']");
    for (ceiling, is_quoted) in [(text(&ceiling), false), ("workspace", true)] {
        let (_server, mut client) = serve(&world, &["--ceiling", ceiling]);
        let answer = client.call("changes.diff", json!({"stage": "../../tmp/stage"}));
        assert_eq!(answer["result"]["changes"][0]["kind"], "deleted", "{answer}");
        assert_eq!(answer.to_string().contains(SECRET), is_quoted);
    }
}

#[test]
fn runs_are_audited_and_scrubbed_even_when_their_client_goes() {
    let world = World::new();
    let (mut server, mut client) = serve(&world, &["--audit", "log"]);
    for mut params in [json!({}), client.session(json!({}))] {
        (params["env"], params["scrub"]) = (json!({ "TOKEN": SECRET }), true.into());
        params["labels"] = json!({ "tool": "echo" });
        assert_eq!(client.ok(&format!("echo $TOKEN {SECRET}"), params), "[redacted] [redacted]");
    }
    client.start(1, WAITS, json!({}));
    drop(client);
    server.0.wait().unwrap();
    let log = world.read("log");
    let records: Vec<Value> = log.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!((records.len(), log.contains(SECRET)), (6, false));
    assert_eq!(records[3]["labels"], json!({"tool": "echo"}));
    assert_eq!(records[5]["report"]["signal"], 9);
}

/// A ceiling that allows [`TARGET`], and a proxy on loopback that stands in for it.
struct Approvable {
    proxy: String,
    ceiling: String,
}

const TARGET: &str = "192.0.2.1:443";
const PRIVATE: &str = "192.0.2.0/24";
const CONNECTS_TWICE: &str = "bash -c ': <>/dev/tcp/192.0.2.1/443; : <>/dev/tcp/192.0.2.1/443'";

impl Approvable {
    fn new(world: &World) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let _ = (stream.read(&mut [0; 999]), stream.write(b"HTTP/1.1 200 OK\r\n\r\n"));
            }
        });
        let rules = format!("[network]\nallow = ['{TARGET}']\nprivate = ['{PRIVATE}']");
        Self { proxy, ceiling: text(&world.file("../ceiling.toml", rules)).into() }
    }

    fn serve(&self, world: &World) -> (Process, Client) {
        serve_as(
            world.stockade(&["serve", "--ceiling", &self.ceiling]).env("https_proxy", &self.proxy),
        )
    }

    /// The report of `run --ask` on a terminal, where `typed` follows the question.
    fn ask_on_terminal(&self, world: &World, typed: &str) -> Value {
        use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let mut user = File::from(openpt(flags).unwrap());
        unlockpt(&user).unwrap();
        let terminal = File::from(ioctl_tiocgptpeer(&user, flags).unwrap());
        let mut command = world.bare("setsid");
        command.env("https_proxy", &self.proxy).args([
            "--ctty",
            STOCKADE,
            "run",
            "--ask",
            "--report",
            "../report",
        ]);
        command.args([
            "--ceiling",
            &self.ceiling,
            "--allow-private",
            PRIVATE,
            "sh",
            "-c",
            CONNECTS_TWICE,
        ]);
        command.stdin(terminal.try_clone().unwrap()).stdout(terminal.try_clone().unwrap());
        let mut run = Process(command.stderr(terminal).spawn().unwrap());
        drop(command);
        let mut shown = Vec::new();
        BufReader::new(&user).read_until(b']', &mut shown).unwrap();
        says(&String::from_utf8_lossy(&shown).into(), &format!("connect to {TARGET}? [y/N]"));
        user.write_all(typed.as_bytes()).unwrap();
        run.0.wait().unwrap();
        serde_json::from_str(&world.read("../report")).unwrap()
    }
}

fn approving() -> Value {
    json!({"approve": true, "policy": {"network": {"private": [PRIVATE]}}})
}

/// Starts a run that connects to [`TARGET`], and returns the id of its question.
fn ask(client: &mut Client) -> Value {
    client.send(1, "run", sh(CONNECTS_TWICE, approving()));
    let mut question = client.next();
    assert_eq!(question["params"], json!({"id": 1, "target": TARGET}), "{question}");
    question["id"].take()
}

#[track_caller]
fn expect(report: &Value, is_allowed: bool) {
    let expected = if is_allowed { json!([0, null]) } else { json!([1, TARGET]) };
    assert_eq!(json!([report["exit_code"], report["denials"][0]["target"]]), expected, "{report}");
}

#[test]
fn the_client_is_asked_once_about_a_host_within_the_ceiling() {
    needs!("bash");
    for world in TIERS.map(World::on) {
        let host = Approvable::new(&world);
        let (_server, mut client) = host.serve(&world);
        for answer in [json!(true), json!(false), json!("yes")] {
            let id = ask(&mut client);
            client.line(json!({"jsonrpc": "2.0", "id": id, "result": answer}).to_string());
            expect(&client.next()["result"]["report"], answer == true);
        }
        ask(&mut client);
        client.notify("cancel", 1);
        assert_eq!(client.next()["result"]["exit_status"], 137);
        let beyond = client.run(&CONNECTS_TWICE.replace("443", "444"), approving());
        assert_eq!(beyond["report"]["denials"][0]["target"], "192.0.2.1:444");
    }
}

#[test]
fn run_asks_on_the_terminal() {
    needs!("bash", "setsid");
    let world = World::new();
    let host = Approvable::new(&world);
    for (typed, is_allowed) in [("y\r", true), ("n\r", false), ("\r", false)] {
        expect(&host.ask_on_terminal(&world, typed), is_allowed);
    }
}

/// Both at once, since each takes as long as stockade waits.
#[test]
fn a_30_second_silence_means_no() {
    needs!("bash", "setsid");
    let world = World::new();
    let host = Approvable::new(&world);
    let (_server, mut client) = host.serve(&world);
    ask(&mut client);
    expect(&host.ask_on_terminal(&world, ""), false);
    expect(&client.next()["result"]["report"], false);
}
