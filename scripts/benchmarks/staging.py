"""Staging: the cost of a launch, a diff and an apply, by the size of the tree and of the change."""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

from timing import Task, interleave, row, spawning

SMALL, LARGE = 1_000, 100_000
FEW, MANY = 10, 1_000
ROUNDS = 5
# Adds $1 files whose names end in $2.
ADD = 'for i in $(seq 0 $(($1 - 1))); do echo new > "$((i / 100))/$i.$2"; done'


def fill(tree: Path, files: int) -> Path:
    for number in range(files):
        directory = tree / str(number // 100)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / str(number)).write_text("old\n")
    return tree


def reviews(stockade: Path, tree: Path, changed: int) -> tuple[Task, Task]:
    """A diff, and an apply that has a fresh stage each time. Both are of `changed` files."""
    stages = [tree.with_name(f"{tree.name}-{changed}-{turn}") for turn in range(ROUNDS + 2)]
    for stage in stages:
        # Each writes its own new files, so that no apply conflicts with an earlier one.
        run: list[str | Path] = [stockade, "run", "--cwd", tree, "--stage", stage, "--"]
        subprocess.run([*run, "sh", "-ec", ADD, "sh", str(changed), stage.name], check=True)
    applies = (spawning([stockade, "changes", "apply", stage]) for stage in stages[1:])
    return spawning([stockade, "changes", "diff", stages[0]]), lambda: next(applies)()


def main(stockade: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="stockade-bench-") as name:
        trees = {files: fill(Path(name, str(files)), files) for files in (SMALL, LARGE)}
        # An apply waits for the disk, which must not still be busy with these.
        os.sync()

        launches = {"plain": spawning([stockade, "run", "--cwd", trees[SMALL], "--", "true"])}
        for files, tree in trees.items():
            run: list[str | Path] = [
                stockade,
                "run",
                "--cwd",
                tree,
                "--stage",
                f"{tree}-stage",
            ]
            launches[str(files)] = spawning([*run, "--", "true"])
        ms = interleave(launches, 50)
        row("launch, not staged", f"{ms['plain']:.1f} ms")
        for files in trees:
            row(f"launch, staged, {files:,} files", f"{ms[str(files)]:.1f} ms")
        row(
            "launch, large tree / small",
            f"{ms[str(LARGE)] / ms[str(SMALL)]:.2f}x",
            "1x",
        )

        cases = list(itertools.product(trees, (FEW, MANY)))
        tasks = {case: reviews(stockade, trees[case[0]], case[1]) for case in cases}
        os.sync()
        for index, verb in enumerate(["diff", "apply"]):
            ms = interleave({str(case): tasks[case][index] for case in cases}, ROUNDS)
            for files, changed in cases:
                taken = ms[str((files, changed))]
                row(f"{verb}, {changed:,} changes in {files:,} files", f"{taken:.1f} ms")
            ratio = ms[str((LARGE, FEW))] / ms[str((SMALL, FEW))]
            row(f"{verb}, large tree / small", f"{ratio:.2f}x", "1x")
