"""The network benchmark's server and clients: `network_peer.py server|direct|proxied HOST`.

Each reads tasks from its input, one a line, and prints one figure for each.
"""

import base64
import os
import resource
import signal
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote, urlsplit

DOWNLOAD, UPLOAD, PING, CROWD = range(7001, 7005)
CHUNK, CHUNKS = bytes(1 << 20), 512
PINGS, CROWD_SIZE = 100, 1000
PATIENCE = 60

Connect = Callable[[int], socket.socket]


def send_bulk(stream: socket.socket) -> None:
    for _ in range(CHUNKS):
        stream.sendall(CHUNK)
    stream.recv(1)


def receive_bulk(stream: socket.socket) -> None:
    buffer, left = bytearray(len(CHUNK)), len(CHUNK) * CHUNKS
    while left:
        length = stream.recv_into(buffer)
        assert length, "the transfer was cut short"
        left -= length
    stream.send(b".")


def echo(stream: socket.socket) -> None:
    stream.send(stream.recv(1))


def serve(address: str) -> None:
    def loop(listener: socket.socket, handle: Callable[[socket.socket], None], batch: int) -> None:
        while True:
            for stream in [listener.accept()[0] for _ in range(batch)]:
                with stream:
                    handle(stream)

    for port, handle, batch in (
        (DOWNLOAD, send_bulk, 1),
        (UPLOAD, receive_bulk, 1),
        (PING, echo, 1),
        (CROWD, echo, CROWD_SIZE),
    ):
        listener = socket.create_server((address, port), backlog=CROWD_SIZE)
        threading.Thread(target=loop, args=(listener, handle, batch), daemon=True).start()


def dial(address: str, port: int) -> socket.socket:
    stream = socket.socket()
    stream.settimeout(PATIENCE)
    stream.connect((address, port))
    stream.settimeout(None)
    return stream


def tunnel(host: str) -> Connect:
    proxy = urlsplit(os.environ.get("STOCKADE_PROXY") or os.environ["HTTP_PROXY"])
    address = socket.gethostbyname(proxy.hostname or "")
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    header = f"Proxy-Authorization: Basic {login}\r\n" if proxy.username else ""

    def connect(port: int) -> socket.socket:
        stream = dial(address, proxy.port or 80)
        stream.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}\r\n{header}\r\n".encode())
        head, end, _ = stream.recv(4096, socket.MSG_PEEK).partition(b"\r\n\r\n")
        assert end and b" 200 " in head, head
        stream.recv(len(head + end))
        return stream

    return connect


def gigabytes_a_second(stream: socket.socket, move: Callable[[socket.socket], None]) -> float:
    with stream:
        began = time.perf_counter()
        move(stream)
        return len(CHUNK) * CHUNKS / (time.perf_counter() - began) / 1e9


def milliseconds(connect: Connect, port: int, at_once: int) -> float:
    began = time.perf_counter()
    streams = [connect(port) for _ in range(at_once)]
    for stream in streams:
        stream.send(b".")
    replies = b"".join(stream.recv(1) for stream in streams)
    elapsed = time.perf_counter() - began
    assert len(replies) == at_once
    for stream in streams:
        stream.close()
    return elapsed * 1000


def client(role: str, host: str) -> dict[str, Callable[[], float]]:
    if role == "proxied":
        connect = look_up = tunnel(host)
    else:
        connect, look_up = partial(dial, socket.gethostbyname(host)), partial(dial, host)

    def typical(connect: Connect) -> float:
        return statistics.median(milliseconds(connect, PING, 1) for _ in range(PINGS))

    return {
        "download": lambda: gigabytes_a_second(connect(DOWNLOAD), receive_bulk),
        "upload": lambda: gigabytes_a_second(connect(UPLOAD), send_bulk),
        "connect": lambda: typical(connect),
        "lookup": lambda: typical(look_up),
        "crowd": lambda: milliseconds(connect, CROWD, CROWD_SIZE),
    }


def main(role: str, host: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    tasks: dict[str, Callable[[], float]] = {"ready": lambda: 0}
    if role == "server":
        serve(host)
    else:
        tasks |= client(role, host)
    for task in sys.stdin:
        # A peer that hangs ends the benchmark.
        signal.alarm(PATIENCE)
        print(tasks[task.strip()](), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
