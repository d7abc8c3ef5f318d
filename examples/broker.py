"""A tool broker: each line of input is a shell command, and `--sandbox` confines them.

echo 'ls ~' | python3 broker.py --sandbox
"""

import subprocess
import sys

import stockade


def call_tool(script: str, sandbox: bool) -> str:
    argv = ["sh", "-c", script]
    result = (
        stockade.run(argv, timeout=30, text=True)
        if sandbox
        else subprocess.run(argv, timeout=30, text=True, input="", capture_output=True)
    )
    return f"{result.stdout}{result.stderr}[status {result.returncode}]"


if __name__ == "__main__":
    for line in sys.stdin:
        print(call_tool(line, sandbox="--sandbox" in sys.argv), flush=True)
