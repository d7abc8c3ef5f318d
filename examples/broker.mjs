// A tool broker: each line of input is a shell command, and `--sandbox` confines them.
//
//     echo 'ls ~' | node broker.mjs --sandbox

import { spawnSync } from "node:child_process";
import { createInterface } from "node:readline";
import { run } from "stockade";

async function callTool(script, sandbox) {
  if (sandbox) return run(["sh", "-c", script], { timeout: 30_000, text: true });
  const { status, stdout, stderr } = spawnSync("sh", ["-c", script], { timeout: 30_000, encoding: "utf8" });
  return { returncode: status, stdout, stderr };
}

for await (const line of createInterface(process.stdin)) {
  const { returncode, stdout, stderr } = await callTool(line, process.argv.includes("--sandbox"));
  console.log(`${stdout}${stderr}[status ${returncode}]`);
}
