import http.server
import threading

import pytest

import stockade


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A workspace in a throw-away home, which also holds a decoy."""
    project = tmp_path / "home/project"
    project.mkdir(parents=True)
    (project.parent / "decoy").write_text("decoy")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.chdir(project)
    return project


@pytest.fixture
def client():
    with stockade.Client() as client:
        yield client


class Proxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def approvable(tmp_path, monkeypatch):
    """A target that only the ceiling allows, and a run that connects to it. A proxy plays it."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Proxy)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "localhost")
    target, ceiling = "192.0.2.1:443", tmp_path / "ceiling.toml"
    ceiling.write_text(f'[network]\nallow = ["{target}"]\nprivate = ["192.0.2.0/24"]')
    argv = ["bash", "-c", ": <>/dev/tcp/192.0.2.1/443"]
    yield target, argv, {"ceiling": ceiling, "policy": {"network": {"private": ["192.0.2.0/24"]}}}
    server.shutdown()
    server.server_close()
