import type { Channel } from "./channel.js";
import { type CommandOptions, type Result, runOn, type SandboxOptions, span } from "./run.js";
import type { Server } from "./server.js";

export interface SessionOptions extends SandboxOptions {
  /** Its whole life, in milliseconds. An hour by default. */
  expiry?: number;
}

/** Commands that share one sandbox: its scratch, its loopback and their background processes. */
export class Session {
  private constructor(
    // Never a restarted server, where this number could be another session's.
    private readonly channel: Channel,
    private readonly number: number,
    private release?: () => void,
  ) {}

  /** @internal */
  static open(server: Server, { expiry, approve, ...rest }: SessionOptions): Promise<Session> {
    return server.use(async (channel) => {
      const id = channel.newId();
      const params = { ...rest, expiry: span(expiry), approve: approve && true };
      const { session } = await channel.request<{ session: number }>("session.open", params, {}, id);
      const release = server.hold();
      if (approve) channel.approvers.set(id, approve);
      return new Session(channel, session, () => {
        channel.approvers.delete(id);
        release();
      });
    });
  }

  run<Text extends boolean = false>(argv: readonly string[], options?: CommandOptions<Text>): Promise<Result<Text>> {
    return runOn(this.channel, argv, { ...options, session: this.number });
  }

  /** Ends everything in the session. */
  async close(): Promise<void> {
    const release = this.release;
    this.release = undefined;
    try {
      if (!this.channel.failure) await this.channel.request("session.close", { session: this.number });
    } finally {
      release?.();
    }
  }
}
