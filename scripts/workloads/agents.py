"""Real coding agents edit, test and commit, against a mock API, with only `-p NAME`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from place import Place, report

Json = dict[str, Any]

WORK = "sed -i s/-/+/ add.py && python3 -B test_add.py && git commit -qam 'Fix add'"
FILES = {
    "add.py": "def add(a, b):\n    return a - b\n",
    "test_add.py": "from add import add\n\nassert add(1, 2) == 3\n",
    # Given another server, Gemini must be told how to log in, outside too.
    ".gemini/settings.json": '{"security": {"auth": {"selectedType": "gemini-api-key"}}}',
    "~/.gitconfig": "[user]\nname = Test\nemail = test@example.com\n",
}
AGENTS = {
    "claude": "claude -p --allowedTools Bash -- 'Fix add'",
    # It takes its server only from its settings.
    "codex": "codex exec -m mock -c openai_base_url=$OPENAI_BASE_URL 'Fix add'",
    "gemini": "GEMINI_CLI_TRUST_WORKSPACE=true gemini --yolo -m mock -p 'Fix add'",
    "opencode": "opencode run -m anthropic/claude-sonnet-4-5 'Fix add'",
}


def anthropic(request: Json) -> list[Json]:
    shell = next(
        (it["name"] for it in request.get("tools", []) if it["name"].lower() == "bash"), None
    )
    block: Json = {"type": "text", "text": ""}
    delta = {"type": "text_delta", "text": "Done."}
    calls = shell and '"tool_result"' not in json.dumps(request["messages"])
    if calls:
        block = {"type": "tool_use", "id": "toolu_1", "name": shell, "input": {}}
        delta = {
            "type": "input_json_delta",
            "partial_json": json.dumps({"command": WORK, "description": "Fix"}),
        }
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "mock",
        "content": [],
        "usage": usage,
    }
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use" if calls else "end_turn"},
            "usage": usage,
        },
        {"type": "message_stop"},
    ]


def openai(request: Json) -> list[Json]:
    item: Json = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Done."}],
    }
    if not any(it["type"] == "function_call_output" for it in request["input"]):
        item = {
            "type": "function_call",
            "call_id": "call_1",
            "name": "exec_command",
            "arguments": json.dumps({"cmd": WORK}),
        }
    return [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1"}},
    ]


def google(request: Json) -> list[Json]:
    part: Json = {"text": "Done."}
    if "functionResponse" not in json.dumps(request["contents"]):
        part = {"functionCall": {"name": "run_shell_command", "args": {"command": WORK}}}
    return [
        {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
    ]


class MockApi(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = anthropic if "messages" in request else openai if "input" in request else google
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in answer(request):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def do_GET(self) -> None:
        # Upgrade Required makes a client give up on WebSockets at once.
        self.protocol_version = "HTTP/1.1"
        self.send_error(426)

    def log_message(self, format: str, *args: object) -> None:
        pass


def main(stockade: list[str], root: Path, only: list[str]) -> int:
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockApi)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    env = dict.fromkeys(["ANTHROPIC_BASE_URL", "OPENAI_BASE_URL", "GOOGLE_GEMINI_BASE_URL"], url)
    env |= dict.fromkeys(["ANTHROPIC_API_KEY", "CODEX_API_KEY", "GEMINI_API_KEY"], "mock")
    unexpected = 0
    for name in only or AGENTS:
        place = Place(stockade, root, env)
        place.write(FILES)
        place.call(["sh", "-ec", "git init -q; git add .; git commit -qm first"]).check_returncode()
        done = place.run(AGENTS[name], "-p", name)
        state = place.call(["sh", "-c", "git log -1 --format=%s; git status --short"]).stdout
        has_worked = done.returncode == 0 and state == "Fix add\n"
        unexpected += report(
            name, "" if has_worked else f"{state!r}: {(done.stdout + done.stderr)[-1500:]}"
        )
    return unexpected
