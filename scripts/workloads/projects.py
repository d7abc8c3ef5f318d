"""Each package manager installs from a local index, with no flags after `stockade init`."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from indexes import MAVEN_REPOSITORY, PACKAGES, Index
from place import Place, difference, report
from timing import interleave

ROUNDS = 7


class Project(NamedTuple):
    files: dict[str, str]
    install: str
    use: str
    # Undoes the installation, and leaves the caches.
    clean: str


def python_projects(url: str) -> dict[str, Project]:
    project = "[project]\nname = 'a'\nversion = '1'\nrequires-python = '>=3.9'\n"
    project += f"dependencies = {PACKAGES}\n"
    use = "python -c 'import pkg7; print(pkg7.NAME)'"
    # pip keeps nothing from a plain HTTP host that it has not been told to trust.
    pip_conf = f"[global]\nindex-url = {url}/simple\ntrusted-host = 127.0.0.1\n"
    source = "[tool.poetry]\npackage-mode = false\n"
    source += f"[[tool.poetry.source]]\nname = 'a'\nurl = '{url}/simple/'\n"
    return {
        "pip": Project(
            {"~/.config/pip/pip.conf": pip_conf, "requirements.txt": "\n".join(PACKAGES)},
            "test -d .venv || python3 -m venv .venv; .venv/bin/pip install -q -r requirements.txt",
            f".venv/bin/{use}",
            "rm -r .venv/lib/*/site-packages/pkg*",
        ),
        "uv": Project(
            {
                "~/.config/uv/uv.toml": f"[[index]]\nurl = '{url}/simple'\ndefault = true\n",
                "pyproject.toml": project,
            },
            "uv sync -q",
            f"uv run -q {use}",
            "rm -r .venv",
        ),
        "poetry": Project(
            {
                "~/.config/pypoetry/config.toml": "[keyring]\nenabled = false\n",
                "pyproject.toml": project + source,
            },
            "poetry install -q",
            f"poetry run {use}",
            "rm -r ~/.cache/pypoetry/virtualenvs/*/lib/*/site-packages/pkg*",
        ),
    }


def node_projects(url: str) -> dict[str, Project]:
    files = {
        "~/.npmrc": f"registry={url}/npm/\nupdate-notifier=false\naudit=false\nfund=false\n",
        "package.json": json.dumps({"dependencies": dict.fromkeys(PACKAGES, "1.0.0")}),
    }
    use = "node -p 'require(\"pkg7\").name'; ls -A | grep -v stockade.toml"
    return {
        it: Project(files, f"{it} install --silent", use, "rm -r node_modules")
        for it in ["npm", "pnpm"]
    }


def compiled_projects(url: str) -> dict[str, Project]:
    few = PACKAGES[:8]
    cargo = {
        "~/.cargo/config.toml": "source.crates-io.replace-with = 'a'\n"
        f"source.a.registry = 'sparse+{url}/cargo/'\n",
        "Cargo.toml": "[package]\nname = 'a'\nedition = '2021'\n[dependencies]\n"
        + "".join(f"{it} = '1'\n" for it in few),
        "src/main.rs": 'fn main() { println!("{}", pkg7::NAME) }',
    }
    go = {
        "~/.config/go/env": f"GOPROXY={url}/go\nGOSUMDB=off\nGOFLAGS=-mod=mod\n",
        "go.mod": "module a\n" + "".join(f"require example.com/{it} v1.0.0\n" for it in few),
        "a.go": 'package main\nimport ("fmt"; "example.com/pkg7")\n'
        "func main() { fmt.Println(pkg7.Name) }\n",
    }
    plugin = "org.apache.maven.plugins:maven-compiler-plugin"
    versions = (MAVEN_REPOSITORY / "org/apache/maven/plugins/maven-compiler-plugin").glob("*")
    version = max((it.name for it in versions), default="")
    mirror = f"<mirror><id>a</id><mirrorOf>*</mirrorOf><url>{url}/maven</url></mirror>"
    maven = {
        "~/.m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>",
        "pom.xml": "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId>"
        "<artifactId>a</artifactId><version>1</version></project>",
        "src/main/java/A.java": "class A { public static void main(String[] a) "
        "{ System.out.print(7); } }",
    }
    # Java takes its home from the account, which outside is not the throw-away one.
    mvn = f"MAVEN_OPTS=-Duser.home=$HOME mvn -q -B {plugin}:{version}:compile >&2"
    return {
        "cargo": Project(cargo, "cargo build -q", "target/debug/a", "rm -r target"),
        "go": Project(go, "go build -o a", "./a", "rm a"),
        "maven": Project(maven, mvn, "java -cp target/classes A", "rm -r target"),
    }


def compare(name: str, project: Project, index: Index, places: list[Place]) -> int:
    for place in places:
        place.write(project.files)
    inside, outside = places
    inside.call([*inside.stockade, "init"]).check_returncode()
    installed = [place.run(project.install) for place in places]
    problem = difference(*installed) or difference(
        inside.run(project.use), outside.run(project.use)
    )
    if problem:
        return report(name, problem)

    def clean() -> None:
        for place in places:
            place.run(f"{project.clean} || :")

    def install(place: Place) -> None:
        place.run(project.install).check_returncode()

    index.downloads = 0
    times = interleave(
        {"in": partial(install, inside), "out": partial(install, outside)}, ROUNDS, prepare=clean
    )
    ratio = times["in"] / times["out"]
    figures = f"(a second install: {ratio:.2f}x of {times['out']:.0f} ms; goal: 1.1x)"
    return report(name, f"{index.downloads} downloads" if index.downloads else "", figures)


def main(stockade: list[str], root: Path, only: list[str]) -> int:
    index = Index()
    projects = python_projects(index.url) | node_projects(index.url) | compiled_projects(index.url)
    return sum(
        compare(it, projects[it], index, [Place(stockade, root), Place([], root)])
        for it in only or projects
    )
