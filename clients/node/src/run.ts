// One run: its options into the protocol's parameters, and the reply into a result.

import type { Approver, Channel, Stream } from "./channel.js";
import { absolute } from "./server.js";
import type { Profile, Report } from "./types.js";

// How many pieces of output a run may be ahead of its `onOutput`.
const WINDOW = 16;

export type Output<Text extends boolean> = Text extends true ? string : Buffer;

export interface SandboxOptions {
  cwd?: string;
  policy?: Profile;
  /** List refused files and system calls in the report. */
  explain?: boolean;
  /** Asked about each `host:port` that only the ceiling allows. Only `true` means yes. */
  approve?: Approver;
}

export interface CommandOptions<Text extends boolean = false> {
  cwd?: string;
  input?: string | Uint8Array;
  /** Added to what the policy passes. */
  env?: Readonly<Record<string, string>>;
  /** In milliseconds. */
  timeout?: number;
  /** Reject with a `CommandError` unless the command succeeds. */
  check?: boolean;
  /** Give output as strings, and not as buffers. */
  text?: Text;
  sha256?: string;
  labels?: Readonly<Record<string, string>>;
  /** Take secrets out of the output. */
  scrub?: boolean;
  /** Gets the output as it comes, in place of the result. The command waits for a promise. */
  onOutput?: (stream: Stream, data: Output<Text>) => unknown;
  /** Kills the command, and rejects with the signal's reason. */
  signal?: AbortSignal;
}

export interface RunOptions<Text extends boolean = false> extends SandboxOptions, CommandOptions<Text> {
  /** Send writes to this stage, or to the one in this directory. */
  stage?: string | { readonly path: string };
}

/** A run that has ended or was refused. */
export interface Result<Text extends boolean = false> {
  /** What `stockade run` would exit with. */
  returncode: number;
  stdout: Output<Text>;
  stderr: Output<Text>;
  report: Report;
}

/** A run with `check` failed, passed a limit or was refused. */
export class CommandError extends Error {
  override name = "CommandError";

  constructor(readonly result: Result<boolean>) {
    const { error, limit, program } = result.report;
    const cause = error?.message ?? (limit && `it passed its ${limit} limit`);
    super(`${program.path} ended with status ${result.returncode}${cause ? `: ${cause}` : ""}`);
  }
}

interface Reply {
  exit_status: number;
  stdout: string;
  stderr: string;
  report: Report;
}

export function span(milliseconds?: number): string | undefined {
  return milliseconds === undefined ? undefined : `${Math.max(1, Math.round(milliseconds))}ms`;
}

export async function runOn<Text extends boolean>(
  channel: Channel,
  argv: readonly string[],
  options: RunOptions<Text> & { session?: number },
): Promise<Result<Text>> {
  // The rest goes as it is, so that the server refuses a misspelt option.
  const { input, timeout, check, text, stage, approve, onOutput, signal, ...rest } = options;
  const params = {
    ...rest,
    argv,
    encoding: text ? "text" : "base64",
    stdin: input instanceof Uint8Array ? { base64: Buffer.from(input).toString("base64") } : input,
    timeout: span(timeout),
    stage: stage && absolute(typeof stage === "string" ? stage : stage.path),
    approve: approve && true,
    ...(onOutput && { stream: true, window: WINDOW }),
  };
  const decode = (data: string) => (text ? data : Buffer.from(data, "base64")) as Output<Text>;
  const hooks = { signal, onOutput: (stream: Stream, data: string) => onOutput?.(stream, decode(data)) };
  const id = channel.newId();
  if (approve) channel.approvers.set(id, approve);
  try {
    const { exit_status, stdout, stderr, report } = await channel.request<Reply>("run", params, hooks, id);
    const result = { returncode: exit_status, stdout: decode(stdout), stderr: decode(stderr), report };
    if (check && exit_status !== 0) throw new CommandError(result);
    return result;
  } finally {
    channel.approvers.delete(id);
  }
}
