// The Node half of serve.py. Prints the median milliseconds of each task.

import { execFile } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";

const { run, session } = await import(process.argv[2]);
const [peers, rounds, pause, callers, bursts, burstSize] = JSON.parse(process.argv[3]);
const TRUE = ["/bin/true"];

async function interleave(tasks, rounds) {
  const entries = Object.entries(tasks).map(([name, task]) => ({ name, task, times: [] }));
  for (let round = 0; round <= rounds; round++) {
    const order = entries.map((it) => [Math.random(), it]).sort(([a], [b]) => a - b);
    for (const [, { task, times }] of order) {
      await sleep(pause);
      const began = performance.now();
      await task();
      if (round > 0) times.push(performance.now() - began);
    }
  }
  return entries.map(({ name, times }) => [name, times.sort((a, b) => a - b)[times.length >> 1]]);
}

const burst = (task) => () => {
  let left = burstSize;
  const caller = async () => {
    while (left-- > 0) await task();
  };
  return Promise.all(Array.from({ length: callers }, caller));
};

const spawning = (argv) => () => promisify(execFile)(argv[0], argv.slice(1));
const opened = await session();
const fresh = () => run(TRUE, { check: true });
const theirs = Object.fromEntries(Object.entries(peers).map(([name, words]) => [name, spawning([...words, ...TRUE])]));
const single = { fresh, session: () => opened.run(TRUE, { check: true }), bare: spawning(TRUE), ...theirs };
const times = await interleave(single, rounds);
const many = Object.entries({ fresh, ...theirs }).map(([name, task]) => [`${name} burst`, burst(task)]);
times.push(...(await interleave(Object.fromEntries(many), bursts)));
console.log(JSON.stringify(times));
await opened.close();
