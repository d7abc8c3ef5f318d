"""A small job in each of many of Debian's language and tool packages, with no flags."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from place import Place, difference, report


def main(stockade: list[str], root: Path, only: list[str]) -> int:
    jobs: dict[str, str] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())

    def compare(package: str) -> int:
        inside, outside = (Place(words, root).run(jobs[package]) for words in [stockade, []])
        return report(package, difference(inside, outside))

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(compare, only or jobs))
