"""Renders inferred features as an editable YAML schema with comments."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

from tfrecast.codec.parser import Key
from tfrecast.errors import DataError
from tfrecast.formatting import escape_text, format_count, quote_text
from tfrecast.inference.inferred_feature import InferredFeature
from tfrecast.readers.discovery import InputFile
from tfrecast.schema.schema import INFERRED_FILE, Schema
from tfrecast.schema.to_yaml import format_declaration

# Starts every inferred schema, and identifies a file that tfrecast may overwrite.
HEADING = "# Inferred by tfrecast"
# BigQuery allows 300 characters, and a YAML key 1,024 once it is escaped.
_MAX_NAME_LENGTH = 100
_RESERVED_BY_BIGQUERY = re.compile(
    "[0-9]|$|_(TABLE_|FILE_|PARTITION|ROW_TIMESTAMP|_ROOT__|COLIDENTIFIER|CHANGE_)", re.IGNORECASE
)
_MAX_COMMENT_COLUMN = 60
_FEATURES_SECTION = re.compile(r"^features:\n(  .*\n)*", re.MULTILINE)


@dataclass(frozen=True)
class Inference:
    """The result of `infer`."""

    # The schema as YAML, with the observed statistics in comments.
    text: str
    records: int
    warnings: list[str]
    # Keys whose kind differs between records. The schema declares the most common kind.
    conflicts: list[DataError]

    @cached_property
    def schema(self) -> Schema:
        return Schema.parse(self.text, INFERRED_FILE)


def render_schema(
    features: list[InferredFeature], record_count: int, source: str, safe_names: bool
) -> Inference:
    """`source` describes the input in the heading, after "from"."""
    lines = [f"{HEADING} from {escape_text(source)}."]
    keys = [str(feature.key.text) for feature in features]
    named = list(zip(choose_column_names(keys, safe_names), features, strict=True))
    for section, is_list in (("features", False), ("sequence_features", True)):
        members = [(name, f) for name, f in named if f.key.is_list == is_list]
        if entries := [(_format_declaration(name, f), f.comments) for name, f in members]:
            width = min(max(len(declaration) for declaration, _ in entries), _MAX_COMMENT_COLUMN)
            lines.append(f"{section}:")
            for declaration, comments in entries:
                comment = escape_text("; ".join(comments))
                line = f"{declaration:{width}}  # {comment}" if comment else declaration
                lines.append(f"  {line}")
    hint = "no schema matches both; convert those files separately, or pass --max_rejects"
    return Inference(
        "\n".join(lines) + "\n",
        record_count,
        [f"feature {quote_text(str(f.key.text))} {text}" for f in features for text in f.warnings],
        [DataError(f.conflict, hint, "mixed_kinds", f.key.text) for f in features if f.conflict],
    )


def _format_declaration(name: str, feature: InferredFeature) -> str:
    options = ({} if name == feature.key.text else {"key": feature.key.text}) | feature.options
    return format_declaration(name, options)


def _sanitize_name(key: str) -> str:
    decomposed = unicodedata.normalize("NFKD", key)
    unaccented = "".join(c for c in decomposed if not unicodedata.combining(c))
    name = re.sub(r"\W+", "_", unaccented, flags=re.ASCII)
    return f"f_{name}" if _RESERVED_BY_BIGQUERY.match(name) else name


def choose_column_names(keys: list[str], safe_names: bool) -> list[str]:
    full_names = (_sanitize_name(key) if safe_names else key or "unnamed" for key in keys)
    preferred = [name[:_MAX_NAME_LENGTH] for name in full_names]
    # DuckDB, Spark and BigQuery ignore letter case.
    fold_case = str.lower
    reserved, assigned = set(map(fold_case, preferred)), set()
    names, suffixes = list(preferred), {fold_case(name): count(2) for name in preferred}
    # Keys that need no change are assigned first, so they keep their names.
    for index in sorted(range(len(keys)), key=lambda index: preferred[index] != keys[index]):
        if fold_case(names[index]) in assigned:
            candidates = (f"{preferred[index]}_{n}" for n in suffixes[fold_case(preferred[index])])
            names[index] = next(name for name in candidates if fold_case(name) not in reserved)
        assigned.add(fold_case(names[index]))
        reserved.add(fold_case(names[index]))
    return names


def add_partition_keys(inference: Inference, files: list[InputFile], safe_names: bool) -> Inference:
    """Declares the keys of `key=value` directories."""
    if not (files := [file for file in files if file.partition_keys]):
        return inference
    features = inference.schema.features
    # A key that also occurs in the records keeps the type inferred from them.
    declared = {feature.key for feature in features if not feature.is_sequence}
    if not (keys := [key for key, _ in files[0].partition_keys if key not in declared]):
        return inference
    # Rendering the keys after the existing columns gives them unique names.
    existing = [InferredFeature(Key(f.name, False), {"dtype": "bytes"}) for f in features]
    added = [_infer_key(key, {dict(f.partition_keys)[key] for f in files}) for key in keys]
    rendered = render_schema(existing + added, 0, "", safe_names).text
    lines = "".join(f"{line}\n" for line in rendered.split("\n")[-len(keys) - 1 : -1])
    text, match_count = _FEATURES_SECTION.subn(lambda m: m[0] + lines, inference.text, count=1)
    return replace(inference, text=text if match_count else f"{text}features:\n{lines}")


def _infer_key(key: str, values: set[bytes | None]) -> InferredFeature:
    is_text = all(value.decode(errors="replace").encode() == value for value in values if value)
    options: dict[str, object] = {"dtype": "string" if is_text else "bytes"}
    if None in values:
        options["nullable"] = True
    comment = f"{format_count(len(values), 'value')} in folder names"
    return InferredFeature(Key(key, False), options, [comment])
