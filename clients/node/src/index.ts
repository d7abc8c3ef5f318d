// Run a command that you do not trust behind walls that the kernel enforces.

import { type Result, runOn, type RunOptions } from "./run.js";
import { absolute, flags, type Place, Server, shared } from "./server.js";
import { Session, type SessionOptions } from "./session.js";
import { Stage } from "./stage.js";

export { type Approver, StockadeError, type Stream } from "./channel.js";
export { CommandError, type CommandOptions, type Result, type RunOptions } from "./run.js";
export { binary, type Place } from "./server.js";
export type { Session, SessionOptions } from "./session.js";
export type { Applied, Change, Stage } from "./stage.js";
export type { Denial, Profile, Report } from "./types.js";

/** A server of one's own. No request can allow more than its ceiling does in its `cwd`. */
export class Client {
  readonly #server: Server;

  constructor({ warm, cwd, ceiling, audit, ...rest }: Place & { warm?: number } = {}) {
    // A misspelt `ceiling` must not mean the default one.
    for (const name of Object.keys(rest)) throw new TypeError(`unknown option ${name}`);
    this.#server = new Server([...flags({ cwd, ceiling, audit }), ...(warm === undefined ? [] : [`--warm=${warm}`])]);
  }

  /** The process id of the server. */
  get pid(): number | undefined {
    return this.#server.channel.pid;
  }

  run<Text extends boolean = false>(argv: readonly string[], options: RunOptions<Text> = {}): Promise<Result<Text>> {
    return runOn(this.#server.channel, argv, options);
  }

  session(options: SessionOptions = {}): Promise<Session> {
    return Session.open(this.#server, options);
  }

  /** The stage in the directory `path`, which the first staged run makes. */
  stage(path: string): Stage {
    return new Stage(() => this.#server, path);
  }

  /** Kills all runs and sessions, and ends the server. */
  close(): Promise<void> {
    return this.#server.close();
  }
}

/** Runs `argv` to its end and captures its output. A timeout or refusal is a result too. */
export async function run<Text extends boolean = false>(
  argv: readonly string[],
  { cwd, ceiling, audit, ...options }: RunOptions<Text> & Place = {},
): Promise<Result<Text>> {
  return shared({ cwd, ceiling, audit }).use((channel) => runOn(channel, argv, options));
}

export async function session({ cwd, ceiling, audit, ...options }: SessionOptions & Place = {}): Promise<Session> {
  return Session.open(shared({ cwd, ceiling, audit }), options);
}

/** The stage in the directory `path`, of runs that have this `cwd` and `ceiling`. */
export function stage(path: string, place: Place = {}): Stage {
  const cwd = absolute(place.cwd ?? process.cwd());
  return new Stage(() => shared({ ...place, cwd }), path);
}
