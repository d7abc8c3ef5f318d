"""The server and its clients: latency, sustained rate, a soak, and idle memory."""

import contextlib
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from timing import Task, bubblewraps, checkout, interleave, row, spawning

HERE = Path(__file__).resolve().parent
CLIENTS = HERE.parent.parent / "clients"
TRUE = ["/bin/true"]
ROUNDS = 200
# Long enough for the pool to build the next sandbox.
PAUSE = 0.02
# The sustained rate: this many callers, in alternating bursts of this many runs.
CALLERS, BURSTS, BURST = 2 * (os.cpu_count() or 1), 5, 200
SOAK_CALLERS, SOAK_RUNS = 64, 10_000

Times = dict[str, float]
Peers = dict[str, list[str]]


class Raw:
    """The protocol with nothing around it. Parsing an answer is left to whoever needs it."""

    def __init__(self, server: subprocess.Popen[bytes]) -> None:
        assert server.stdin and server.stdout
        self.pid, self.input, self.output = server.pid, server.stdin, server.stdout
        self.ids = itertools.count()

    def send(self, method: str, params: str) -> None:
        line = f'{{"jsonrpc":"2.0","id":{next(self.ids)},"method":"{method}","params":{params}}}\n'
        os.write(self.input.fileno(), line.encode())

    def runs(self, count: int = 1, callers: int = 1, **params: object) -> Task:
        encoded = json.dumps({"argv": TRUE, **params})

        def task() -> None:
            for _ in range(callers):
                self.send("run", encoded)
            for left in reversed(range(count)):
                if b'"exit_status":0,' not in (answer := self.output.readline()):
                    raise RuntimeError(answer)
                if left >= callers:
                    self.send("run", encoded)

        return task


@contextlib.contextmanager
def raw_server(stockade: Path) -> Iterator[Raw]:
    pipe = subprocess.PIPE
    with subprocess.Popen([stockade, "serve"], stdin=pipe, stdout=pipe) as server:
        yield Raw(server)


def in_threads(action: Callable[[int], object], count: int, callers: int) -> None:
    def caller(first: int) -> None:
        for number in range(first, count, callers):
            action(number)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(caller, range(callers)))


def burst(task: Task) -> Task:
    return lambda: in_threads(lambda _: task(), BURST, CALLERS)


def measure(
    fresh: Task, in_session: Task, many: Task, spawner: Callable[..., Task], peers: Peers
) -> Times:
    theirs = {name: spawner([*words, *TRUE]) for name, words in peers.items()}
    single = {"fresh": fresh, "session": in_session, "bare": spawner(TRUE), **theirs}
    bursts = {"fresh burst": many} | {f"{name} burst": burst(it) for name, it in theirs.items()}
    return interleave(single, ROUNDS, PAUSE) | interleave(bursts, BURSTS, PAUSE)


def of_server(stockade: Path, peers: Peers) -> Times:
    with raw_server(stockade) as raw:
        raw.send("session.open", "{}")
        session = json.loads(raw.output.readline())["result"]
        return measure(raw.runs(), raw.runs(**session), raw.runs(BURST, CALLERS), spawning, peers)


def of_python(package: Any, peers: Peers) -> Times:
    def spawner(argv: list[str]) -> Task:
        return lambda: subprocess.run(argv, capture_output=True, check=True)

    def fresh() -> None:
        package.run(TRUE, check=True)

    with package.session() as session:
        return measure(fresh, lambda: session.run(TRUE, check=True), burst(fresh), spawner, peers)


def of_node(peers: Peers) -> Times:
    with tempfile.TemporaryDirectory() as directory:
        package = Path(directory, "package")
        shutil.copytree(CLIENTS / "node", package, ignore=shutil.ignore_patterns("node_modules"))
        for words in ["ci", "--ignore-scripts", "--prefer-offline"], ["run", "build"]:
            subprocess.run(["npm", "--silent", *words], cwd=package, check=True)
        settings = [peers, ROUNDS, PAUSE * 1000, CALLERS, BURSTS, BURST]
        argv = ["node", f"{HERE}/serve_node.mjs", f"{package}/dist/index.js", json.dumps(settings)]
        return dict(json.loads(subprocess.check_output(argv)))


