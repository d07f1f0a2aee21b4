"""Read the YAML and JSON that users type, strictly."""

from __future__ import annotations

import itertools
import json
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from distgroups.base.errors import DistgroupsError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # counted with aliases expanded
MAX_DEPTH = 32
MAX_DIALECT_LINE_BYTES = 16 * 1024
MAX_MULTILINE_STRINGS = 100
_ADVICE = {  # by a part of PyYAML's message
    "alias": 'A glob that starts with * needs quotes: "*.bias".',
    r"'\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the ``` lines of a code fence, and quote a value that starts with a backtick.",
}


class _Loader(yaml.SafeLoader):
    """Numbers as YAML 1.2 reads them: 3e-4 is one, 010 is ten, and 1:30 is text.

    Booleans are YAML 1.1's, with `no` and `off`, as the launcher reads its config. No library's loader does both.
    """

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError, OverflowError):  # PyYAML trusts a tag, as in `!!bool x`
            _, _, tag = node.tag.rpartition(":")
            raise ValueError(f"line {node.start_mark.line + 1}: the value does not fit its tag !!{tag}") from None


_INT_TAG = "tag:yaml.org,2002:int"
_FLOAT_TAG = "tag:yaml.org,2002:float"
_TIMESTAMP_TAG = "tag:yaml.org,2002:timestamp"
_INT = re.compile(r"[-+]?[0-9][0-9_]*$")
_FLOAT = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|\.inf|\.nan)$", re.IGNORECASE)

_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT_TAG, _FLOAT_TAG, _TIMESTAMP_TAG)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT_TAG, _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(_FLOAT_TAG, _FLOAT, list("-+0123456789."))
_Loader.add_constructor(_INT_TAG, lambda loader, node: int(node.value))


def read_document(path: str | os.PathLike[str], error: type[DistgroupsError], dialect: ModuleType | None = None) -> Any:
    """Parse a file with a `dialect` of JSON if one is given, as JSON if it is named so, and otherwise as YAML."""
    try:
        data = _read_bytes(path)
        if dialect is not None:
            document = _parse_dialect(data, dialect)
        elif Path(path).suffix.lower() == ".json":
            document = json.loads(data, object_pairs_hook=_refuse_repeated_keys)
        else:
            document = _parse_yaml(data)
        _check_depth(document)
        return document
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as cause:
        raise error(f"Cannot read {path}: {_explain(cause)}") from cause


def _explain(cause: Exception) -> str:
    if isinstance(cause, OSError):
        return f"{cause.strerror}."
    if isinstance(cause, RecursionError):
        return f"it is nested more than {MAX_DEPTH} deep."
    if isinstance(cause, json.JSONDecodeError):
        return f"it is not valid JSON, which has no comments or trailing commas. {cause}."
    message = str(cause).replace('in "<byte string>", ', "at ")
    return f"{message}. {_advice(cause)}".rstrip()


def _advice(cause: Exception) -> str:
    if isinstance(cause, UnicodeError | yaml.reader.ReaderError):
        return "Save it as UTF-8 text."
    if not isinstance(cause, yaml.MarkedYAMLError):
        return ""
    for symptom, advice in _ADVICE.items():
        if symptom in f"{cause.context} {cause.problem}":
            return advice
    if "\N{NO-BREAK SPACE}" in str(getattr(cause.problem_mark, "buffer", "")):
        return "The file has no-break spaces, which YAML reads as text; retype them as spaces."
    return ""


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB")
    if not data.strip():
        raise ValueError("it is empty")
    return data


def _parse_dialect(data: bytes, dialect: ModuleType) -> Any:
    # hjson reads a line again for each ''' in it, and a number again for each comma after it.
    if max(map(len, data.split(b"\n"))) > MAX_DIALECT_LINE_BYTES:
        raise ValueError(f"a line is longer than the limit of {MAX_DIALECT_LINE_BYTES // 1024} KiB; break it up")
    if data.count(b"'''") > 2 * MAX_MULTILINE_STRINGS:
        raise ValueError(f"it has over {MAX_MULTILINE_STRINGS} strings in triple quotes; use double quotes")
    try:
        return dialect.loads(data.decode("utf-8-sig"), object_pairs_hook=_refuse_repeated_keys)
    except IndexError:
        raise ValueError("the parser ran off its end; look for a /* or a ''' that is not closed") from None
    except OverflowError:
        raise ValueError("a number is too large for a float") from None


def _parse_yaml(data: bytes) -> Any:
    loader = _Loader(data)
    try:
        root = loader.get_single_node()
    except OverflowError:
        raise ValueError("an escape names no Unicode character") from None
    if root is None:
        raise ValueError("it holds only comments")
    _check_nodes(root)
    return loader.construct_document(root)


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object; keep one")
        found[key] = value
    return found


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            _check_depth(child, depth + 1)


def _check_nodes(root: yaml.Node) -> None:
    """Refuse repeated keys, and aliases that expand without bound, before anything is built."""
    level = [root]
    total = 1
    for _ in range(MAX_DEPTH + 1):
        children = (child for node in level for child in _children(node))
        level = list(itertools.islice(children, MAX_VALUES))
        total += len(level)
        if total > MAX_VALUES:
            break
    if level:
        raise ValueError(f"it expands to over {MAX_VALUES} values or {MAX_DEPTH} levels; use fewer YAML aliases")


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.ScalarNode):
        return []
    if isinstance(node, yaml.SequenceNode):
        return node.value
    keys = set()
    for key, _ in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line}: a key must be plain text")
        if key.value in keys:
            raise ValueError(f"line {line}: the key {key.value!r} appears twice; keep one")
        keys.add(key.value)
    return [value for _, value in node.value]
