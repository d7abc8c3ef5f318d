"""One server process, and JSON-RPC with it from any number of threads.

Callers take turns to read, so a lone caller reads its own answer with no thread in between. A
thread of the channel's own takes over once something that cannot read is waiting.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import select
import socket
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ._errors import Cancelled, Error
from ._messages import Json

MAX_MESSAGE = 16 << 20
# Half of what the server takes. Further runs wait here.
MAX_RUNNING = 128
# In a call's inbox: it need wait no longer to be sent.
TURN: Json = {}

Approver = Callable[[str], object]

_open: weakref.WeakSet[Channel] = weakref.WeakSet()
_encoder = json.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    default=lambda value: dict(value) if isinstance(value, Mapping) else os.fspath(value),
)


def _line(**message: object) -> bytes:
    line = _encoder.encode({"jsonrpc": "2.0", **message}).encode() + b"\n"
    if len(line) > MAX_MESSAGE:
        raise Error("a request can be at most 16 MiB; pass large input as a file")
    return line


class Cancellation:
    """Lets one thread end the runs of others: pass it as `cancel=`."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._calls: set[Call] = set()

    def cancel(self) -> None:
        """Kills the runs that have this, now or later. They raise `Cancelled`."""
        self._is_cancelled = True
        for call in self._calls.copy():
            call.cancel()

    @contextlib.contextmanager
    def _watching(self, call: Call) -> Iterator[None]:
        self._calls.add(call)
        try:
            if self._is_cancelled:
                call.cancel()
            yield
        finally:
            self._calls.discard(call)


class Call:
    """One request. Only its caller takes from `inbox`."""

    def __init__(self, channel: Channel, method: str, params: Json) -> None:
        self.channel, self.id, self.is_run = channel, next(channel.ids), method == "run"
        self.line = _line(id=self.id, method=method, params=params)
        self.inbox: deque[Json | Error] = deque()
        self.wake: Callable[[], object] | None = None
        self.is_sent = self.is_cancelled = False

    def send(self) -> None:
        with self.channel.writing:
            if not self.is_cancelled:
                self.is_sent = True
                self.channel.write(self.line)

    def cancel(self) -> None:
        """Whether or not it had been sent, a last message comes to the inbox."""
        with self.channel.writing:
            self.is_cancelled = True
        if self.is_sent:
            self.notify("cancel")
        else:
            self.channel.finish(self.id, Cancelled("the run was cancelled"))

    def notify(self, method: str) -> None:
        with self.channel.writing:
            self.channel.write(_line(method=method, params={"id": self.id}))

    def is_last(self, message: Json | Error) -> bool:
        return isinstance(message, Error) or "id" in message

    def result(self, message: Json | Error) -> Any:
        if isinstance(message, Error):
            raise message
        if self.is_cancelled:
            raise Cancelled("the run was cancelled")
        if error := message.get("error"):
            raise Error(error["message"], error.get("data", {}).get("kind"))
        return message["result"]


