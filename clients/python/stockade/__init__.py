"""Run a command that you do not trust behind walls that the kernel enforces.

    result = stockade.run(["python3", "script.py"], timeout=30, text=True)

`stockade.aio` has the same for asyncio.
"""

from ._channel import Cancellation
from ._client import Client, Session, Stage, run, session, stage
from ._errors import Cancelled, Error
from ._messages import Applied, CalledProcessError, Change, CompletedProcess
from ._server import binary
from .types import Profile, Report

__all__ = [
    "Applied",
    "CalledProcessError",
    "Cancellation",
    "Cancelled",
    "Change",
    "Client",
    "CompletedProcess",
    "Error",
    "Profile",
    "Report",
    "Session",
    "Stage",
    "binary",
    "run",
    "session",
    "stage",
]
