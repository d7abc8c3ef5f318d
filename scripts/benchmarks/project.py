"""What searching and watching a project adds to a run."""

from pathlib import Path

from timing import checkout, interleave, row, spawning

FILES_IN_A_DIRECTORY = 10


def fill(top: Path, files: int) -> int:
    """Returns how many directories it made."""
    for index in range(files // FILES_IN_A_DIRECTORY):
        directory = top / f"package-{index // 400}/module-{index // 20 % 20}/part-{index % 20}"
        directory.mkdir(parents=True)
        for name in range(FILES_IN_A_DIRECTORY):
            (directory / f"file-{name}.js").touch()
    return sum(1 for _ in top.rglob("*/"))


def main(stockade: Path) -> None:
    def run(directory: str) -> list[str | Path]:
        return [stockade, "run", "--cwd", directory, "/bin/true"]

    with checkout() as here:
        for name, secrets in [("empty", 0), ("one", 1), ("many", 100)]:
            (here / name).mkdir()
            for index in range(secrets):
                (here / name / f".env.{index}").write_text("KEY=value\n")
        times = interleave({name: spawning(run(name)) for name in ["empty", "one", "many"]}, 200)
        row("added by one masked file", f"{times['one'] - times['empty']:.2f} ms")
        row("added by each of 100", f"{(times['many'] - times['empty']) * 10:.0f} µs")
        for files in [5000, 50_000, 500_000]:
            directories = fill(here / str(files), files)
            times = interleave({name: spawning(run(name)) for name in ["empty", str(files)]}, 21)
            added = times[str(files)] - times["empty"]
            name = f"added a directory, with {files:,} files ({added:.1f} ms in all)"
            row(name, f"{added * 1000 / directories:.2f} µs", "3 µs")
