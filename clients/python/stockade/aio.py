"""The asyncio interface. Cancelling a task kills its command; callbacks may be coroutines."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from . import _messages as messages
from ._base import BaseClient, BaseSession, BaseStage, Target
from ._channel import TURN, Approver, Call
from ._errors import Error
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

__all__ = ["Client", "Session", "Stage", "run", "session", "stage"]


async def _called(callback: Callable[..., object], *arguments: object) -> object:
    result = callback(*arguments)
    return await result if inspect.isawaitable(result) else result


async def _request(
    call: Call, approve: Approver | None = None, on_output: Callable[[Json], object] | None = None
) -> Any:
    channel, loop, arrived = call.channel, asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(arrived.set)

    async def take() -> Json | Error:
        while not call.inbox:
            await arrived.wait()
            arrived.clear()
        return call.inbox.popleft()

    def ask(target: str) -> object:
        assert approve is not None
        return asyncio.run_coroutine_threadsafe(_called(approve, target), loop).result()

    call.wake = wake
    channel.keep_reading()
    try:
        channel.begin(call, ask if approve else None)
        while not call.is_last(message := await take()):
            if message is TURN:
                call.send()
            elif on_output:
                await _called(on_output, cast(Json, message)["params"])
                call.notify("output.taken")
    except (Exception, asyncio.CancelledError):
        if call.is_run and channel.is_pending(call):
            call.cancel()
            while not call.is_last(await take()):
                pass
        raise
    return call.result(message)


class _Runner(Target):
    @overload
    async def run(
        self, args: Sequence[Path], *, text: Literal[False] = False, **options: Unpack[RunOptions]
    ) -> CompletedProcess[bytes]: ...

    @overload
    async def run(
        self, args: Sequence[Path], *, text: Literal[True], **options: Unpack[RunOptions]
    ) -> CompletedProcess[str]: ...

    async def run(
        self, args: Sequence[Path], *, text: bool = False, **options: Unpack[RunOptions]
    ) -> CompletedProcess[Any]:
        """As `stockade.run`."""
        server, callback = self._server_for(options), options.get("on_output")
        reply = await _request(
            self._call(server, "run", messages.for_run(args, text, options)),
            options.get("approve"),
            lambda it: callback and callback(it["stream"], messages.decode(it["data"], text)),
        )
        return messages.completed(args, text, options.get("check", False), reply)


class _Closing:
    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Session(BaseSession, _Runner, _Closing):
    """As `stockade.Session`."""

    async def close(self) -> None:
        if call := self._closing():
            await _request(call)


class Stage(BaseStage):
    """As `stockade.Stage`."""

    async def diff(self) -> list[Change]:
        return cast(list[Change], (await _request(self._call("diff")))["changes"])

    async def apply(self, paths: Sequence[Path] | None = None) -> Applied:
        return cast(Applied, await _request(self._call("apply", paths)))

    async def discard(self) -> None:
        await _request(self._call("discard"))


class _Opener(_Runner):
    async def session(self, *, expiry: float = 3600, **options: Unpack[SessionOptions]) -> Session:
        """As `stockade.session`."""
        server = self._server_for(options)
        call = self._call(server, "session.open", messages.for_session(expiry, options))
        opening = asyncio.ensure_future(_request(call, options.get("approve")))
        try:
            return Session(server, call, (await asyncio.shield(opening))["session"])
        except asyncio.CancelledError:
            # It opens all the same, and would count against the client's sessions until it expired.
            with contextlib.suppress(Error):
                await Session(server, call, (await opening)["session"]).close()
            raise


class Client(BaseClient, _Opener, _Closing):
    """As `stockade.Client`. It is not tied to one event loop."""

    def stage(self, path: Path) -> Stage:
        return Stage(self._server, path)

    async def close(self) -> None:
        await asyncio.to_thread(self._server.close)


_shared = _Opener()
run, session = _shared.run, _shared.session


def stage(path: Path, **place: Unpack[Place]) -> Stage:
    """As `stockade.stage`."""
    return Stage(_shared._server_for(place), path)
