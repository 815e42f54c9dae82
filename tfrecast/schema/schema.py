"""`Schema`: the ordered features, the ignored keys, and the validation across features."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property

import pyarrow as pa

from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.limits import MAX_YAML_BYTES
from tfrecast.schema.dimensions import preserve_shapes, sort_by_dependency
from tfrecast.schema.feature import Encoding, Feature, get_field_values
from tfrecast.schema.parse_feature import parse_feature
from tfrecast.schema.to_yaml import format_schema
from tfrecast.schema.yaml_tree import Document, Node, format_yaml

_SECTIONS = ("features", "sequence_features", "ignore", "record")
# The `file` of a schema that the user did not write.
INFERRED_FILE = "<inferred schema>"
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
INVALID_KEY_CHARACTER = re.compile(CONTROL_CHARACTER.pattern + r"|[\ud800-\udfff]")


@dataclass(frozen=True)
class Schema:
    """The required contents of each record. Create one with `load`, `parse` or `from_dict`."""

    features: tuple[Feature, ...]
    ignore: tuple[str, ...] = ()
    # Names the schema in messages.
    file: str = field(default="<schema>", compare=False, repr=False)
    # Whether each payload is the value of the one feature, rather than an Example.
    is_record: bool = False
    # The feature of the `record:` schema that this one was derived from, if any.
    payload: Feature | None = field(default=None, compare=False, repr=False)
    # The YAML that `parse` read. `dataclasses.replace` does not copy it, so it is never stale.
    _source: bytes | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))
        object.__setattr__(self, "ignore", tuple(self.ignore))
        document = Document(self.file)
        _check_features(self.features, document)
        if self.is_record:
            _check_record(self.features, document)
        document.raise_issues()

    def __getstate__(self) -> dict[str, object]:
        return get_field_values(self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Schema:
        """Reads a local YAML file. Raises `SchemaError` with all of its issues."""
        return Schema.parse(read_yaml_file(path), os.fspath(path))

    @staticmethod
    def parse(text: str | bytes, file: str = "<schema>") -> Schema:
        """Reads YAML text. `file` names it in messages."""
        source = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        document = Document(file)
        sections = _parse_sections(document.parse_source(source), document)
        features, unparsed = _parse_features(sections, document)
        ignore = sections["ignore"].get_items() if "ignore" in sections else []
        for pattern in ignore:
            if pattern.text is None:
                message = 'ignore takes a list of patterns, such as ["debug/*"]'
                document.add_issue(pattern.line, message)
        is_record = "record" in sections
        if is_record and sections.keys() - {"record", "ignore"}:
            message = "`record:` declares that the payloads are not Examples; remove the features"
            document.add_issue(sections["record"].line, message)
        elif is_record:
            _check_record(features, document)
        _check_features(features, document, unparsed)
        document.raise_issues()
        schema = Schema(features, tuple(str(item.text) for item in ignore), file, is_record)
        object.__setattr__(schema, "_source", source)
        return schema

    @staticmethod
    def from_dict(declaration: Mapping[str, object]) -> Schema:
        """Reads the same structure as the YAML, from plain Python values."""
        return Schema.parse(format_yaml(dict(declaration)))

    def to_yaml(self) -> bytes:
        """Returns YAML that parses to an equal schema; for a parsed schema, its source text."""
        return self._source or format_schema(self.features, self.ignore, self.is_record).encode()

    def with_features(self, features: Iterable[Feature]) -> Schema:
        """Returns the schema of rows whose columns were dropped, reordered, replaced or added.

        Pass this schema's `Feature` instances for the columns whose values are unchanged; any other
        instance, even an equal one, is a new column. A feature whose shape can no longer be
        inferred from a record becomes a tensor, which `check_tfrecord_shapes` rejects.
        """
        selected = preserve_shapes(self.features, list(features))
        if not selected:
            raise UsageError("no column is left", "keep at least one")
        for feature, problem in _find_collisions(selected):
            raise UsageError(f"column {quote_text(feature.name)} {problem}")
        payload = self.features[0] if self.is_record else self.payload
        return Schema(tuple(selected), self.ignore, self.file, selected == [payload], payload)

    @cached_property
    def shape_order(self) -> tuple[int, ...]:
        """Feature indexes, each after the features that determine its named dimensions."""
        return sort_by_dependency(self.features)

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        """The columns of decoded batches and of Parquet output."""
        return pa.schema([(feature.name, feature.arrow_type) for feature in self.features])

    @cached_property
    def dimension_names(self) -> frozenset[str]:
        return frozenset(name for feature in self.features for name in feature.dimension_names)

    @cached_property
    def _ignore_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(translate, self.ignore)) or "(?!)")

    @property
    def is_inferred(self) -> bool:
        return self.file == INFERRED_FILE

    def is_ignored(self, key: str) -> bool:
        return key in self.ignore or bool(self._ignore_pattern.match(key))


def read_yaml_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the path") from None


def _parse_sections(root: Node, document: Document) -> dict[str, Node]:
    if not isinstance(root.value, dict):
        message = "a schema starts with `features:`, then one feature on each line"
        raise document.make_fatal_error(root.line, message)
    sections: dict[str, Node] = {}
    for name, node in root.value.items():
        if name.lower() not in _SECTIONS:
            hint = suggest_choice(name, _SECTIONS)
            document.add_issue(node.line, f"unknown section {quote_text(name)}; {hint}")
        elif sections.setdefault(name.lower(), node) is not node:
            message = f"section {quote_text(name.lower())} is given twice; merge them"
            document.add_issue(node.line, message)
    return sections


def _parse_features(
    sections: dict[str, Node], document: Document
) -> tuple[tuple[Feature, ...], set[str]]:
    """Returns the features, and the names of those that failed to parse."""
    unparsed: set[str] = set()
    features = []
    for section, node in sections.items():
        if section == "ignore" or node.value is None:
            continue
        if not isinstance(node.value, dict):
            document.add_issue(node.line, f"{section} takes `name: dtype` lines, with no dashes")
            continue
        for name, options in node.value.items():
            feature = parse_feature(name, options, section == "sequence_features", document)
            if feature is None:
                unparsed.add(name)
            else:
                features.append(feature)
    return tuple(features), unparsed


def _check_features(
    features: Sequence[Feature], document: Document, unparsed: Collection[str] = ()
) -> None:
    """Adds the issues that involve more than one feature to `document`."""
    if not features and not document.issues:
        message = "no features; declare them under `features:`, or run `tfrecast infer`"
        document.add_issue(1, message)
    for feature, problem in _find_collisions(features):
        document.add_issue(feature.line, f"feature {quote_text(feature.name)} {problem}")
    for index in set(range(len(features))).difference(sort_by_dependency(features, unparsed)):
        document.add_issue(
            features[index].line,
            f"feature {quote_text(features[index].name)}: only one dimension can be inferred from"
            " the element count; give the others a size, or the name of an integer scalar column",
        )


def _check_record(features: Sequence[Feature], document: Document) -> None:
    for feature in features[1:2]:
        document.add_issue(feature.line, "`record:` takes one column, the whole payload; keep one")
    for feature in features[:1]:
        unsupported = {
            "key": feature.key != feature.name,
            "sequence": feature.is_sequence,
            "nullable": feature.nullable,
            "default": feature.default is not None,
            "pad": feature.pad is not None,
            "shape_key": feature.shape_key is not None,
            "row_lengths": bool(feature.row_lengths),
            "shape": feature.encoding == Encoding.BYTES_LIST and bool(feature.shape),
        }
        problems = [f"remove `{option}`" for option, is_set in unsupported.items() if is_set]
        if not feature.is_packed and feature.encoding != Encoding.BYTES_LIST:
            problems.append("declare bytes, string, or `encoding:` raw, zlib or tensor")
        for problem in problems:
            message = f"record {quote_text(feature.name)}: a payload is one bytes value; {problem}"
            document.add_issue(feature.line, message)


def _find_collisions(features: Sequence[Feature]) -> Iterator[tuple[Feature, str]]:
    by_name: dict[str, Feature] = {}
    by_key: dict[tuple[str, bool], Feature] = {}
    for feature in features:
        keys = [(key, feature.is_sequence) for key in feature.keys]
        if not feature.name or any(map(INVALID_KEY_CHARACTER.search, feature.keys)):
            yield feature, "is empty or has a control character in its key; rename it"
        elif same_name := by_name.get(feature.name):
            if same_name.is_sequence == feature.is_sequence:
                yield feature, "is given twice; keep one"
            else:
                yield feature, "is in both sections; rename one, and give it `key:`"
        elif len(set(keys)) < len(keys):
            yield feature, "uses one key twice; use distinct keys for its values and each size list"
        elif same_key := next(filter(None, map(by_key.get, keys)), None):
            other = quote_text(same_key.name)
            yield feature, f"has the same key as {other}; keep one, or rename it"
        by_name.setdefault(feature.name, feature)
        for key in keys:
            by_key.setdefault(key, feature)
