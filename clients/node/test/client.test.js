import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { basename } from "node:path";
import { test } from "node:test";
import { Client, run, session, stage } from "../dist/index.js";

const root = fs.realpathSync(fs.mkdtempSync(`${tmpdir()}/stockade-test`));
for (const dir of ["home/project", "tmp"]) fs.mkdirSync(`${root}/${dir}`, { recursive: true });
Object.assign(process.env, { HOME: `${root}/home`, TMPDIR: `${root}/tmp`, PATH: "/usr/bin:/bin" });
process.chdir(`${root}/home/project`);
process.on("exit", () => fs.rmSync(root, { recursive: true }));

const sh = (script) => ["sh", "-c", script];
const WAITS = sh("echo up; exec sleep 600");

function file(name, text) {
  fs.writeFileSync(`${root}/${name}`, text);
  return `${root}/${name}`;
}

test("a run gives its status, output and report", async () => {
  const options = { input: "é\ud800", env: { WORD: "w" }, text: true };
  const { returncode, stdout, stderr, report } = await run(sh("cat; echo $WORD >&2; exit 3"), options);
  assert.deepEqual([returncode, stdout, stderr, report.status], [3, "é\ufffd", "w\n", "exited"]);
  const input = Buffer.from(Array.from({ length: 1 << 20 }, (_, at) => at % 256));
  assert.ok(input.equals((await run(["cat"], { input })).stdout));
});

test("every outcome has the status of the command line", async () => {
  assert.equal((await run(sh("kill -TERM $$"))).returncode, 143);
  assert.equal((await run(WAITS, { timeout: 50 })).returncode, 124);
  await assert.rejects(run(["no-such-program"], { check: true }), (it) => it.result.returncode === 127);
});

test("widening takes a ceiling", async () => {
  const argv = ["cat", file("home/decoy", "decoy")];
  const options = { policy: { filesystem: { read: ["~/decoy"] } }, text: true };
  assert.match((await run(argv, { text: true })).stderr, /No such file/);
  assert.equal((await run(argv, options)).report.error.kind, "ceiling");
  const ceiling = file("reads.toml", 'filesystem.read = ["~/decoy"]');
  assert.equal((await run(argv, { ...options, ceiling })).stdout, "decoy");
});

test("any directory works, and a server that is in use outlasts newer ones", async () => {
  const first = await session();
  for (let count = 0; count < 10; count++) {
    const cwd = fs.mkdtempSync(`${root}/other`);
    assert.equal((await run(["pwd"], { cwd, text: true })).stdout, `${cwd}\n`);
  }
  assert.equal((await first.run(["true"])).returncode, 0);
  await first.close();
  await assert.rejects(first.run(["true"]), /closed/);
});

test("mistakes are errors, and the server goes on", async () => {
  await assert.rejects(run(["true"], { timout: 1 }), /timout/);
  await assert.rejects(run(["cat"], { input: Buffer.alloc(16 << 20) }), /16 MiB/);
  await assert.rejects(run(["true"], { ceiling: "no-such-ceiling" }), /no-such-ceiling/);
  assert.throws(() => new Client({ cieling: "strict" }), /cieling/);
  assert.equal((await run(["true"])).returncode, 0);
});

test("a session shares its scratch, and takes more runs than the server does at once", async () => {
  const shared = await session();
  await shared.run(sh("printf kept > ${TMPDIR:-/tmp}/note"), { check: true });
  const numbers = [...Array(400).keys()];
  const runs = numbers.map((it) => shared.run(sh(`cat \${TMPDIR:-/tmp}/note; echo ${it}`), { text: true }));
  assert.deepEqual((await Promise.all(runs)).map((it) => it.stdout), numbers.map((it) => `kept${it}\n`));
  await shared.close();
});

test("output streams in order to a callback that waits", async () => {
  let text = "";
  const onOutput = async (_, data) => {
    if (!text) await run(["true"]);
    text += data;
  };
  await run(["seq", "500000"], { text: true, onOutput });
  assert.ok(text === execFileSync("seq", ["500000"], { encoding: "utf8", maxBuffer: Infinity }));
});

test("an abort, or a callback that throws, kills the command first", async () => {
  const [controller, reason, audit] = [new AbortController(), new Error("enough"), `${root}/log`];
  await assert.rejects(run(WAITS, { audit, signal: controller.signal, onOutput: () => controller.abort(reason) }), reason);
  await assert.rejects(run(WAITS, { audit, onOutput: () => Promise.reject(reason) }), reason);
  await assert.rejects(run(WAITS, { audit, signal: controller.signal }), reason);
  const records = fs.readFileSync(audit, "utf8").trim().split("\n");
  assert.deepEqual(records.map((it) => JSON.parse(it).report?.signal), [undefined, 9, undefined, 9]);
});

test("a dead server is replaced, and a closed one is not", async () => {
  const client = new Client();
  await assert.rejects(client.run(WAITS, { onOutput: () => process.kill(client.pid, "SIGKILL") }), /SIGKILL/);
  assert.equal((await client.run(["true"])).returncode, 0);
  await assert.rejects(client.run(WAITS, { onOutput: () => client.close() }), /closed/);
  await assert.rejects(client.run(["true"]), /closed/);
});

test("only true approves", async () => {
  // A proxy on loopback plays the target.
  const proxy = createServer((it) => it.once("data", () => it.end("HTTP/1.1 200 OK\r\n\r\n")));
  await once(proxy.listen(0, "127.0.0.1").unref(), "listening");
  Object.assign(process.env, { https_proxy: `http://127.0.0.1:${proxy.address().port}`, no_proxy: "localhost" });
  const target = "192.0.2.1:443";
  const ceiling = file("hosts.toml", `[network]\nallow = ["${target}"]\nprivate = ["192.0.2.0/24"]`);
  const argv = ["bash", "-c", ": <>/dev/tcp/192.0.2.1/443"];
  for (const answer of [true, false, "no"]) {
    const approve = async (asked) => asked === target && answer;
    const options = { ceiling, approve, policy: { network: { private: ["192.0.2.0/24"] } } };
    const opened = await session(options);
    for (const { returncode, report } of [await run(argv, options), await opened.run(argv)]) {
      assert.deepEqual([returncode, report.denials.map((it) => it.target)], answer === true ? [0, []] : [1, [target]]);
    }
    await opened.close();
  }
});

test("staged writes land only when applied", async () => {
  const staged = stage(`${root}/tmp/stage`);
  await run(sh("echo 1 > a; echo 2 > b"), { stage: staged, check: true });
  assert.deepEqual((await staged.diff()).map((it) => basename(it.path)), ["a", "b"]);
  await assert.rejects(staged.apply([]), RangeError);
  assert.deepEqual(fs.readdirSync("."), []);
  await staged.apply(["a"]);
  await staged.discard();
  assert.deepEqual([fs.readdirSync("."), fs.existsSync(staged.path)], [["a"], false]);
});
