"""Putting a secret into requests, against a direct connection and the peers that are on PATH.

As in `network`, everything runs in a network namespace of its own, and the clients take turns.
"""

import base64
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from network import ADDRESS, HERE, NAME, PYTHON, build_network, in_own_network, medians, start
from timing import interleave, row, spawning

TOKEN = "bench-4f9a0c1d2e3b4f9a0c1d2e3b"
MEGABYTES = 32
PROXY_PORT = 8080
# It runs curl with the arguments on each line, and prints the requests made a second, or 0 if one
# failed. Starting and connecting are taken off, and COUNT grows until the rest takes long enough.
CLIENT = """
import os, subprocess, sys, time
curl = ["curl", "-fs", "--fail-early", "--http1.1", "--max-time", "20"]
curl += ["-H", "Authorization: Bearer " + os.environ.get("TOKEN", "placeholder")]
counts = {}

def seconds(line, count):
    args = line.replace("COUNT", str(count)).split()
    began = time.perf_counter()
    subprocess.check_call(curl + args, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began

def rate(line):
    least = 8 if "-Z" in line else 1
    base, more = seconds(line, least), counts.get(line, 1 if "large" in line else 32)
    while (taken := seconds(line, least + more) - base) < 0.3:
        more *= 4 if taken < 0.1 else 2
    counts[line] = more
    return more / taken

for line in sys.stdin:
    try:
        print(0 if line == "ready\\n" else rate(line), flush=True)
    except subprocess.CalledProcessError:
        print(0, flush=True)
"""
MITMPROXY_ADDON = f"""
def requestheaders(flow):
    flow.request.headers["authorization"] = "Bearer {TOKEN}"
    flow.request.stream = flow.request.method == "PUT"

def responseheaders(flow):
    flow.response.stream = True
"""


def main(stockade: Path) -> None:
    in_own_network(__file__, stockade)


def make_certificates(directory: Path) -> None:
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    script = f"""
        {new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign
        {new} -subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
            -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{NAME}
        cat /etc/ssl/certs/ca-certificates.crt ca.pem > roots.pem
        mount --bind roots.pem /etc/ssl/certs/ca-certificates.crt"""
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)


def start_mitmproxy(stack: ExitStack, directory: Path) -> list[str]:
    """Returns what a client's command begins with."""
    (directory / "addon.py").write_text(MITMPROXY_ADDON)
    settings = [f"confdir={directory}", "ssl_verify_upstream_trusted_ca=ca.pem"]
    words = ["mitmdump", "-q", "-p", str(PROXY_PORT), "-s", "addon.py"]
    words += [word for setting in settings for word in ["--set", setting]]
    process = stack.enter_context(subprocess.Popen(words, cwd=directory))
    stack.callback(process.terminate)
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", PROXY_PORT)):
            break
        time.sleep(0.1)
    proxy = f"https_proxy=http://127.0.0.1:{PROXY_PORT}"
    return ["env", "-u", "TOKEN", proxy, "CURL_CA_BUNDLE=mitmproxy-ca-cert.pem"]


def sandlock(directory: Path) -> list[str]:
    readable = ["/usr", "/lib", "/lib64", "/bin", "/etc", str(directory)]
    # It logs each request.
    words = ["sh", "-c", 'exec "$@" 2>/dev/null', "sh", "sandlock", "run"]
    words += [word for path in readable for word in ["-r", path]]
    words += ["-w", "/dev/null", "--http-allow", f"* {NAME}/*", "--credential", "key=env:TOKEN"]
    words += ["--http-auth", f"* {NAME}/* bearer key"]
    return [*words, "--http-inject-ca", "/etc/ssl/certs/ca-certificates.crt", "--"]


def nono(directory: Path) -> list[str]:
    route = {"upstream": f"https://{NAME}", "credential_key": "env://TOKEN", "env_var": "TOKEN"}
    network = {"credentials": ["api"], "custom_credentials": {"api": route}}
    (directory / "nono.json").write_text(json.dumps({"meta": {"name": "b"}, "network": network}))
    quiet = ["env", "NONO_NO_UPDATE_CHECK=1", "NONO_NO_PACK_UPDATE_HINTS=1"]
    return [
        *quiet,
        "nono",
        "run",
        "--silent",
        "--read",
        ".",
        "--allow-cwd",
        "--profile",
        "./nono.json",
        "--",
    ]


def compare(name: str, figures: dict[str, float], unit: str, goal: str = "") -> None:
    print(name)
    for way, figure in figures.items():
        row(way, f"{figure:,.0f} {unit}" if figure else "fails")
    peers = [figure for way, figure in figures.items() if way not in ("direct", "stockade")]
    if any(peers):
        row("stockade against the fastest peer", f"{figures['stockade'] / max(peers):.2f}x", goal)


def measure(stockade: str, stack: ExitStack, directory: Path) -> None:
    build_network(directory)
    make_certificates(directory)
    (directory / "large").write_bytes(base64.b64encode(random.randbytes(3 << 18)) * MEGABYTES)
    with_token = ["env", f"TOKEN={TOKEN}", f"MEGABYTES={MEGABYTES}"]
    start(stack, [*with_token, "node", str(HERE / "injection_api.js")], directory)
    run = [stockade, "run", "--allow-private", ADDRESS]
    ways = {"direct": [], "stockade": [*run, "--secret", f"TOKEN@{NAME}", "--"]}
    if shutil.which("mitmdump"):
        ways["mitmproxy"] = start_mitmproxy(stack, directory)
    for peer in (sandlock, nono):
        if shutil.which(peer.__name__):
            ways[peer.__name__] = peer(directory)
    clients = {
        way: start(stack, [*with_token, *words, PYTHON, "-c", CLIENT], directory)
        for way, words in ways.items()
    }

    def rates(task: str, amount: int = 1) -> dict[str, float]:
        return {way: amount * rate for way, rate in medians(clients, task).items()}

    many = f"https://{NAME}/[1-COUNT]"
    in_turn = rates(many)
    compare("requests on one connection", in_turn, "a second", "2x")
    added = 1000 / in_turn["stockade"] - 1000 / in_turn["direct"]
    row("added to each", f"{added:.3f} ms", "0.15 ms")
    at_once = rates(f"-Z --parallel-max 8 --no-progress-meter {many}")
    compare("requests on eight", at_once, "a second", "2x")
    compare("download", rates(f"https://{NAME}/large?[1-COUNT]", MEGABYTES), "MiB/s", "2x")
    compare("upload", rates(f"-T large https://{NAME}/[1-COUNT]", MEGABYTES), "MiB/s", "2x")

    os.chdir(directory)
    os.environ.clear()
    os.environ.update(PATH=os.defpath, HOME=str(directory.parent), TOKEN=TOKEN)
    launches = {"with": ways["stockade"], "without": [*run, "--allow-host", NAME, "--"]}
    tasks = {name: spawning([*words, "/bin/true"]) for name, words in launches.items()}
    times = interleave(tasks, 200, pause=0.005)
    row("a secret adds to a launch", f"{times['with'] - times['without']:.2f} ms", "3 ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, ExitStack() as opened:
        Path(home, "work").mkdir()
        measure(sys.argv[1], opened, Path(home, "work"))
