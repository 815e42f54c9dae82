"""Identifies the format of a file that is not TFRecords. Errors never quote its content."""

import codecs
import csv
import glob
import re
from itertools import groupby

from tfrecast.errors import DataError
from tfrecast.readers.damage import detect_lfs_pointer

# Enough for a few lines of a wide table.
SNIFF_BYTES = 64 * 1024

_EXCLUDE_HINT = "if it is not data, exclude it with a glob in quotes, such as 'data/*.tfrecord*'"
_REWRITE_HINT = "write them with `tf.io.TFRecordWriter`"
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# The features, their first entry, its key, and the tag of its value.
_EXAMPLE = rb"[\n\x12]%b\n%b\n%b[^\x00-\x1f]+\x12" % (_VARINT, _VARINT, _VARINT)


def _format_parquet_hint(reader: str) -> str:
    return f"read it with {reader}, write that as Parquet, and convert the Parquet file"


# The signature, description and hint of each format.
_FORMATS = (
    (
        rb"PAR[1E]",
        "Parquet, and one run reads one format",
        "give the Parquet files and the TFRecord files to separate runs, each with its own glob",
    ),
    (
        rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",
        "ArrayRecord or Riegeli",
        f"read its records with the array_record or riegeli package, and {_REWRITE_HINT}",
    ),
    (rb"Obj\x01", "Avro", _format_parquet_hint("fastavro or Spark")),
    (rb"ARROW1|FEA1", "an Arrow IPC (Feather) file", _format_parquet_hint("`pyarrow.feather`")),
    (
        rb"\xff{4}.{3}\0[\x04-\x40]\0{3}",
        "an Arrow IPC stream",
        _format_parquet_hint("`pyarrow.ipc.open_stream`"),
    ),
    (rb"ORC.{0,32}[\x00-\x08]", "ORC", _format_parquet_hint("`pyarrow.orc`")),
    (rb"\x89HDF\r\n\x1a\n", "HDF5", _format_parquet_hint("h5py")),
    (
        rb".{257}ustar(\x0000|  \0)",
        "a tar archive",
        f"unpack it if it holds TFRecord files; if it is a WebDataset shard, make Examples of its"
        f" samples and {_REWRITE_HINT}",
    ),
    (rb"PK\x03\x04", "a zip archive", "unpack it"),
    (rb"\xfd7zXZ\0", "compressed with xz", "decompress it with `xz -d`"),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "compressed with lz4", "decompress it with `lz4 -d`"),
    (rb"\xff\x06\0\0sNaPpY", "in snappy's framing format", "decompress it with `snzip -d`"),
    (rb"\x1f\x8b\x08|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd", "compressed twice", "decompress it once"),
    (
        _EXAMPLE,
        "one serialized Example, without a record's length and checksums",
        f"read the bytes of each such file, and {_REWRITE_HINT}",
    ),
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_TEXT = r"[\x00-\x08\x0e-\x1a\x1c-\x1f]"
_JSON = r'\s*(\{\s*["}]|\[\s*([\[\]{"]|(-?[0-9][0-9.eE+-]*|true|false|null)\s*[,\]]))'
_MARKUP = r"(?i)\s*<(!doctype|!--|\?xml|html|head|body|error)"
_DELIMITERS = ",\t;|"
# DuckDB's names for the compressions that it supports.
_DUCKDB_COMPRESSIONS = {"none": "uncompressed", "gzip": "gzip", "zstd": "zstd"}


def make_not_tfrecord_error(name: str | None = None, hint: str = _EXCLUDE_HINT) -> DataError:
    cause = f"it is {name}" if name else "it does not start with a valid record header"
    return DataError(f"not a TFRecord file: {cause}", hint, "not_tfrecord")


def detect_other_format(start: bytes, path: str, compression: str) -> DataError | None:
    """Returns an error if `start`, the first decompressed bytes, identifies another format."""
    if pointer := detect_lfs_pointer(start):
        return pointer
    for pattern, format_name, hint in _FORMATS:
        if re.match(pattern, start, re.DOTALL):
            return make_not_tfrecord_error(format_name, hint)
    encoding = "utf-16" if start.startswith(_BYTE_ORDER_MARKS) else "utf-8-sig"
    text = start.decode(encoding, "replace")
    if re.search(_NOT_TEXT, text):
        return None
    if re.match(_MARKUP, text):
        hint = "if a download saved it, check the address and your access, and download it again"
        return make_not_tfrecord_error("HTML or XML, such as a server's error page", hint)
    if re.match(_JSON, text):
        return _make_text_error("JSON", start, path, compression)
    if _is_table(text, is_complete=len(start) < SNIFF_BYTES):
        return _make_text_error("CSV", start, path, compression)
    return make_not_tfrecord_error("text")


def _is_table(text: str, is_complete: bool) -> bool:
    """Returns whether a delimiter splits the first rows into equal numbers of fields."""
    lines = re.findall(r"[^\r\n]+", text)
    for delimiter in _DELIMITERS:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter)]
        if not is_complete:
            widths = widths[:-1]
        if len(widths) > 1 and len(set(widths)) == 1 and widths[0] > 1:
            return True
    return False


def _make_text_error(name: str, start: bytes, path: str, compression: str) -> DataError:
    # Keeps the input's extension, so that the output never overwrites the input.
    output = re.sub(r"[^\w.-]", "_", path.rpartition("/")[2]) + ".parquet"
    # DuckDB would otherwise infer the types from the first rows, and round later values.
    arguments = [_quote_sql_string(glob.escape(path)), "sample_size = -1"]
    arguments.append(f"compression = '{_DUCKDB_COMPRESSIONS.get(compression, 'uncompressed')}'")
    steps = [] if compression in _DUCKDB_COMPRESSIONS else ["decompress it"]
    if start.startswith(_BYTE_ORDER_MARKS):
        steps.append("save it as UTF-8")
    statement = f"COPY (FROM read_{name.lower()}({', '.join(arguments)})) TO '{output}';"
    steps.append(f"make Parquet of it in DuckDB, and convert that: {statement}")
    return make_not_tfrecord_error(name, f"if it is data, {', then '.join(steps)}")


def _quote_sql_string(text: str) -> str:
    """Returns an SQL expression for `text`. Uses `chr` for characters that messages escape."""
    parts = []
    for is_printable, run in groupby(text, str.isprintable):
        if is_printable:
            parts.append("'" + "".join(run).replace("'", "''") + "'")
        else:
            parts += [f"chr({ord(character)})" for character in run]
    return " || ".join(parts)
