"""What the tests' commands use to make connections."""

import errno
import os
import socket
from collections.abc import Callable

Connect = Callable[[str], socket.socket]


class ProxyError(Exception):
    """The proxy answered with this status."""


def direct(target: str, timeout: float | None = None) -> socket.socket:
    host, _, port = target.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)), timeout)


def nonblocking(target: str) -> socket.socket:
    return direct(target, timeout=120)


def proxy() -> socket.socket:
    return direct(os.environ["STOCKADE_PROXY"].removeprefix("http://"))


def proxied(target: str) -> socket.socket:
    stream = proxy()
    stream.sendall(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
    status = line(stream).split()[1]
    if status != "200":
        raise ProxyError(status)
    while line(stream):
        pass
    return stream


def line(stream: socket.socket) -> str:
    """The next line, with nothing after it taken from the stream."""
    text = b""
    while (byte := stream.recv(1)) not in (b"", b"\n"):
        text += byte
    return text.decode().strip()


def rest(stream: socket.socket) -> bytes:
    return stream.makefile("rb").read()


def pause() -> None:
    """Tells the test that this point has been reached, and waits for it."""
    print(end="\0", flush=True)
    os.read(0, 1)


def outcome(action: Callable[[], object]) -> object:
    """What `action` returns, or the name of its error."""
    try:
        return action()
    except ProxyError as error:
        return str(error)
    except socket.gaierror as error:
        return "EAI_NONAME" if error.errno == socket.EAI_NONAME else "EAI_OTHER"
    except OSError as error:
        return errno.errorcode[error.errno or errno.ETIMEDOUT]


def attempt(connect: Connect, target: str) -> object:
    """The first line that `target` says, or the name of the error."""
    return outcome(lambda: line(connect(target)))
