"""Generated from docs/schema by clients/generate_types.py. Do not edit."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

Env = TypedDict("Env", {
    "pass": Sequence[str],
    "scratch": Sequence[str],
    "set": Mapping[str, str],
}, total=False)

Digest = str

Exec = TypedDict("Exec", {
    "allow": Sequence[str] | None,
    "pins": Mapping[str, Digest],
}, total=False)

HomeName = str

OptionalGrants = TypedDict("OptionalGrants", {
    "devices": Sequence[str],
    "read": Sequence[str],
    "scratch": Sequence[str],
    "sockets": Sequence[str],
    "write": Sequence[str],
}, total=False)

Filesystem = TypedDict("Filesystem", {
    "deny": Sequence[str],
    "devices": Sequence[str],
    "discard_writes": bool | None,
    "ephemeral": bool | None,
    "files": Mapping[str, str],
    "home": HomeName | None,
    "installed": bool | None,
    "mask": Sequence[str],
    "optional": OptionalGrants,
    "protect": Sequence[str],
    "read": Sequence[str],
    "scratch": Sequence[str],
    "sockets": Sequence[str],
    "write": Sequence[str],
}, total=False)

GitAccess = Literal["none"] | Literal["read"] | Literal["commit"]

RefPattern = str

Git = TypedDict("Git", {
    "access": GitAccess | None,
    "checkout": bool | None,
    "push": Sequence[RefPattern] | None,
    "sign": bool | None,
}, total=False)

Count = int | str

Span = str | float

Size = str | int

Limits = TypedDict("Limits", {
    "connections": Count | None,
    "cpu": Span | None,
    "file_size": Size | None,
    "memory": Size | None,
    "open_files": Count | None,
    "output": Size | None,
    "processes": Count | None,
    "requests": Count | None,
    "scratch_size": Size | None,
    "timeout": Span | None,
}, total=False)

HostRule = str

RequestRule = str

Range = str

Network = TypedDict("Network", {
    "allow": Sequence[HostRule],
    "allow_from_env": Sequence[str],
    "allow_keys": Sequence[HostRule],
    "deny": Sequence[HostRule],
    "host_ports": Sequence[int],
    "http": Sequence[RequestRule],
    "private": Sequence[Range],
    "publish": Sequence[int],
}, total=False)

Secret = TypedDict("Secret", {
    "command": Sequence[str] | None,
    "file": str | None,
    "hosts": Sequence[HostRule],
    "hosts_from_env": Sequence[str],
    "optional": bool | None,
    "query": str | None,
    "refresh": Span | None,
}, total=False)

Syscalls = TypedDict("Syscalls", {
    "allow": Sequence[str],
    "deny": Sequence[str],
}, total=False)

Guarantee = Literal["files"] | Literal["metadata"] | Literal["protect"] | Literal["network"] | Literal["sockets"] | Literal["processes"] | Literal["syscalls"] | Literal["limits"]

Profile = TypedDict("Profile", {
    "env": Env,
    "exec": Exec,
    "extends": Sequence[str] | None,
    "filesystem": Filesystem,
    "git": Git,
    "limits": Limits,
    "network": Network,
    "secrets": Mapping[str, Secret],
    "syscalls": Syscalls,
    "without": Sequence[Guarantee],
}, total=False)

Connection = TypedDict("Connection", {
    "bytes_received": int,
    "bytes_sent": int,
    "count": int,
    "target": str,
}, total=True)

Operation = Literal["read"] | Literal["write"] | Literal["exec"] | Literal["connect"] | Literal["syscall"] | Literal["request"]

Denial = TypedDict("Denial", {
    "hint": str | None,
    "operation": Operation,
    "probe": bool,
    "rule": str,
    "target": str,
}, total=True)

ErrorKind = Literal["usage"] | Literal["profile"] | Literal["policy"] | Literal["ceiling"] | Literal["unsupported"] | Literal["setup"] | Literal["audit"] | Literal["stage"] | Literal["not_found"] | Literal["not_allowed"] | Literal["not_runnable"] | Literal["digest_mismatch"]

Error = TypedDict("Error", {
    "kind": ErrorKind,
    "message": str,
}, total=True)

Isolation = Literal["namespaces"] | Literal["landlock"] | Literal["seatbelt"]

Limit = Literal["timeout"] | Literal["cpu"] | Literal["memory"] | Literal["processes"] | Literal["file_size"] | Literal["open_files"] | Literal["output"] | Literal["scratch_size"] | Literal["connections"] | Literal["requests"]

Enforcer = Literal["supervisor"] | Literal["sampling"] | Literal["cgroup"] | Literal["rlimit"] | Literal["pid_max"] | Literal["tmpfs"]

LimitRecord = TypedDict("LimitRecord", {
    "enforced_by": Enforcer,
    "value": int,
}, total=True)

ProgramRecord = TypedDict("ProgramRecord", {
    "path": str,
    "sha256": str | None,
}, total=True)

HttpRequest = TypedDict("HttpRequest", {
    "count": int,
    "method": str,
    "refused": bool,
    "secrets": Sequence[str],
    "status": int | None,
    "url": str,
}, total=True)

Status = Literal["exited"] | Literal["signaled"] | Literal["limit"] | Literal["refused"]

Usage = TypedDict("Usage", {
    "cpu_ms": float,
    "max_rss_kb": int,
    "peak_memory_kb": int | None,
    "wall_ms": float,
}, total=True)

Report = TypedDict("Report", {
    "changes": Sequence[str] | None,
    "connections": Sequence[Connection],
    "denials": Sequence[Denial],
    "enforced": Sequence[Guarantee],
    "error": Error | None,
    "exit_code": int | None,
    "failure": str | None,
    "files_watched": bool,
    "held": Sequence[str],
    "isolation": Isolation | None,
    "killed": int,
    "leftovers": str | None,
    "limit": Limit | None,
    "limits": Mapping[str, LimitRecord],
    "lost_output": bool,
    "notes": Sequence[str],
    "program": ProgramRecord,
    "requests": Sequence[HttpRequest],
    "signal": int | None,
    "status": Status,
    "usage": Usage,
    "version": int,
    "waived": Sequence[Guarantee],
}, total=True)
