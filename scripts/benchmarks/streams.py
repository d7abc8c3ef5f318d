"""What it costs that a caller's pipes are relayed."""

import subprocess
from pathlib import Path

from timing import Task, checkout, interleave, row, spawning

DATA = "head -c 500M /dev/zero"
EXCHANGES = 1000


def exchanging(process: "subprocess.Popen[bytes]") -> Task:
    def exchange() -> None:
        assert process.stdin is not None and process.stdout is not None
        for _ in range(EXCHANGES):
            process.stdin.write(b"x\n")
            process.stdout.read(2)

    return exchange


def main(stockade: Path) -> None:
    prefixes = {"bare": [], "confined": [str(stockade), "run", "--"]}
    with checkout():
        for name, script in [
            ("500 MB out, against bare", f'"$@" {DATA} | cat'),
            ("500 MB in, against bare", f'{DATA} | "$@" cat'),
        ]:
            tasks = {
                side: spawning(["sh", "-c", script, "sh", *it]) for side, it in prefixes.items()
            }
            taken = interleave(tasks, 7)
            row(name, f"{taken['confined'] / taken['bare']:.1f}x")
        pipe = subprocess.PIPE
        echoes = {
            side: subprocess.Popen([*prefix, "cat"], stdin=pipe, stdout=pipe, bufsize=0)
            for side, prefix in prefixes.items()
        }
        taken = interleave({side: exchanging(it) for side, it in echoes.items()}, 7)
        for process in echoes.values():
            process.communicate()
        added = (taken["confined"] - taken["bare"]) / EXCHANGES * 1000
        row("added to a line's way in and out again", f"{added:.0f} us")
