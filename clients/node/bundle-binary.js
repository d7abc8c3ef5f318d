// Puts the binary in the package: $STOCKADE_BINARY, or else a release build.
import { execFileSync } from "node:child_process";
import { copyFileSync, mkdirSync } from "node:fs";

function build() {
  const flags = ["--release", "--locked", "--message-format=json-render-diagnostics"];
  const options = { cwd: "../..", encoding: "utf8", maxBuffer: Infinity, stdio: ["ignore", "pipe", "inherit"] };
  const messages = execFileSync("cargo", ["build", ...flags], options).trim().split("\n");
  return messages.map((line) => JSON.parse(line).executable).findLast(Boolean);
}

mkdirSync("bin", { recursive: true });
copyFileSync(process.env.STOCKADE_BINARY || build(), "bin/stockade");
