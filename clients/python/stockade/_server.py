"""Starting servers, and the few that the module-level functions share."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence

from ._channel import Channel
from ._errors import Error
from ._messages import Path, Place, absolute

MAX_SHARED = 8

_lock = threading.RLock()
# The least recently used is first. One that is dropped lives on until its last user has finished.
_shared: dict[object, tuple[Server, object]] = {}


def binary() -> str:
    """The path of the stockade program: $STOCKADE_BINARY, or the one that came in the wheel."""
    if chosen := os.environ.get("STOCKADE_BINARY"):
        return absolute(chosen)
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # Under a prefix, or a `pip install --target`. Never from PATH, which may be a workspace.
    is_prefix = os.path.basename(packages) in ("site-packages", "dist-packages")
    path = os.path.normpath(os.path.join(packages, "../../.." if is_prefix else "", "bin/stockade"))
    if not os.access(path, os.X_OK):
        raise Error(f"there is no {path}; install the wheel, or set STOCKADE_BINARY")
    return path


def flags(cwd: Path | None, ceiling: Path | Sequence[Path] | None, audit: Path | None) -> list[str]:
    words = [f"--cwd={absolute(os.getcwd() if cwd is None else cwd)}"]
    for layer in [ceiling] if isinstance(ceiling, str | os.PathLike) else ceiling or []:
        is_name = isinstance(layer, str) and "/" not in layer and not layer.endswith(".toml")
        is_fixed = is_name or os.fspath(layer).startswith("~/")
        words.append(f"--ceiling={os.fspath(layer) if is_fixed else absolute(layer)}")
    return words if audit is None else [*words, f"--audit={absolute(audit)}"]


class Server:
    """A server that is started again if it has died, or this process has forked."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._argv = [binary(), "serve", *flags]
        self._is_closed = False
        with _lock:
            self._start()

    def _start(self) -> None:
        self._channel = Channel(self._argv)
        self._finalizer = weakref.finalize(self, self._channel.close)
        # So that a server which cannot start says why, rather than being started again.
        self._is_new = True

    def channel(self) -> Channel:
        with _lock:
            is_new = self._is_new and self._channel.failure is None
            if not (is_new or self._is_closed or self._channel.is_usable()):
                self._finalizer()
                self._start()
            self._is_new = False
            return self._channel

    def close(self) -> None:
        self._is_closed = True
        self._finalizer()


def shared(options: Place) -> Server:
    """The server for `options`, from which the keys that choose it are removed."""
    cwd = options.pop("cwd", None)
    words = flags(cwd, options.pop("ceiling", None), options.pop("audit", None))
    found = os.stat("." if cwd is None else cwd)
    key = (found.st_dev, found.st_ino, *words)
    # Commands get their variables from the server's. The raw table is far quicker to compare.
    variables = getattr(os.environ, "_data", os.environ)
    with _lock:
        dropped = entry = _shared.pop(key, None)
        if entry is None or entry[1] != variables:
            entry = Server(words), dict(variables)
        _shared[key] = entry
        if len(_shared) > MAX_SHARED:
            dropped = _shared.pop(next(iter(_shared)))
    del dropped  # Waits for that server to end, so not under the lock.
    return entry[0]


# A child forked while a server is being started would keep copies of that server's descriptors.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
