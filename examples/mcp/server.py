"""A small stdio MCP server whose one tool reads any file that it can. See mcp.json."""

import json
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def read_file(path: str) -> Json:
    try:
        text, failed = Path(path).expanduser().read_text(errors="replace"), False
    except OSError as error:
        text, failed = str(error), True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def answer(method: str, params: Json) -> Json:
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "files", "version": "1"}}
        return {"result": {"protocolVersion": "2025-06-18", **about}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": "read_file", "inputSchema": SCHEMA}]}}
    if method == "tools/call":
        return {"result": read_file(params["arguments"]["path"])}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": -32601, "message": "no such method"}}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = answer(request["method"], request.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
