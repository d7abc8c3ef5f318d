"""What the blocking and the asyncio interfaces have in common."""

from __future__ import annotations

from collections.abc import Sequence

from ._channel import Call, Channel
from ._messages import Json, Path, Place, absolute
from ._server import Server, flags, shared


class Target:
    """Where requests go. Unless a subclass says otherwise, to a shared server."""

    def _server_for(self, options: Place) -> Server:
        return shared(options)

    def _call(self, server: Server, method: str, params: Json) -> Call:
        return Call(server.channel(), method, params)


class BaseClient(Target):
    def __init__(
        self,
        *,
        cwd: Path | None = None,
        ceiling: Path | Sequence[Path] | None = None,
        audit: Path | None = None,
        warm: int | None = None,
    ) -> None:
        """Starts a server in `cwd`. No request can allow more than `ceiling` does there."""
        words = flags(cwd, ceiling, audit)
        self._server = Server(words if warm is None else [*words, f"--warm={warm}"])

    def _server_for(self, options: Place) -> Server:
        return self._server

    @property
    def pid(self) -> int:
        """The process id of the server."""
        return self._server.channel().pid


class BaseSession(Target):
    def __init__(self, server: Server, opening: Call, number: int) -> None:
        self._server, self._number = server, number
        self._channel: Channel = opening.channel
        self._opened_by = opening.id

    def _server_for(self, options: Place) -> Server:
        return self._server

    def _call(self, server: Server, method: str, params: Json) -> Call:
        # Never a restarted server, where this number could be another session's.
        return Call(self._channel, method, {**params, "session": self._number})

    def _closing(self) -> Call | None:
        self._channel.approvers.pop(self._opened_by, None)
        return self._call(self._server, "session.close", {}) if self._channel.is_usable() else None


class BaseStage:
    def __init__(self, server: Server, path: Path) -> None:
        self._server, self.path = server, absolute(path)

    def __fspath__(self) -> str:
        return self.path

    def _call(self, action: str, paths: Sequence[Path] | None = None) -> Call:
        # To the server no paths means all of them, which an empty selection must not.
        if paths is not None and not paths:
            raise ValueError("no paths were chosen; pass None for all")
        params = {"stage": self.path, "paths": paths or []}
        return Call(self._server.channel(), f"changes.{action}", params)
