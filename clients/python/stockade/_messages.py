"""Arguments into the protocol's parameters, and its results into values."""

from __future__ import annotations

import os
import subprocess
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, AnyStr, Generic, Literal, TypedDict

from .types import Profile, Report

Json = dict[str, Any]
Path = str | os.PathLike[str]
Stream = Literal["stdout", "stderr"]

# How many pieces of output a run may be ahead of its `on_output`.
WINDOW = 16


class Place(TypedDict, total=False):
    """What chooses the server of a module-level function."""

    cwd: Path | None
    ceiling: Path | Sequence[Path] | None
    audit: Path | None


class SessionOptions(Place, total=False):
    policy: Profile | None
    explain: bool
    approve: Callable[[str], object] | None


class RunOptions(SessionOptions, total=False):
    input: str | bytes | None
    env: Mapping[str, str] | None
    timeout: float | None
    check: bool
    stage: Path | None
    sha256: str | None
    labels: Mapping[str, str] | None
    scrub: bool
    on_output: Callable[[Stream, Any], object] | None


class Change(TypedDict):
    path: str
    kind: Literal["added", "modified", "deleted"]
    before: str | None
    after: str | None
    diff: str | None
    conflict: bool
    protected: bool


class _Notes(TypedDict, total=False):
    held: list[str]
    notes: list[str]


class Applied(_Notes):
    applied: list[str]
    skipped: list[str]
    conflicts: list[str]


class CalledProcessError(subprocess.CalledProcessError):
    """A run with `check=True` failed, passed a limit or was refused."""

    def __init__(self, result: CompletedProcess[Any]) -> None:
        super().__init__(result.returncode, result.args, result.stdout, result.stderr)
        self.report = result.report
        self.args = (result,)  # What pickle passes back to this constructor.

    def __str__(self) -> str:
        error, limit = self.report["error"], self.report["limit"]
        if error:
            return f"{super().__str__()} It was refused: {error['message']}"
        return super().__str__() + (f" It passed its {limit} limit." if limit else "")


@dataclass
class CompletedProcess(Generic[AnyStr]):
    """A run that has ended or was refused. `returncode` is what `stockade run` would exit with."""

    args: Sequence[Path]
    returncode: int
    stdout: AnyStr
    stderr: AnyStr
    report: Report

    def check_returncode(self) -> None:
        if self.returncode:
            raise CalledProcessError(self)


def span(seconds: float) -> str:
    return f"{max(1, round(seconds * 1000))}ms"


def absolute(path: Path) -> str:
    """Not `abspath`, whose dropping of `..` is wrong after a link."""
    return os.fspath(path) if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def parameters(options: Mapping[str, Any], known: frozenset[str]) -> Json:
    params: Json = {}
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is None or name == "check":
            continue
        if name == "input":
            data = value.encode() if isinstance(value, str) else value
            params["stdin"] = {"base64": b2a_base64(data, newline=False).decode()}
        elif name == "on_output":
            params.update(stream=True, window=WINDOW)
        elif name == "approve":
            params[name] = True
        elif name == "timeout":
            params[name] = span(value)
        elif name == "stage":
            params[name] = absolute(value)
        else:
            params[name] = value
    return params


# Only the module-level functions take these, and they leave none behind.
_OF_SERVER = {"ceiling", "audit"}
_OF_RUN = RunOptions.__optional_keys__ - _OF_SERVER
_OF_SESSION = SessionOptions.__optional_keys__ - _OF_SERVER


def for_run(args: Sequence[Path], text: bool, options: RunOptions) -> Json:
    if isinstance(args, str | bytes):
        raise TypeError('args is a list of words; for a shell, use ["sh", "-c", script]')
    return {"argv": args, "encoding": "text" if text else "base64", **parameters(options, _OF_RUN)}


def for_session(expiry: float, options: SessionOptions) -> Json:
    return {"expiry": span(expiry), **parameters(options, _OF_SESSION)}


def decode(data: str, text: bool) -> Any:
    return data if text else a2b_base64(data)


def completed(args: Sequence[Path], text: bool, check: bool, reply: Json) -> CompletedProcess[Any]:
    stdout, stderr = decode(reply["stdout"], text), decode(reply["stderr"], text)
    result = CompletedProcess(args, reply["exit_status"], stdout, stderr, reply["report"])
    if check:
        result.check_returncode()
    return result
