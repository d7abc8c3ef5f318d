"""What is raised when there is no report to return."""


class Error(Exception):
    """The server refused a request, or has gone. `kind` is that of a refusal, such as "ceiling"."""

    def __init__(self, message: str, kind: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind


class Cancelled(Error):
    """The run's `Cancellation` was used. The command has been killed, or never started."""