def show(name: str, times: Times, peers: Peers) -> None:
    def ratio(what: str, ours: str, theirs: str, goal: str) -> None:
        label = f"{name}: {what} ({times[ours]:.2f} / {times[theirs]:.2f} ms)"
        row(label, f"{times[ours] / times[theirs]:.2f}x", goal)

    ratio("in a session / bare spawn", "session", "bare", "1.2x or less")
    for peer in peers:
        ratio(f"warm run / {peer}", "fresh", peer, "0.2x or less")
        ours, theirs = (BURST * 1000 / times[f"{it} burst"] for it in ("fresh", peer))
        label = f"{name}: runs a second / {peer} ({ours:.0f} / {theirs:.0f})"
        row(label, f"{ours / theirs:.2f}x", "1.5x or more")


def busy_workspace(stockade: Path) -> None:
    """Warm runs that each follow a change to the workspace, against ones in a still workspace."""
    with raw_server(stockade) as busy, checkout(), raw_server(stockade) as still:
        names = itertools.count()

        def write_and_run(directory: Path, run: Task) -> None:
            (directory / str(next(names))).touch()
            run()

        Path("below").mkdir()
        tasks = {
            "busy": partial(write_and_run, Path(f"/proc/{busy.pid}/cwd"), busy.runs()),
            "still": partial(write_and_run, Path("below"), still.runs()),
        }
        times = interleave(tasks, ROUNDS, PAUSE)
    row("warm run after a write to the workspace / none", f"{times['busy'] / times['still']:.2f}x")


def bulk(package: Any) -> None:
    """Ten megabytes of text each way, from Python."""
    data = b"an ordinary line of a log, with its number: 12345\n" * 200_000
    Path("bulk").write_bytes(data)
    for name, argv, given in ("out", ["cat", "bulk"], None), ("in", ["wc", "-c"], data):
        ours = partial(package.run, argv, input=given, check=True)
        bare = partial(subprocess.run, argv, input=given, capture_output=True, check=True)
        times = interleave({"ours": ours, "bare": bare}, 15, PAUSE)
        label = f"Python: 10 MB {name} / bare spawn ({times['ours']:.0f} / {times['bare']:.0f} ms)"
        row(label, f"{times['ours'] / times['bare']:.1f}x")


def megabytes(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(it.split()[1]) for it in lines if it.startswith(field)) / 1024


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for it in lists for child in it.read_text().split()]


def at_rest(pid: int) -> dict[str, float]:
    time.sleep(1)
    descriptors, threads = (len(os.listdir(f"/proc/{pid}/{it}")) for it in ("fd", "task"))
    counts = {"descriptors": descriptors, "threads": threads, "processes": len(children(pid))}
    return {**counts, "resident MB": megabytes(pid, "Rss:")}


def idle(stockade: Path) -> None:
    with raw_server(stockade) as raw:
        raw.runs()()
        row("idle server, resident", f"{at_rest(raw.pid)['resident MB']:.1f} MB", "under 10 MB")
        shares = sum(megabytes(pid, "Pss:") for pid in [raw.pid, *children(raw.pid)])
        row("  with its warm sandboxes, proportional", f"{shares:.1f} MB")


def soak(package: Any) -> None:
    wrong: list[object] = []

    def echo(number: int) -> None:
        result = client.run(["/bin/cat"], input=str(number), text=True)
        if (result.returncode, result.stdout) != (0, str(number)):
            wrong.append(result)

    with package.Client() as client:
        # The first runs fill the pool and the allocator's arenas.
        in_threads(echo, SOAK_RUNS // 10, SOAK_CALLERS)
        before = at_rest(client.pid)
        in_threads(echo, SOAK_RUNS, SOAK_CALLERS)
        after = at_rest(client.pid)
    row(f"{SOAK_RUNS:,} runs from {SOAK_CALLERS} callers: failed or crossed", str(len(wrong)), "0")
    for name in before:
        row(f"  {name}, before and after", f"{before[name]:.3g}, {after[name]:.3g}", "no growth")
    if wrong:
        raise RuntimeError(wrong[0])


def main(stockade: Path) -> None:
    os.environ["STOCKADE_BINARY"] = str(stockade)
    sys.path.insert(0, str(CLIENTS / "python"))
    package = importlib.import_module("stockade")
    with checkout():
        peers = bubblewraps(stockade)
        show("server", of_server(stockade, peers), peers)
        show("Python", of_python(package, peers), peers)
        show("Node", of_node(peers), peers)
        busy_workspace(stockade)
        bulk(package)
        idle(stockade)
        soak(package)
