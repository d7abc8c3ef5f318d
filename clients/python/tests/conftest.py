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


@pytest.fixture
def approvable(tmp_path):
    """A loopback server, as its target, a ceiling that allows it, and a run that connects to it."""
    server = http.server.HTTPServer(("127.0.0.2", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    target, ceiling = f"127.0.0.2:{server.server_port}", tmp_path / "ceiling.toml"
    ceiling.write_text(f'[network]\nallow = ["{target}"]\nprivate = ["127.0.0.2/32"]')
    argv = ["bash", "-c", f"exec 3<>/dev/tcp/{target.replace(':', '/')}"]
    yield target, argv, {"ceiling": ceiling, "policy": {"network": {"private": ["127.0.0.2/32"]}}}
    server.shutdown()
    server.server_close()
