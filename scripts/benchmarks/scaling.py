"""Ten times the input must cost at most ten times as much."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from timing import checkout, interleave, row, spawning

CASE = "[[case]]\nname = '{}'\nargv = ['true']\nexpect.allowed = true\n"


def main(stockade: Path) -> None:
    def grows(name: str, sizes: Sequence[int], words: Callable[[int], list[str]]) -> None:
        times = interleave({str(size): spawning([stockade, *words(size)]) for size in sizes}, 7)
        steps = [f"{after / before:.1f}x" for before, after in itertools.pairwise(times.values())]
        row(f"{name}: {', '.join(times)}", ", ".join(steps), "10x")

    with checkout() as here:
        work = here / "work"

        def files(directory: Path, count: int) -> list[str]:
            directory.mkdir(parents=True, exist_ok=True)
            paths = [directory / str(index) for index in range(count)]
            for path in paths:
                path.touch()
            return list(map(str, paths))

        def run(*words: str) -> list[str]:
            return ["run", "--cwd", str(work), *words]

        def suite(size: int) -> list[str]:
            Path(f"{size}.toml").write_text("".join(map(CASE.format, range(size))))
            return ["test", f"{size}.toml"]

        def workspace(size: int) -> list[str]:
            files(here / f"tree-{size}", size)
            return ["run", "--cwd", f"tree-{size}", "true"]

        work.mkdir()
        outside = files(here / "outside", 1000)
        inside = files(work / "deep/er", 1000)
        counts = [10, 100, 1000]
        grows("grants", counts, lambda n: run(*(f"--read={it}" for it in outside[:n]), "true"))
        grows("denied files", counts, lambda n: run(*(f"--deny={it}" for it in inside[:n]), "true"))
        reading = ["sh", "-c", 'cat "$@"; true', "sh"]
        grows("denials explained", counts, lambda n: run("--explain", *reading, *outside[:n]))
        counted = ["--max-output=9G", "head", "/dev/zero"]
        grows("megabytes of counted output", counts, lambda n: run(*counted, f"-c{n}M"))
        grows("suite cases", [10, 100], suite)
        grows("files in the workspace", [1000, 10_000, 100_000], workspace)
