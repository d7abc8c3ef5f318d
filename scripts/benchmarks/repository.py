"""git under `-p git`, against bare, in a repository of 50,000 files."""

import os
import subprocess
from pathlib import Path

from timing import Task, checkout, interleave, row, spawning

from project import fill

FILES = 50_000
COMMITS = 50


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def main(stockade: Path) -> None:
    def compare(name: str, before: str, argv: list[str], rounds: int) -> None:
        tasks: dict[str, Task] = {
            "bare": spawning(argv),
            "confined": spawning([stockade, "run", "-p", "git", "--", *argv]),
        }
        times = interleave(tasks, rounds, prepare=lambda: shell(before))
        ratio = times["confined"] / times["bare"]
        row(f"{name} ({times['bare']:.0f} ms)", f"{ratio:.2f}x", "1.2x")

    for role in ["AUTHOR", "COMMITTER"]:
        os.environ.update({f"GIT_{role}_NAME": "A", f"GIT_{role}_EMAIL": "a@example.com"})
    with checkout() as here:
        fill(here, FILES)
        for index, path in enumerate(here.rglob("*.js")):
            path.write_text(f"export default {index};\n")
        shell(f"""git config gc.auto 0; git add -A; git commit -qm first; git branch base
            for it in $(seq {COMMITS}); do echo $it > package-0/$it; git add package-0/$it
                git commit -qm $it; done; git tag old
            git switch -q base; echo > other; git add other; git commit -qm other; git switch -q -
            git gc -q; sleep 1; git status""")
        edit = "for it in package-1/module-0/part-1*/file-[0-1].js; do date +%N >> $it; done"
        compare("git status", ":", ["git", "status"], 21)
        compare("git add -A, of 22 changed files", edit, ["git", "add", "-A"], 21)
        compare("git commit", f"{edit}; git add -A", ["git", "commit", "-m", "more"], 21)
        compare(
            f"a rebase of {COMMITS} commits",
            "git reset -q --hard old",
            ["git", "rebase", "base"],
            5,
        )
