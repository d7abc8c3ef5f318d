"""The gateway against a direct connection, and against sandbox-runtime if `srt` is on PATH.

Everything runs in a network namespace of its own that has only a loopback interface. One client
is started for each way of connecting, and the clients take turns, so that they share any noise.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEER = "network_peer.py"
NAME, ADDRESS = "bench.example.com", "198.51.100.10"
PYTHON = shutil.which("python3", path=os.defpath) or sys.executable
ROUNDS = 5

Client = Callable[[str], float]


def main(stockade: Path) -> None:
    in_own_network(__file__, stockade)


def in_own_network(script: str, stockade: Path) -> None:
    namespaces = ["unshare", "--map-root-user", "--net", "--mount"]
    subprocess.run([*namespaces, sys.executable, script, stockade.resolve()], check=True)


def build_network(directory: Path) -> None:
    if subprocess.check_output(["ip", "link", "show", "up"]):
        sys.exit("this is not a new network namespace; run `scripts/bench network`")
    hosts = directory / "hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{ADDRESS} {NAME}\n")
    for command in (
        ["ip", "link", "set", "lo", "up"],
        ["ip", "address", "add", ADDRESS, "dev", "lo"],
        ["mount", "--bind", str(hosts), "/etc/hosts"],
    ):
        subprocess.run(command, check=True)


def commands(stockade: str, directory: Path) -> dict[str, list[str]]:
    """How to start each client."""
    direct, proxied = ([PYTHON, PEER, role, NAME] for role in ("direct", "proxied"))
    run = [stockade, "run", "--allow-host", f"{NAME}:*", "--allow-private", ADDRESS, "--"]
    found = {"direct": direct, "stockade": run + direct, "stockade's proxy": run + proxied}
    if srt := shutil.which("srt"):
        settings = {
            "network": {"allowedDomains": [NAME, ADDRESS], "deniedDomains": []},
            "filesystem": {"denyRead": [], "allowWrite": [], "denyWrite": []},
        }
        (directory / "srt.json").write_text(json.dumps(settings))
        found["srt"] = [srt, "--settings", "srt.json", *proxied]
    return found


def start(stack: ExitStack, command: list[str], directory: Path) -> Client:
    """Starts a peer, which ends when its input does."""
    env = {"PATH": os.environ["PATH"], "HOME": str(directory.parent)}
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, cwd=directory, env=env, stdin=pipe, stdout=pipe, text=True)
    stack.enter_context(process)

    def ask(task: str) -> float:
        assert process.stdin and process.stdout
        print(task, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    ask("ready")
    return ask


def medians(clients: dict[str, Client], task: str, rounds: int = ROUNDS) -> dict[str, float]:
    turns = [{name: ask(task) for name, ask in clients.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in clients}


def compare(clients: dict[str, Client]) -> None:
    for task in ("download", "upload"):
        speeds = medians(clients, task)
        print(f"{task} (goal: 0.5x direct, 5x srt)")
        for name, speed in speeds.items():
            ratios = (
                f"{speed / speeds[it]:6.2f}x {it}" for it in ("direct", "srt") if it in speeds
            )
            print(f"  {name:18}{speed:7.2f} GB/s", *ratios)
    for task, title in (
        ("connect", "a new connection and its first round trip (goal: 0.3 ms added)"),
        ("lookup", "the same, looking the name up each time"),
    ):
        times = medians(clients, task)
        print(title)
        for name, time in times.items():
            print(f"  {name:18}{time:7.3f} ms  {time - times['direct']:+.3f} ms")
    print("1,000 connections open at once, each with a round trip")
    for name, time in medians(clients, "crowd", rounds=1).items():
        print(f"  {name:18}{time:7.0f} ms")


def measure(stockade: str) -> None:
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        directory = Path(home, "work")
        directory.mkdir()
        shutil.copy(HERE / PEER, directory)
        build_network(directory)
        start(stack, [PYTHON, PEER, "server", ADDRESS], directory)
        ways = commands(stockade, directory)
        if "srt" not in ways:
            print("srt is not on PATH, so it is left out")
        compare({name: start(stack, command, directory) for name, command in ways.items()})


if __name__ == "__main__":
    measure(sys.argv[1])
