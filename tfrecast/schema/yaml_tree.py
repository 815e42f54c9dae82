"""YAML 1.2 as a tree with line numbers and source text, for schemas and job files.

The tree is built from parser events, so that the limits on nesting and alias expansion are enforced
during parsing, and so that a key such as `on` or `007` keeps its text.
"""

import base64
import binascii
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from typing import Any

import yaml

from tfrecast.errors import SchemaError, SchemaIssue, UsageError
from tfrecast.formatting import format_count, quote_text
from tfrecast.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODES


class _MergeKey(str):
    """`<<` without quotes."""


_CORE_SCALARS: list[tuple[str, Callable[[str], object]]] = [
    (r"<<", _MergeKey),
    (r"|~|null|Null|NULL", lambda text: None),
    (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    (r"[-+]?[0-9]{1,400}", int),
    (r"0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100}", lambda text: int(text, 0)),
    (r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
]
# Keyed by a substring of the error's line or the previous one. Editors do not show the first two.
_SYNTAX_HINTS = {
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break space here or just above with a plain one",
    b"\t": "indent with spaces, not tabs",
    b"```": "remove the Markdown fence",
    b"": "check the indentation, close each bracket, and quote text with * : # or ,",
}
_BINARY_TAG = "tag:yaml.org,2002:binary"
MAX_SHOWN_ISSUES = 100
# Extra `---` lines create empty documents, which are ignored below this count.
_MAX_DOCUMENTS = 8
# YAML looks 1024 characters ahead for the colon after a key.
_MAX_SIMPLE_KEY_LENGTH = 200
_DEPTH_ERROR = f"nested deeper than the limit of {MAX_YAML_DEPTH} levels"


@dataclass
class Node:
    line: int
    # A scalar's parsed value, a list of nodes, or a dict of nodes by key text.
    value: Any
    # A scalar's source text.
    text: str | None = None
    size: int = 1
    depth: int = 0

    def to_python(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.to_python() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.to_python() for node in self.value]
        return self.value

    def get_items(self) -> list[Node]:
        """Returns a list's items, `[]` for a null, and `[self]` for any other value."""
        if isinstance(self.value, list):
            return self.value
        return [] if self.value is None else [self]


@dataclass
class Document:
    """One YAML file, and the issues found in it so far."""

    file: str
    issues: list[SchemaIssue] = field(default_factory=list)

    def add_issue(self, line: int, message: str) -> None:
        self.issues.append(SchemaIssue(self.file, line, message))

    def to_error(self) -> SchemaError:
        ordered = sorted(set(self.issues), key=lambda issue: (issue.line, issue.message))
        hidden_count = len(ordered) - MAX_SHOWN_ISSUES
        return SchemaError(
            f"{format_count(len(ordered), 'error')} in {self.file}",
            f"{hidden_count:,} more are shown after these are fixed" if hidden_count > 0 else None,
            tuple(ordered[:MAX_SHOWN_ISSUES]),
        )

    def raise_issues(self) -> None:
        if self.issues:
            raise self.to_error()

    def make_fatal_error(self, line: int, message: str) -> SchemaError:
        self.add_issue(line, message)
        return self.to_error()

    def parse_source(self, source: bytes) -> Node:
        if len(source) > MAX_YAML_BYTES:
            message = f"the file is larger than the limit of {MAX_YAML_BYTES >> 20} MiB"
            raise self.make_fatal_error(1, message)
        self._anchors: dict[str, Node] = {}
        events = yaml.parse(source, Loader=yaml.CBaseLoader)
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        try:
            roots = [self._parse_node(next(events), events) for _ in islice(starts, _MAX_DOCUMENTS)]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            if "nesting depth" in str(error.problem):
                raise self.make_fatal_error(line, _DEPTH_ERROR) from None
            nearby = b"\n".join(source.split(b"\n", line)[max(line - 2, 0) : line])
            hint = next(hint for marker, hint in _SYNTAX_HINTS.items() if marker in nearby)
            message = f"not valid YAML: {error.problem}; {hint}"
            raise self.make_fatal_error(line, message) from None
        except yaml.reader.ReaderError as error:
            line = source.count(b"\n", 0, error.position) + 1
            message = f"not text: {error.reason}; save the file as UTF-8"
            raise self.make_fatal_error(line, message) from None
        if len(roots) < _MAX_DOCUMENTS:
            roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            message = "a second YAML document; remove the `---` before it"
            raise self.make_fatal_error(roots[1].line, message)
        return roots[0] if roots else Node(1, {})

    def _parse_node(self, event: Any, events: Iterator[Any], depth: int = 0) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"*{event.anchor} names no anchor; quote it if it is text"
                raise self.make_fatal_error(line, message)
            node = self._anchors[event.anchor]
            self._check_depth(line, depth + node.depth)
            return node
        self._check_depth(line, depth)
        if isinstance(event, yaml.ScalarEvent):
            # Long text counts as several nodes, because an alias repeats it too.
            size = 1 + len(event.value) // 64
            node = Node(line, self._parse_scalar(event, line), event.value, size)
        else:
            node = self._parse_collection(event, events, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_depth(self, line: int, depth: int) -> None:
        if depth > MAX_YAML_DEPTH:
            raise self.make_fatal_error(line, _DEPTH_ERROR)

    def _parse_scalar(self, event: yaml.ScalarEvent, line: int) -> object:
        if event.tag == _BINARY_TAG:
            try:
                return base64.b64decode("".join(event.value.split()), validate=True)
            except binascii.Error, ValueError:
                raise self.make_fatal_error(line, "!!binary needs base64 text") from None
        if event.implicit[0]:
            for pattern, convert in _CORE_SCALARS:
                if re.fullmatch(pattern, event.value):
                    return convert(event.value)
        return event.value

    def _parse_collection(self, start: Any, events: Iterator[Any], depth: int) -> Node:
        node = Node(start.start_mark.line + 1, [])
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            child = self._parse_node(event, events, depth + 1)
            node.value.append(child)
            node.size += child.size
            node.depth = max(node.depth, child.depth + 1)
            if node.size > MAX_YAML_NODES:
                limit = f"the limit of {MAX_YAML_NODES:,} values, after alias expansion"
                raise self.make_fatal_error(event.start_mark.line + 1, f"the file exceeds {limit}")
        if isinstance(start, yaml.MappingStartEvent):
            node.value = self._build_mapping(node.value[::2], node.value[1::2])
        return node

    def _build_mapping(self, keys: list[Node], values: list[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        entries: dict[str, Node] = {}
        for key, value in zip(keys, values, strict=True):
            if key.text is None:
                self.add_issue(key.line, "a key must be plain text")
            elif isinstance(key.value, _MergeKey) and all(
                isinstance(item.value, dict) for item in value.get_items()
            ):
                for item in reversed(value.get_items()):
                    merged |= item.value
            elif key.text in entries:
                message = f"is also on line {entries[key.text].line}; remove one"
                self.add_issue(key.line, f"{quote_text(key.text)} {message}")
            else:
                entries[key.text] = Node(key.line, value.value, value.text, value.size, value.depth)
        return merged | entries


def format_yaml(value: object) -> str:
    """Returns one line of YAML that `Document.parse_source` parses to `value`."""
    value = _to_builtin(value)
    if isinstance(value, dict):
        items = (f"{format_yaml_key(k)}: {format_yaml(v)}" for k, v in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_yaml, value)) + "]"
    if isinstance(value, bytes):
        return f'!!binary "{base64.b64encode(value).decode()}"'
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*", value, re.ASCII)
    # PyYAML quotes the words that would parse as another type, and writes YAML 1.2 numbers.
    style = '"' if isinstance(value, str) and not is_word else None
    dumped = yaml.dump(
        [value],
        Dumper=yaml.CSafeDumper,
        default_style=style,
        default_flow_style=True,
        allow_unicode=True,
        width=MAX_YAML_BYTES,
    )
    return dumped.strip()[1:-1]


def format_yaml_key(key: object) -> str:
    text = format_yaml(key)
    return f"? {text}" if len(text) > _MAX_SIMPLE_KEY_LENGTH else text


def _to_builtin(value: object) -> object:
    """Converts `value`, which may be a NumPy value or dtype, to a type that YAML supports."""
    if isinstance(value, str) or (hasattr(value, "kind") and hasattr(value, "itemsize")):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    if getattr(getattr(value, "dtype", None), "kind", None) == "M" and hasattr(value, "astype"):
        # `tolist` would convert NumPy times to integers without their unit.
        value = value.astype(str)
    builtin = value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
    if builtin is None or isinstance(builtin, dict | list | tuple | str | bytes | int | float):
        return builtin
    hint = 'use text such as "float32", numbers and lists'
    raise UsageError(f"YAML cannot represent {value!r}", hint)
