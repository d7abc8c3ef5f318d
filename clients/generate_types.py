#!/usr/bin/env python3
"""Writes both clients' types from docs/schema. With --check, fails if they are out of date."""

import json
import sys
from pathlib import Path
from typing import Any

CLIENTS = Path(__file__).resolve().parent
NOTICE = "Generated from docs/schema by clients/generate_types.py. Do not edit."
Schema = dict[str, Any]


class Python:
    file = "python/stockade/types.py"
    head = f'"""{NOTICE}"""\n\nfrom collections.abc import Mapping, Sequence\n'
    head += "from typing import Literal, TypedDict\n"
    scalars = dict(string="str", integer="int", number="float", boolean="bool", null="None")
    literal, array, mapping = "Literal[{}]", "Sequence[{}]", "Mapping[str, {}]"
    alias = "{} = {}\n"

    def record(self, name: str, fields: dict[str, str], is_total: bool) -> str:
        lines = "".join(f'    "{key}": {kind},\n' for key, kind in fields.items())
        return f'{name} = TypedDict("{name}", {{\n{lines}}}, total={is_total})\n'


class TypeScript(Python):
    file = "node/src/types.ts"
    head = f"// {NOTICE}\n"
    scalars = dict(
        string="string", integer="number", number="number", boolean="boolean", null="null"
    )
    literal, array, mapping = "{}", "readonly ({})[]", "Readonly<Record<string, {}>>"
    alias = "export type {} = {};\n"

    def record(self, name: str, fields: dict[str, str], is_total: bool) -> str:
        mark = "" if is_total else "?"
        lines = "".join(f"  {key}{mark}: {kind};\n" for key, kind in fields.items())
        return f"export interface {name} {{\n{lines}}}\n"


def declarations(language: Python, root: Schema, name: str, is_total: bool) -> dict[str, str]:
    """The types that `root` needs, each after those that it uses."""
    declared: dict[str, str] = {}

    def declare(name: str, schema: Schema) -> str:
        if "properties" in schema:
            fields = {key: spell(it) for key, it in schema["properties"].items()}
            declared[name] = language.record(name, fields, is_total)
        else:
            declared[name] = language.alias.format(name, spell(schema))
        return name

    def spell(schema: Schema) -> str:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            return declare(name, root["$defs"][name])
        if choices := schema.get("oneOf") or schema.get("anyOf"):
            return " | ".join(map(spell, choices))
        if words := schema.get("enum") or ("const" in schema and [schema["const"]]):
            return " | ".join(language.literal.format(json.dumps(word)) for word in words)
        if isinstance(schema["type"], list):
            return " | ".join(spell({**schema, "type": kind}) for kind in schema["type"])
        if schema["type"] == "array":
            return language.array.format(spell(schema["items"]))
        if schema["type"] == "object":
            values = schema.get("additionalProperties") or [*schema["properties"].values()][0]
            return language.mapping.format(spell(values))
        return language.scalars[schema["type"]]

    declare(name, root)
    return declared


def main() -> None:
    for language in Python(), TypeScript():
        declared = {}
        for name, is_total in ("Profile", False), ("Report", True):
            schema = json.loads((CLIENTS.parent / f"docs/schema/{name.lower()}.json").read_text())
            declared.update(declarations(language, schema, name, is_total))
        text, path = "\n".join([language.head, *declared.values()]), CLIENTS / language.file
        if "--check" not in sys.argv:
            path.write_text(text)
        elif path.read_text() != text:
            sys.exit(f"{path} is out of date; run clients/generate_types.py")


if __name__ == "__main__":
    main()
