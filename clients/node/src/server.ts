// Starting servers, and the few that the module-level functions share.

import { statSync } from "node:fs";
import { isAbsolute } from "node:path";
import { fileURLToPath } from "node:url";
import { Channel } from "./channel.js";

const MAX_SHARED = 8;

/** What chooses a server. */
export interface Place {
  /** The working directory and workspace. */
  cwd?: string;
  /** The profiles that say what a request may allow at most. `workspace` by default. */
  ceiling?: string | readonly string[];
  /** The audit log. */
  audit?: string;
}

/** The path of the stockade program: $STOCKADE_BINARY, or the one that came in the package. */
export function binary(): string {
  const chosen = process.env.STOCKADE_BINARY;
  return chosen ? absolute(chosen) : fileURLToPath(new URL("../bin/stockade", import.meta.url));
}

/** Not `resolve`, whose dropping of `..` is wrong after a link. */
export function absolute(path: string): string {
  return isAbsolute(path) ? path : `${process.cwd()}/${path}`;
}

export function flags({ cwd = process.cwd(), ceiling = [], audit }: Place): string[] {
  const isRelative = (it: string) => /\/|\.toml$/.test(it) && !it.startsWith("~/");
  const layers = [ceiling].flat().map((it) => `--ceiling=${isRelative(it) ? absolute(it) : it}`);
  return [`--cwd=${absolute(cwd)}`, ...layers, ...(audit === undefined ? [] : [`--audit=${absolute(audit)}`])];
}

/** A server that is started again if it has died. */
export class Server {
  readonly #binary = binary();
  #channel: Channel;
  #isClosed = false;
  #isRetired = false;
  #users = 0;

  constructor(private readonly flags: readonly string[]) {
    this.#channel = new Channel(this.#binary, flags);
  }

  get channel(): Channel {
    if (this.#channel.failure && !this.#isClosed) this.#channel = new Channel(this.#binary, this.flags);
    return this.#channel;
  }

  /** Keeps a retired server going until what is returned is called. */
  hold(): () => void {
    this.#users++;
    return () => {
      if (--this.#users === 0 && this.#isRetired) void this.close();
    };
  }

  async use<T>(action: (channel: Channel) => Promise<T>): Promise<T> {
    const release = this.hold();
    try {
      return await action(this.channel);
    } finally {
      release();
    }
  }

  /** Closes it once it has no user. */
  retire(): void {
    this.#isRetired = true;
    this.hold()();
  }

  close(): Promise<void> {
    this.#isClosed = true;
    return this.#channel.close();
  }
}

// The least recently used is first.
const servers = new Map<string, Server>();

export function shared(place: Place): Server {
  const { dev, ino } = statSync(place.cwd ?? ".");
  const words = flags(place);
  // Commands get their variables from the server's.
  const key = JSON.stringify([dev, ino, words, process.env]);
  const server = servers.get(key) ?? new Server(words);
  servers.delete(key);
  servers.set(key, server);
  const [oldest] = servers;
  if (oldest && servers.size > MAX_SHARED) {
    servers.delete(oldest[0]);
    oldest[1].retire();
  }
  return server;
}
