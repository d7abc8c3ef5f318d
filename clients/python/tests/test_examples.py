"""The examples, run as a user would. scripts/check-clients says how each broker is started."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stockade

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
BROKERS = [[sys.executable, EXAMPLES / "broker.py"], *json.loads(os.environ.get("BROKERS", "[]"))]


def talk(argv, lines, **options):
    text = "".join(f"{line}\n" for line in lines)
    return subprocess.check_output(argv, input=text, text=True, **options).splitlines()


@pytest.mark.parametrize("broker", BROKERS, ids=lambda it: Path(it[-1]).name)
def test_a_broker_confines_its_tools_with_the_flag(broker):
    tools = ["echo hello", "cat ~/decoy"]
    assert talk(broker, tools) == ["hello", "[status 0]", "decoy[status 0]"]
    *allowed, error, status = talk([*broker, "--sandbox"], tools)
    assert (allowed, status) == (["hello", "[status 0]"], "[status 1]")
    assert "No such file" in error


def test_a_wrapped_mcp_server_reads_only_its_directory():
    shutil.copytree(EXAMPLES / "mcp", "mcp")
    wrapped = json.loads(Path("mcp/mcp.json").read_text())["mcpServers"]["files"]["args"]
    calls = [{"name": "read_file", "arguments": {"path": it}} for it in ("mcp.json", "~/decoy")]
    lines = [json.dumps({"id": 1, "method": "tools/call", "params": it}) for it in calls]

    def results(argv):
        return [json.loads(it)["result"] for it in talk(argv, lines, cwd="mcp")]

    bare, confined = results(wrapped[-2:]), results([stockade.binary(), *wrapped])
    assert [it["isError"] for it in bare + confined] == [False, False, False, True]
    assert "No such file" in confined[1]["content"][0]["text"]
