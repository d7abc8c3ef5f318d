"""The blocking interface."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _messages as messages
from ._base import BaseClient, BaseSession, BaseStage, Target
from ._channel import TURN, Approver, Call, Cancellation
from ._messages import (
    Applied,
    Change,
    CompletedProcess,
    Json,
    Path,
    Place,
    RunOptions,
    SessionOptions,
)

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


def _request(
    call: Call, approve: Approver | None = None, on_output: Callable[[Json], object] | None = None
) -> Any:
    channel = call.channel
    try:
        channel.begin(call, approve)
        while not call.is_last(message := channel.take(call)):
            if message is TURN:
                call.send()
            elif on_output:
                on_output(cast(Json, message)["params"])
                call.notify("output.taken")
    except BaseException:
        # Ctrl-C, or a failure of the callback. As with subprocess.run, the command dies first.
        if call.is_run and channel.is_pending(call):
            call.cancel()
            while not call.is_last(channel.take(call)):
                pass
        raise
    return call.result(message)


class _Runner(Target):
    @overload
    def run(
        self,
        args: Sequence[Path],
        *,
        text: Literal[False] = False,
        cancel: Cancellation | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[bytes]: ...

    @overload
    def run(
        self,
        args: Sequence[Path],
        *,
        text: Literal[True],
        cancel: Cancellation | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[str]: ...

    def run(
        self,
        args: Sequence[Path],
        *,
        text: bool = False,
        cancel: Cancellation | None = None,
        **options: Unpack[RunOptions],
    ) -> CompletedProcess[Any]:
        """Runs `args` to its end and captures its output. A timeout or refusal is a result too."""
        server, callback = self._server_for(options), options.get("on_output")
        call = self._call(server, "run", messages.for_run(args, text, options))

        def on_output(piece: Json) -> None:
            if callback:
                callback(piece["stream"], messages.decode(piece["data"], text))

        with cancel._watching(call) if cancel else contextlib.nullcontext():
            reply = _request(call, options.get("approve"), on_output)
        return messages.completed(args, text, options.get("check", False), reply)


class Session(BaseSession, _Runner):
    """Commands that share one sandbox: its scratch, its loopback and their background processes."""

    def close(self) -> None:
        """Ends everything in the session."""
        if call := self._closing():
            _request(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stage(BaseStage):
    """The writes of the runs that were given this as `stage=`."""

    def diff(self) -> list[Change]:
        """What applying would change."""
        return cast(list[Change], _request(self._call("diff"))["changes"])

    def apply(self, paths: Sequence[Path] | None = None) -> Applied:
        """Writes all changes, or those under `paths`, to the real tree. None if any conflicts."""
        return cast(Applied, _request(self._call("apply", paths)))

    def discard(self) -> None:
        """Removes the stage."""
        _request(self._call("discard"))


class _Opener(_Runner):
    def session(self, *, expiry: float = 3600, **options: Unpack[SessionOptions]) -> Session:
        """Opens a session that ends by itself after `expiry` seconds."""
        server, approve = self._server_for(options), options.get("approve")
        call = self._call(server, "session.open", messages.for_session(expiry, options))
        if approve:
            # A background process can ask between two commands.
            call.channel.keep_reading()
        return Session(server, call, _request(call, approve)["session"])


class Client(BaseClient, _Opener):
    """A server of one's own. Any number of threads may use it, and so may a forked child."""

    def stage(self, path: Path) -> Stage:
        """The stage in the directory `path`, which the first staged run makes."""
        return Stage(self._server, path)

    def close(self) -> None:
        """Kills all runs and sessions, and ends the server."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_shared = _Opener()
run, session = _shared.run, _shared.session


def stage(path: Path, **place: Unpack[Place]) -> Stage:
    """The stage in the directory `path`, of runs that have this `cwd` and `ceiling`."""
    return Stage(_shared._server_for(place), path)
