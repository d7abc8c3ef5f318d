"""One local server that is an index for each package manager, with generated packages."""

import base64
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PACKAGES = [f"pkg{number}" for number in range(20)]
MODULES = 50
# Maven's own plugins come from Debian's libmaven-compiler-plugin-java and junit5.
MAVEN_REPOSITORY = Path("/usr/share/maven-repo")


def zipped(files: dict[str, str]) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files: dict[str, str]) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def filler(prefix: str, suffix: str, line: str) -> dict[str, str]:
    return {
        f"{prefix}/m{number}{suffix}": f"{line} {prefix} {number}\n" * 100
        for number in range(MODULES)
    }


def for_python(name: str) -> dict[str, bytes]:
    info, wheel = f"{name}-1.0.dist-info", f"{name}-1.0-py3-none-any.whl"
    files = filler(name, ".py", "#") | {
        f"{name}/__init__.py": f"NAME = {name!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    data = zipped(
        files | {f"{info}/RECORD": "".join(f"{it},,\n" for it in [*files, f"{info}/RECORD"])}
    )
    link = f'<a href="/files/{wheel}#sha256={hashlib.sha256(data).hexdigest()}">{wheel}</a>'
    return {f"/simple/{name}/": link.encode(), f"/files/{wheel}": data}


def for_node(name: str, url: str) -> dict[str, bytes]:
    manifest = {"name": name, "version": "1.0.0"}
    files = {
        "package/package.json": json.dumps(manifest),
        "package/index.js": f"exports.name = '{name}'",
    }
    data = tarred(filler("package", ".js", f"// {name}") | files)
    digest = base64.b64encode(hashlib.sha512(data).digest()).decode()
    dist = {"tarball": f"{url}/files/{name}.tgz", "integrity": f"sha512-{digest}"}
    versions = {"1.0.0": manifest | {"dist": dist}}
    listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    return {f"/npm/{name}": json.dumps(listing).encode(), f"/files/{name}.tgz": data}


def for_cargo(name: str) -> dict[str, bytes]:
    data = tarred({
        f"{name}-1.0.0/Cargo.toml": f"[package]\nname = '{name}'\nversion = '1.0.0'\n",
        f"{name}-1.0.0/src/lib.rs": f'pub const NAME: &str = "{name}";',
    })  # fmt: skip
    checksum = hashlib.sha256(data).hexdigest()
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum}
    return {
        f"/cargo/pk/{name[2:4]}/{name}": json.dumps(entry).encode(),
        f"/files/{name}/1.0.0/download": data,
    }


def for_go(name: str) -> dict[str, bytes]:
    module = f"example.com/{name}"
    files = {"go.mod": f"module {module}\n", "a.go": f'package {name}\nconst Name = "{name}"\n'}
    return {
        f"/go/{module}/@v/v1.0.0.info": b'{"Version": "v1.0.0"}',
        f"/go/{module}/@v/v1.0.0.mod": files["go.mod"].encode(),
        f"/go/{module}/@v/v1.0.0.zip": zipped(
            {f"{module}@v1.0.0/{it}": text for it, text in files.items()}
        ),
    }


class Index(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = 0
        self.files = {"/cargo/config.json": json.dumps({"dl": f"{self.url}/files"}).encode()}
        for name in PACKAGES:
            self.files |= (
                for_python(name) | for_node(name, self.url) | for_cargo(name) | for_go(name)
            )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients drop the connections that they have kept open."""

    def find(self, path: str) -> bytes | None:
        if not path.startswith("/maven/") or ".." in path:
            return self.files.get(path)
        file = MAVEN_REPOSITORY / path.removeprefix("/maven/").removesuffix(".sha1")
        if not file.is_file():
            return None
        data = file.read_bytes()
        return hashlib.sha1(data).hexdigest().encode() if path.endswith(".sha1") else data


class Handler(BaseHTTPRequestHandler):
    server: Index
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self) -> bytes:
        body = self.server.find(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header(
            "Content-Type", "text/html" if "/simple/" in self.path else "application/json"
        )
        self.send_header("Cache-Control", "max-age=3600")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self) -> None:
        body = self.do_HEAD()
        if body and (self.path.startswith("/files/") or self.path.endswith((".zip", ".jar"))):
            self.server.downloads += 1
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
