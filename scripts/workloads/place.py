"""A throw-away home with a workspace in it, where commands run inside stockade or outside."""

import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

# Runs a command in a user namespace that may make no other, as in a container.
WITHOUT_NAMESPACES = [
    *("unshare", "--map-current-user", "--keep-caps", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --inh-caps -all --ambient-caps -all "$@"',  # noqa: E501
    "sh",
]
# No tool may look for updates or report on itself.
QUIET = {
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "NO_UPDATE_NOTIFIER": "1",
    "DO_NOT_TRACK": "1",
    "GOTOOLCHAIN": "local",
}


@dataclass
class Place:
    """`stockade` is the words that start it, and is empty outside."""

    stockade: list[str]
    root: Path
    env: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.home = Path(tempfile.mkdtemp(dir=self.root))
        self.work = self.home / "work"
        self.work.mkdir()

    def write(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            path = self.home / name[2:] if name.startswith("~/") else self.work / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def call(self, argv: list[str]) -> subprocess.CompletedProcess[str]:
        env = {"HOME": str(self.home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        return subprocess.run(
            argv,
            cwd=self.work,
            env=env | QUIET | self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    def run(self, script: str, *flags: str) -> subprocess.CompletedProcess[str]:
        sandbox = [*self.stockade, "run", *flags, "--"] if self.stockade else []
        return self.call([*sandbox, "sh", "-ec", script])


def report(name: str, problem: str, figures: str = "") -> int:
    """Prints how one workload went. Returns how many unexpected results that is."""
    print(
        f"{name}: {f'UNEXPECTED: {problem}' if problem else 'same'} {figures}".strip(), flush=True
    )
    return int(bool(problem))


def difference(
    inside: subprocess.CompletedProcess[str], outside: subprocess.CompletedProcess[str]
) -> str:
    for place, done in [("outside", outside), ("inside", inside)]:
        if done.returncode:
            return f"it fails {place}: {(done.stdout + done.stderr)[-1500:]}"
    if inside.stdout != outside.stdout:
        return f"{inside.stdout[-300:]!r} inside, {outside.stdout[-300:]!r} outside"
    return ""
