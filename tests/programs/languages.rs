//! Interpreters, compilers and build tools.

use crate::common::{self, Host, Ran, TIERS, World, text};
use crate::needs;
use crate::output::prints;
use std::path::PathBuf;

#[track_caller]
fn python_prints(program: &str, expected: &str) {
    prints(&[], &["python3", "main.py"], &[("main.py", program)], expected);
}

#[track_caller]
fn node_prints(flags: &[&str], program: &str, expected: &str) {
    prints(flags, &["node", "main.js"], &[("main.js", program)], expected);
}

#[test]
fn python_multiprocessing() {
    needs!("python3");
    let program = r#"
import multiprocessing
from multiprocessing.shared_memory import SharedMemory

if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool, context.Manager() as manager:
            print(manager.list(pool.map(abs, [-1, -2]))[:], context.Value("i", 3).value)
    made = SharedMemory(create=True, size=1)
    made.buf[0] = 4
    opened = SharedMemory(made.name)
    print(opened.buf[0])
    made.unlink()
"#;
    python_prints(program, "[1, 2] 3\n[1, 2] 3\n[1, 2] 3\n4");
}

#[test]
fn python_asyncio_is_woken_from_another_thread() {
    needs!("python3");
    let program = r#"
import asyncio, threading

async def main():
    loop = asyncio.get_running_loop()
    woken = loop.create_future()
    threading.Thread(target=loop.call_soon_threadsafe, args=(woken.set_result, "woken")).start()
    child = await asyncio.create_subprocess_exec("true")
    print(await woken, await child.wait())

asyncio.run(main())
"#;
    python_prints(program, "woken 0");
}

#[test]
fn python_subprocess_tempfile_and_shutil() {
    needs!("python3");
    let program = r#"
import os, shutil, sqlite3, tempfile
from subprocess import DEVNULL, run

print(run(["cat"], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL).returncode)
with tempfile.TemporaryFile() as unnamed, tempfile.TemporaryDirectory() as dir:
    print(unnamed.write(b"abc"))
    shutil.copy2("main.py", dir)
    shutil.copytree(dir, "copy")
    print(os.listdir("copy"), os.stat("copy/main.py").st_mtime == os.stat("main.py").st_mtime)
print(*sqlite3.connect("db").execute("pragma journal_mode=wal").fetchone())
"#;
    python_prints(program, "0\n3\n['main.py'] True\nwal");
}

#[test]
fn python_knows_the_user() {
    needs!("python3");
    let outside = World::new().set_up("id -un");
    python_prints("import getpass; print(getpass.getuser())", &outside);
}

#[test]
fn python_resolves_localhost() {
    needs!("python3");
    python_prints("import socket; print(socket.gethostbyname('localhost'))", "127.0.0.1");
}

#[test]
fn python_makes_and_uses_a_venv() {
    needs!("python3");
    let has_pip = Ran::of(World::new().bare("python3").args(["-c", "import ensurepip"])).code;
    if !common::available(has_pip == Some(0), "python3-venv") {
        return;
    }
    for world in TIERS.map(World::on) {
        // Installing pip takes seconds, so it is done where more can go wrong.
        let pip = if world.host == Host::Docker { "--copies" } else { "--without-pip" };
        world.run(&[], &["python3", "-m", "venv", pip, ".venv"]).ok();
        let ran = world.run(&[], &[".venv/bin/python", "-c", "import sys; print(sys.prefix)"]);
        assert_eq!(ran.ok(), text(&world.project.join(".venv")));
    }
}

#[test]
fn node_children_and_workers() {
    needs!("node");
    let program = r#"
const { execSync, fork } = require("child_process");
const { Worker } = require("worker_threads");
if (process.send) process.send("fork", () => process.disconnect());
else fork(__filename).on("message", (forked) => {
    const code = "require('worker_threads').parentPort.postMessage('worker')";
    new Worker(code, { eval: true }).on("message", (worked) =>
        console.log(execSync("printf exec").toString(), forked, worked));
});
"#;
    node_prints(&[], program, "exec fork worker");
}

#[test]
fn node_serves_itself_on_loopback() {
    needs!("node");
    let program = r#"
const http = require("http");
const server = http.createServer((_, reply) => reply.end("served")).listen(0, "127.0.0.1", () =>
    http.get({ host: "127.0.0.1", port: server.address().port, agent: false }, (reply) =>
        reply.on("data", (body) => { console.log(`${body}`); server.close(); })));
"#;
    node_prints(&[], program, "served");
}

#[test]
fn node_runs_webassembly_under_a_memory_limit() {
    needs!("node");
    // Each memory reserves gigabytes of address space. The module exports a function that gives 42.
    let program = r#"
const memory = new WebAssembly.Memory({ initial: 16 });
const code = "0061736d010000000105016000017f03020100070501016600000a06010400412a0b";
const { exports: { f } } = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from(code, "hex")));
console.log(new Uint8Array(memory.buffer).fill(f())[99]);
"#;
    node_prints(&["--memory", "512M"], program, "42");
}

#[test]
fn java_runs_under_a_memory_limit() {
    needs!("javac", "java");
    let source =
        r#"class Main { public static void main(String[] a) { System.out.println(42); } }"#;
    let argv = ["sh", "-c", "javac Main.java && java Main"];
    prints(&["--memory", "512M"], &argv, &[("Main.java", source)], "42");
}

#[test]
fn make_builds_in_parallel_with_gcc_and_the_result_runs() {
    needs!("make", "gcc");
    let files = [
        ("Makefile", "main: main.o answer.o"),
        ("answer.c", "int answer = 42;"),
        ("main.c", "#include <stdio.h>\nextern int answer; int main() { printf(\"%d\", answer); }"),
    ];
    prints(&[], &["sh", "-c", "make -s -j4 CC=gcc && ./main"], &files, "42");
}

/// The variables that lead to the toolchain which runs these tests, from another home.
fn rust_environment() -> Vec<(&'static str, PathBuf)> {
    let given = |name| std::env::var_os(name).map(PathBuf::from);
    let home = std::env::home_dir().unwrap_or_default();
    let mut variables = vec![
        ("CARGO_HOME", given("CARGO_HOME").unwrap_or(home.join(".cargo"))),
        ("RUSTUP_HOME", given("RUSTUP_HOME").unwrap_or(home.join(".rustup"))),
    ];
    let passed = ["PATH", "RUSTUP_TOOLCHAIN", "CONDA_PREFIX"];
    variables.extend(passed.into_iter().filter_map(|name| Some((name, given(name)?))));
    variables
}

#[test]
fn cargo_builds_offline() {
    let version = World::new().bare("cargo").envs(rust_environment()).arg("--version").output();
    if !common::available(version.is_ok_and(|it| it.status.success()), "cargo") {
        return;
    }
    for world in TIERS.map(World::on) {
        world.file("Cargo.toml", "[package]\nname = 'answer'\nedition = '2021'");
        world.file("build.rs", r#"fn main() { println!("cargo:rustc-env=ANSWER=42") }"#);
        world.file("src/main.rs", r#"fn main() { println!(env!("ANSWER")) }"#);
        let argv = ["sh", "-c", "cargo build --offline --quiet && target/debug/answer"];
        let ran = Ran::of(world.command(&[], &argv).0.envs(rust_environment()));
        assert_eq!((ran.ok(), &*ran.stderr), ("42", ""));
    }
}