class Channel:
    def __init__(self, argv: Sequence[str]) -> None:
        self.ids = itertools.count(1)
        self.approvers: dict[int, Approver] = {}
        self.writing = threading.RLock()
        self.failure: str | None = None
        self._lock = threading.RLock()
        self._calls: dict[int, Call] = {}
        self._running: set[int] = set()
        self._queued: dict[int, Call] = {}
        self._asleep: dict[Call, threading.Condition] = {}
        self._reader: Call | None = None
        self._pump: Call | None = None
        self._partial = bytearray()
        self._pid = os.getpid()
        # Unlike a pipe, a socket can be shut down under a thread that is reading it.
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        _open.add(self)
        with theirs:
            # In its own session, so that Ctrl-C reaches only this process.
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    @property
    def pid(self) -> int:
        return self._process.pid

    def is_usable(self) -> bool:
        if self.failure is None and self._process.poll() is not None:
            self._fail(None)
        return self.failure is None

    def begin(self, call: Call, approve: Approver | None = None) -> None:
        """Sends `call`, or has `TURN` come to its inbox when there is room."""
        if self.failure is not None:
            raise Error(self.failure)
        with self._lock:
            if self.failure is not None:
                raise Error(self.failure)
            if call.is_cancelled:
                raise Cancelled("the run was cancelled")
            self._calls[call.id] = call
            if approve:
                self.approvers[call.id] = approve
            if call.is_run and len(self._running) >= MAX_RUNNING:
                self._queued[call.id] = call
                return self.keep_reading()
            if call.is_run:
                self._running.add(call.id)
        call.send()

    def is_pending(self, call: Call) -> bool:
        return self.failure is None and call.id in self._calls

    def write(self, line: bytes) -> None:
        """The caller holds `writing`. If the server has gone, the reader finds out why."""
        try:
            self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))
        except (ConnectionError, ValueError):
            pass
        except BaseException:
            if self.failure is None:
                self._fail("a request was interrupted half-way")
                raise

    def keep_reading(self) -> None:
        """From now on, a thread reads for everyone."""
        if self._pump is None and self.failure is None:
            with self._lock:
                if self._pump is None:
                    pump = self._pump = Call(self, "", {})
                    self._calls[pump.id] = pump
                    threading.Thread(target=self.take, args=(pump,), daemon=True).start()

    def take(self, call: Call) -> Json | Error:
        """Waits for the next message of `call`."""
        try:
            with self._lock:
                while not call.inbox and (self._reader or self._pump not in (None, call)):
                    self._asleep.setdefault(call, threading.Condition(self._lock)).wait()
                if not call.inbox:
                    self._reader = call
            while not call.inbox:
                self._read()
            return call.inbox.popleft()
        finally:
            with self._lock:
                self._asleep.pop(call, None)
                if self._reader in (None, call):
                    self._reader = None
                    self._wake(self._pump or next(iter(self._asleep), None))

    def _wake(self, call: Call | None) -> None:
        if call in self._asleep:
            self._asleep[call].notify()

    def _read(self) -> None:
        # An interrupt while waiting loses nothing. One after it may lose another caller's answer.
        self._poll.poll()
        try:
            data = self._socket.recv(1 << 16)
            *ends, rest = data.split(b"\n") if b"\n" in data else [data]
            for end in ends:
                line, self._partial = self._partial, bytearray()
                line += end
                self._dispatch(json.loads(line.decode()))
            self._partial += rest
        except OSError:
            data = b""
        except BaseException:
            self._fail("an answer was interrupted half-way")
            raise
        if not data:
            self._fail(None)

    def _dispatch(self, message: Json) -> None:
        method = message.get("method")
        if method == "approve":
            threading.Thread(target=self._answer, args=(message,), daemon=True).start()
        elif method == "output":
            with self._lock:
                self._deliver(self._calls.get(message["params"]["id"]), message)
        elif message["id"] is None:
            self._fail(f"the server could not read a request: {message['error']['message']}")
        else:
            self.finish(message["id"], message)

    def _answer(self, question: Json) -> None:
        approve, is_yes = self.approvers.get(question["params"]["id"]), False
        try:
            is_yes = approve is not None and approve(question["params"]["target"]) is True
        finally:
            with self.writing:
                self.write(_line(id=question["id"], result=is_yes))

    def _deliver(self, call: Call | None, message: Json | Error) -> None:
        if call:
            call.inbox.append(message)
            self._wake(call)
            if call.wake:
                call.wake()

    def finish(self, id: int, message: Json | Error) -> None:
        """Gives a call its last message, and the next in the queue its turn."""
        with self._lock:
            call = self._calls.pop(id, None)
            if call and (call.is_run or isinstance(message, Error) or "error" in message):
                self.approvers.pop(id, None)
            self._deliver(call, message)
            self._queued.pop(id, None)
            self._running.discard(id)
            if self._queued and len(self._running) < MAX_RUNNING and self.failure is None:
                turn = self._queued.pop(next(iter(self._queued)))
                self._running.add(turn.id)
                self._deliver(turn, TURN)

    def _fail(self, reason: str | None) -> None:
        """Ends the server and every call. With no `reason`, it is the server that has gone."""
        with self._lock:
            if self.failure is None:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                status, errors = self._process.wait(), self._process.stderr
                assert errors is not None
                with errors:
                    os.set_blocking(errors.fileno(), False)
                    said = (errors.read() or b"").decode(errors="replace").strip()
                self.failure = reason or said or f"the server ended with status {status}"
            for id in list(self._calls):
                self.finish(id, Error(self.failure))

    def close(self) -> None:
        """Kills all runs and sessions, and waits until they are gone."""
        if self._pid == os.getpid():
            self._fail("the client is closed")

    def __del__(self) -> None:
        # Not before, or a thread that is still reading could read a reused descriptor.
        if hasattr(self, "_socket"):
            self._socket.close()

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would keep the parent's runs alive."""
        self.failure = "this belongs to the process that forked this one"
        self._lock, self.writing = threading.RLock(), threading.RLock()
        self._socket.close()
        if process := getattr(self, "_process", None):
            process.returncode = 0


def _after_fork() -> None:
    for channel in _open:
        channel.disown()


os.register_at_fork(after_in_child=_after_fork)
