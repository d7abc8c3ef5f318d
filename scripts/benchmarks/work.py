"""Real work, confined against bare."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from timing import checkout, interleave, row, spawning

CRATE = "[package]\nname = 'work'\nversion = '0.1.0'\nedition = '2021'\n"
FUNCTION = "pub fn f{0}(v: &mut Vec<u64>) {{ v.sort_by_key(|x| x ^ {0}); v.dedup(); }}\n"
TESTS = """
import json, pathlib, subprocess, tempfile, unittest

class Work(unittest.TestCase):
    def test_files(self):
        with tempfile.TemporaryDirectory(dir=".") as name:
            for index in range(1500):
                path = pathlib.Path(name, str(index))
                path.write_text(json.dumps(list(range(index))))
                self.assertEqual(len(json.loads(path.read_text())), index)

    def test_children(self):
        for _ in range(100):
            subprocess.run(["true"], check=True)
"""
SCRIPT = """
const fs = require("fs"), crypto = require("crypto"), zlib = require("zlib");
for (let round = 0; round < 400; round++) {
  fs.writeFileSync("data", zlib.gzipSync(crypto.randomBytes(40000)));
  crypto.createHash("sha256").update(zlib.gunzipSync(fs.readFileSync("data"))).digest();
}
"""


def write_project(here: Path) -> None:
    (here / "src").mkdir()
    (here / "Cargo.toml").write_text(CRATE)
    (here / "src/lib.rs").write_text("".join(FUNCTION.format(index) for index in range(25)))
    (here / "test_work.py").write_text(TESTS)
    (here / ".env").write_text("KEY=value\n")
    (here / "work.js").write_text(SCRIPT)
    (here / "main.c").write_text('#include <stdio.h>\nint main(void) { puts(""); }\n')


def main(stockade: Path) -> None:
    def compare(name: str, argv: Sequence[str], rounds: int, explained: bool = False) -> None:
        if not shutil.which(argv[0]):
            return row(name, "not installed")
        confined = spawning([stockade, "run", "--", *argv])
        explaining = spawning([stockade, "run", "--explain", "--", *argv])
        base, other = (confined, explaining) if explained else (spawning(argv), confined)
        times = interleave({"base": base, "other": other}, rounds)
        ratio = f"{times['other'] / times['base']:.3f}x"
        row(f"{name} ({times['base']:.0f} ms)", ratio, "2x" if explained else "1.03x")

    with checkout() as here:
        write_project(here)
        build = ["sh", "-c", "rm -rf target && cargo build --offline"]
        compare("a cargo build", build, 21)
        compare("a Python test run", [sys.executable, "-m", "unittest"], 21)
        compare("a node script", ["node", "work.js"], 21)
        compare("--explain on a Python start-up", [sys.executable, "-c", "import json"], 41, True)
        compare("--explain on a small C build", ["cc", "main.c"], 41, True)
