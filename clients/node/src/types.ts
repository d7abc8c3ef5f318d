// Generated from docs/schema by clients/generate_types.py. Do not edit.

export interface Env {
  pass?: readonly (string)[];
  scratch?: readonly (string)[];
  set?: Readonly<Record<string, string>>;
}

export type Digest = string;

export interface Exec {
  allow?: readonly (string)[] | null;
  pins?: Readonly<Record<string, Digest>>;
}

export type HomeName = string;

export interface OptionalGrants {
  devices?: readonly (string)[];
  read?: readonly (string)[];
  scratch?: readonly (string)[];
  sockets?: readonly (string)[];
  write?: readonly (string)[];
}

export interface Filesystem {
  deny?: readonly (string)[];
  devices?: readonly (string)[];
  discard_writes?: boolean | null;
  ephemeral?: boolean | null;
  files?: Readonly<Record<string, string>>;
  home?: HomeName | null;
  installed?: boolean | null;
  mask?: readonly (string)[];
  optional?: OptionalGrants;
  protect?: readonly (string)[];
  read?: readonly (string)[];
  scratch?: readonly (string)[];
  sockets?: readonly (string)[];
  write?: readonly (string)[];
}

export type GitAccess = "none" | "read" | "commit";

export type RefPattern = string;

export interface Git {
  access?: GitAccess | null;
  checkout?: boolean | null;
  push?: readonly (RefPattern)[] | null;
  sign?: boolean | null;
}

export type Count = number | string;

export type Span = string | number;

export type Size = string | number;

export interface Limits {
  connections?: Count | null;
  cpu?: Span | null;
  file_size?: Size | null;
  memory?: Size | null;
  open_files?: Count | null;
  output?: Size | null;
  processes?: Count | null;
  requests?: Count | null;
  scratch_size?: Size | null;
  timeout?: Span | null;
}

export type HostRule = string;

export type RequestRule = string;

export type Range = string;

export interface Network {
  allow?: readonly (HostRule)[];
  allow_from_env?: readonly (string)[];
  allow_keys?: readonly (HostRule)[];
  deny?: readonly (HostRule)[];
  host_ports?: readonly (number)[];
  http?: readonly (RequestRule)[];
  private?: readonly (Range)[];
  publish?: readonly (number)[];
}

export interface Secret {
  command?: readonly (string)[] | null;
  file?: string | null;
  hosts?: readonly (HostRule)[];
  hosts_from_env?: readonly (string)[];
  optional?: boolean | null;
  query?: string | null;
  refresh?: Span | null;
}

export interface Syscalls {
  allow?: readonly (string)[];
  deny?: readonly (string)[];
}

export type Guarantee = "files" | "metadata" | "protect" | "network" | "sockets" | "processes" | "syscalls" | "limits";

export interface Profile {
  env?: Env;
  exec?: Exec;
  extends?: readonly (string)[] | null;
  filesystem?: Filesystem;
  git?: Git;
  limits?: Limits;
  network?: Network;
  secrets?: Readonly<Record<string, Secret>>;
  syscalls?: Syscalls;
  without?: readonly (Guarantee)[];
}

export interface Connection {
  bytes_received: number;
  bytes_sent: number;
  count: number;
  target: string;
}

export type Operation = "read" | "write" | "exec" | "connect" | "syscall" | "request";

export interface Denial {
  hint: string | null;
  operation: Operation;
  probe: boolean;
  rule: string;
  target: string;
}

export type ErrorKind = "usage" | "profile" | "policy" | "ceiling" | "unsupported" | "setup" | "audit" | "stage" | "not_found" | "not_allowed" | "not_runnable" | "digest_mismatch";

export interface Error {
  kind: ErrorKind;
  message: string;
}

export type Isolation = "namespaces" | "landlock" | "seatbelt";

export type Limit = "timeout" | "cpu" | "memory" | "processes" | "file_size" | "open_files" | "output" | "scratch_size" | "connections" | "requests";

export type Enforcer = "supervisor" | "sampling" | "cgroup" | "rlimit" | "pid_max" | "tmpfs";

export interface LimitRecord {
  enforced_by: Enforcer;
  value: number;
}

export interface ProgramRecord {
  path: string;
  sha256: string | null;
}

export interface HttpRequest {
  count: number;
  method: string;
  refused: boolean;
  secrets: readonly (string)[];
  status: number | null;
  url: string;
}

export type Status = "exited" | "signaled" | "limit" | "refused";

export interface Usage {
  cpu_ms: number;
  max_rss_kb: number;
  peak_memory_kb: number | null;
  wall_ms: number;
}

export interface Report {
  changes: readonly (string)[] | null;
  connections: readonly (Connection)[];
  denials: readonly (Denial)[];
  enforced: readonly (Guarantee)[];
  error: Error | null;
  exit_code: number | null;
  failure: string | null;
  files_watched: boolean;
  held: readonly (string)[];
  isolation: Isolation | null;
  killed: number;
  leftovers: string | null;
  limit: Limit | null;
  limits: Readonly<Record<string, LimitRecord>>;
  lost_output: boolean;
  notes: readonly (string)[];
  program: ProgramRecord;
  requests: readonly (HttpRequest)[];
  signal: number | null;
  status: Status;
  usage: Usage;
  version: number;
  waived: readonly (Guarantee)[];
}
