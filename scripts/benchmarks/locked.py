"""Real work with no namespaces, in a checkout with a `.env`, against bare and sandlock."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import work
from timing import checkout, interleave, row, spawning

sys.path.append(str(Path(__file__).parent.parent / "workloads"))
from indexes import PACKAGES, for_node  # noqa: E402
from place import WITHOUT_NAMESPACES  # noqa: E402

FILES = 10_000


def write_archive(path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for index in range(FILES):
            entry = tarfile.TarInfo(f"tree/{index // 100}/{index}")
            entry.size, entry.uid, entry.gid = 5, os.getuid(), os.getgid()
            archive.addfile(entry, BytesIO(b"tiny\n"))


def write_node_project(here: Path) -> None:
    """Its packages are tarballs in the project, so that no run needs a network."""
    for name in PACKAGES:
        (here / f"{name}.tgz").write_bytes(for_node(name, "")[f"/files/{name}.tgz"])
    dependencies = {name: f"file:{name}.tgz" for name in PACKAGES}
    (here / "package.json").write_text(json.dumps({"dependencies": dependencies}))
    settings = "update-notifier=false\naudit=false\nfund=false\noffline=true\ncache=npm-cache\n"
    (here / ".npmrc").write_text(settings)
    subprocess.run(["npm", "install", "--silent"], check=True)


def sandlock(here: Path) -> list[str]:
    """With what these jobs need. It cannot hide `.env` in a writable tree, so it does not."""
    readable = ["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev", Path.home()]
    words = [word for path in readable for word in ["-r", str(path)]]
    return ["sandlock", "run", *words, "-w", str(here), "-w", "/tmp", "-w", "/dev/null", "--"]


def main(stockade: Path) -> None:
    def compare(name: str, argv: Sequence[str], makes: str, goal: str) -> None:
        sandboxes = {"bare": [], "stockade": [str(stockade), "run", "--"]}
        if shutil.which("sandlock"):
            sandboxes["sandlock"] = sandlock(Path.cwd())
        tasks = {
            key: spawning([*WITHOUT_NAMESPACES, *words, *argv]) for key, words in sandboxes.items()
        }
        times = interleave(tasks, 9, prepare=lambda: shutil.rmtree(makes, ignore_errors=True))
        ours = times["stockade"]
        row(f"{name} ({times['bare']:.0f} ms)", f"{ours / times['bare']:.2f}x", goal)
        if "sandlock" in times:
            row("  against sandlock", f"{ours / times['sandlock']:.2f}x", "under 1x")

    with checkout() as here:
        work.write_project(here)
        write_archive(here / "tree.tar")
        write_node_project(here)
        compare("a cargo build", ["cargo", "build", "--offline"], "target", "1.15x")
        compare("a Python test run", [sys.executable, "-m", "unittest"], "__pycache__", "1.15x")
        compare("npm ci", ["npm", "ci"], "node_modules", "1.15x")
        compare(f"unpacking {FILES:,} files", ["tar", "xf", "tree.tar"], "tree", "3.5x")
        (here / ".env").unlink()
        search = ["grep", "-rqv", "tiny", "tree", "tree.tar"]
        subprocess.run(["tar", "xf", "tree.tar"], check=True)
        compare("reading them, with nothing to hide", search, "nothing", "")
