// One server process, and JSON-RPC with it.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import type { Socket } from "node:net";

const MAX_MESSAGE = 16 << 20;
// Half of what the server takes. Further runs wait here.
const MAX_RUNNING = 128;

/** The server refused a request, or has gone. `kind` is that of a refusal, such as "ceiling". */
export class StockadeError extends Error {
  override name = "StockadeError";

  constructor(
    message: string,
    readonly kind?: string,
  ) {
    super(message);
  }
}

export type Stream = "stdout" | "stderr";
export type Approver = (target: string) => boolean | Promise<boolean>;

interface Hooks {
  onOutput?: (stream: Stream, data: string) => unknown;
  signal?: AbortSignal;
}

type Message =
  | { method: "output"; params: { id: number; stream: Stream; data: string } }
  | { method: "approve"; id: string; params: { id: number; target: string } }
  | { method?: undefined; id: number | null; result?: unknown; error?: { message: string; data?: { kind: string } } };

interface Call {
  line: string;
  output(stream: Stream, data: string): void;
  settle(result: unknown, error?: Error): void;
}

function encode(message: object): string {
  const whole = { jsonrpc: "2.0", ...message };
  let line = JSON.stringify(whole);
  // Half a surrogate pair is not UTF-8. It becomes U+FFFD, as it does for child_process.
  if (/\\ud[89a-f]/.test(line)) {
    line = JSON.stringify(whole, (_, it: unknown) => (typeof it === "string" ? Buffer.from(it).toString() : it));
  }
  if (Buffer.byteLength(line) >= MAX_MESSAGE) {
    throw new StockadeError("a request can be at most 16 MiB; pass large input as a file");
  }
  return line + "\n";
}

export class Channel {
  /** By the id of the request that was given each. */
  readonly approvers = new Map<number, Approver>();
  failure?: string;
  readonly #process: ChildProcessWithoutNullStreams;
  readonly #ended: Promise<void>;
  readonly #calls = new Map<number, Call>();
  readonly #running = new Set<number>();
  readonly #queued = new Map<number, Call>();
  #lastId = 0;
  #partial = "";

  constructor(binary: string, flags: readonly string[]) {
    // Detached, so that Ctrl-C reaches only this process. The server ends when this process does.
    const child = (this.#process = spawn(binary, ["serve", ...flags], { detached: true }));
    let said = "";
    child.on("error", (error) => (said = `cannot start the server: ${error.message}`));
    child.stderr.setEncoding("utf8").on("data", (text: string) => (said += text));
    child.stdout.setEncoding("utf8").on("data", (text: string) => this.#receive(text));
    // If the server has gone, "close" says why.
    for (const stream of [child.stdin, child.stdout]) stream.on("error", () => {});
    this.#ended = new Promise((resolve) => {
      child.on("close", (code, signal) => {
        this.failure ??= said.trim() || `the server ended with ${signal ?? `status ${code}`}`;
        for (const id of this.#calls.keys()) this.#finish(id, undefined, new StockadeError(this.failure));
        resolve();
      });
    });
    for (const stream of [child.stdin, child.stdout, child.stderr]) (stream as unknown as Socket).unref();
    child.unref();
  }

  get pid(): number | undefined {
    return this.#process.pid;
  }

  newId(): number {
    return ++this.#lastId;
  }

  /** Settles only once the server has answered, so an aborted command is dead by then. */
  async request<T>(method: string, params: object, { onOutput, signal }: Hooks = {}, id = this.newId()): Promise<T> {
    signal?.throwIfAborted();
    if (this.failure) throw new StockadeError(this.failure);
    const line = encode({ id, method, params });
    const reasons: unknown[] = [];
    const cancel = (reason: unknown) => {
      reasons.push(reason);
      if (this.#queued.has(id)) this.#finish(id, undefined);
      else this.#send({ method: "cancel", params: { id } });
    };
    const abort = () => cancel(signal?.reason);
    let delivered = Promise.resolve();
    const output = (stream: Stream, data: string) => {
      const deliver = async () => {
        if (reasons.length === 0) await onOutput?.(stream, data);
        this.#send({ method: "output.taken", params: { id } });
      };
      delivered = delivered.then(deliver).catch(cancel);
    };
    signal?.addEventListener("abort", abort);
    const [result, error] = await new Promise<[unknown, Error?]>((resolve) => {
      this.#begin(id, method === "run", { line, output, settle: (...outcome) => resolve(outcome) });
    });
    if (reasons.length === 0) await delivered;
    signal?.removeEventListener("abort", abort);
    if (reasons.length > 0) throw reasons[0];
    if (error) throw error;
    return result as T;
  }

  /** Kills all runs and sessions, and waits until they are gone. */
  close(reason = "the client is closed"): Promise<void> {
    this.failure ??= reason;
    this.#hold(true);
    this.#process.stdout.destroy();
    this.#process.stdin.destroy();
    return this.#ended;
  }

  /** Only a server that owes an answer keeps this process alive. */
  #hold(isHeld: boolean): void {
    for (const it of [this.#process, this.#process.stderr as Socket, this.#process.stdout as Socket]) {
      if (isHeld) it.ref();
      else it.unref();
    }
  }

  #begin(id: number, isRun: boolean, call: Call): void {
    if (this.#calls.set(id, call).size === 1) this.#hold(true);
    if (isRun && this.#running.size >= MAX_RUNNING) {
      this.#queued.set(id, call);
      return;
    }
    if (isRun) this.#running.add(id);
    this.#process.stdin.write(call.line);
  }

  #finish(id: number, result: unknown, error?: Error): void {
    this.#calls.get(id)?.settle(result, error);
    this.#calls.delete(id);
    this.#queued.delete(id);
    const [next] = this.#queued;
    if (this.failure) return;
    if (this.#running.delete(id) && next) {
      this.#queued.delete(next[0]);
      this.#begin(next[0], true, next[1]);
    }
    if (this.#calls.size === 0) this.#hold(false);
  }

  #send(message: object): void {
    if (!this.failure) this.#process.stdin.write(encode(message));
  }

  #receive(text: string): void {
    const lines = text.split("\n");
    lines[0] = this.#partial + lines[0];
    this.#partial = lines.pop() ?? "";
    for (const line of lines) this.#dispatch(JSON.parse(line) as Message);
  }

  #dispatch(message: Message): void {
    if (message.method === "output") {
      this.#calls.get(message.params.id)?.output(message.params.stream, message.params.data);
    } else if (message.method === "approve") {
      const { id, target } = message.params;
      const answer = (isYes: unknown) => this.#send({ id: message.id, result: isYes === true });
      const refuse = (error: unknown) => {
        process.emitWarning(`stockade's approve callback failed, which means no: ${String(error)}`);
        answer(false);
      };
      Promise.resolve(target).then(this.approvers.get(id)).then(answer, refuse);
    } else if (message.id === null) {
      void this.close(`the server could not read a request: ${message.error?.message}`);
    } else {
      const { id, result, error } = message;
      this.#finish(id, result, error && new StockadeError(error.message, error.data?.kind));
    }
  }
}
