//! Asking the client, or the terminal, to approve a connection.

use crate::client::{Client, Process, says, serve_as, sh};
use crate::common::{self, STOCKADE, TIERS, World, text};
use crate::needs;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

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
