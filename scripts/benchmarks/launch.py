"""Cold launches of /bin/true under the default profile, in a git checkout."""

import os
import shutil
import subprocess
from pathlib import Path

from timing import bubblewraps, checkout, interleave, row, spawning

TRUE = "/bin/true"
# Each as its own documentation starts a confined command.
PEERS = {
    "sandlock": ["sandlock", "run", "-r", "/usr", "-r", "/lib", "-r", "/lib64", "-r", "/bin", "--"],
    "hakoniwa": ["hakoniwa", "run", "--unshare-all", "--"],
    "nono": ["nono", "run", "--silent", "--allow-cwd", "--"],
    "firejail": ["firejail", "--quiet", "--net=none"],
    "sandbox-runtime": ["srt"],
}


def megabytes(stockade: Path) -> float:
    """The peak resident size of the supervisor, and what its children hold besides."""
    argv: list[str | Path] = [stockade, "run", "sh", "-c", "echo; read -r line"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout is not None
        run.stdout.readline()
        children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        sizes = [
            int(line.split()[1])
            for pid, key in [(str(run.pid), "VmHWM:"), *((it, "RssAnon:") for it in children)]
            for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            if line.startswith(key)
        ]
        run.communicate(b"\n")
    return sum(sizes) / 1024


def main(stockade: Path) -> None:
    os.environ.update(NONO_NO_UPDATE_CHECK="1", NONO_NO_PACK_UPDATE_HINTS="1")
    with checkout():
        ours = spawning([stockade, "run", "--", TRUE])
        times = interleave(
            {
                "bare": spawning([TRUE]),
                "stockade, every wall": ours,
            }
            | {name: spawning([*words, TRUE]) for name, words in bubblewraps(stockade).items()},
            rounds=500,
        )
        for name, taken in times.items():
            row(f"{name}, as uid {os.getuid()}", f"{taken:.2f} ms")
        bare, confined, *others = times.values()
        for name, other in zip(list(times)[2:], others, strict=True):
            row(f"overhead against {name}", f"{(confined - bare) / (other - bare):.2f}x", "0.5x")
        for name, prefix in PEERS.items():
            if shutil.which(prefix[0]):
                pair = interleave({"ours": ours, name: spawning([*prefix, TRUE])}, rounds=50)
                row(f"times faster than {name}", f"{pair[name] / pair['ours']:.1f}x", "2x")
        row("memory", f"{megabytes(stockade):.1f} MB", "5 MB")
        row("binary", f"{stockade.stat().st_size / 2**20:.1f} MB", "5 MB")
