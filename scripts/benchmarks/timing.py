"""What the benchmarks share: interleaved timing, a git checkout to work in, and bubblewrap."""

import contextlib
import json
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

Task = Callable[[], object]


def interleave(
    tasks: Mapping[str, Task], rounds: int, pause: float = 0.0, prepare: Task = lambda: None
) -> dict[str, float]:
    """The median milliseconds of each task. Each round runs them all, in a shuffled order.

    `prepare` comes before each, and is not timed.
    """
    times: dict[str, list[float]] = {name: [] for name in tasks}
    order = list(tasks)
    shuffler = random.Random(1)
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            prepare()
            time.sleep(pause)
            began = time.perf_counter()
            tasks[name]()
            times[name].append((time.perf_counter() - began) * 1000)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def spawning(argv: Sequence[str | Path]) -> Task:
    """A task that runs `argv`, with no input or output, and requires that it succeeds."""
    words = [str(word) for word in argv]
    program = shutil.which(words[0]) or words[0]
    null = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    environment = dict(os.environb)

    def run() -> None:
        _, status = os.waitpid(os.posix_spawn(program, words, environment, file_actions=null), 0)
        if status != 0:
            raise RuntimeError(f"{words} ended with wait status {status}")

    return run


@contextlib.contextmanager
def checkout() -> Iterator[Path]:
    """Works in a new git checkout."""
    with tempfile.TemporaryDirectory(prefix="stockade-bench-") as name, contextlib.chdir(name):
        subprocess.run(["git", "init", "--quiet"], check=True)
        yield Path.cwd()


def smallest_root() -> list[str]:
    """bubblewrap with every namespace and the smallest root that runs programs."""
    words = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/usr", "/usr"]
    for path in map(Path, ["/bin", "/lib", "/lib64"]):
        if path.is_symlink():
            words += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists():
            words += ["--ro-bind", str(path), str(path)]
    cwd = str(Path.cwd())
    return [*words, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", cwd, cwd]


def like_root(stockade: Path) -> list[str]:
    """bubblewrap with the mounts that stockade's default profile makes."""
    checked = subprocess.run([stockade, "check", "--json"], capture_output=True, check=True)
    words = smallest_root()
    for rule in json.loads(checked.stdout)["rules"]:
        path = rule["value"]
        if rule["kind"] in ("read", "protect") and not path.startswith("/usr"):
            words += ["--ro-bind", path, path]
        elif rule["kind"] == "scratch" and path != "/tmp":
            words += ["--tmpfs", path]
    return words


def bubblewraps(stockade: Path) -> dict[str, list[str]]:
    """The two ways of running bubblewrap that every figure is set against."""
    return {"bubblewrap, like root": like_root(stockade), "bubblewrap, least root": smallest_root()}


def row(name: str, figure: str, goal: str = "") -> None:
    print(f"  {name:72} {figure:>12}  {f'(goal: {goal})' if goal else ''}".rstrip(), flush=True)
