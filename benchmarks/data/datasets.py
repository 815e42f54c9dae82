"""The columns of each benchmark dataset."""

from benchmarks.data.columns import Column, Length, Storage
from benchmarks.data.samplers import (
    make_blob_sampler,
    make_category_sampler,
    make_integer_sampler,
    make_normal_sampler,
    make_zipf_sampler,
    sample_identifiers,
    sample_pixels,
)

# Per kind of value, the fastest settings that keep the file compact and that all readers accept.
REPEATED = Storage("RLE_DICTIONARY", "snappy")
DISTINCT = Storage("PLAIN", "snappy")
INCOMPRESSIBLE = Storage("PLAIN", "none")

_DOUBLES = make_normal_sampler("float64")
_FLOATS = make_normal_sampler()
_ID = Column("id", "int64", make_integer_sampler(2**40), INCOMPRESSIBLE)
_LABEL = Column("label", "int64", make_integer_sampler(1000), REPEATED)
_OBJECTS = Length(1, 40, "objects")
_STEPS = Length(20, 300, "steps")


def _make_scalar_columns(strings: int, counts: int, floats: int, null_ratio: float) -> list[Column]:
    """Returns columns typical of a click log, with cardinalities of 10 to 100,000."""
    kinds = [
        *(
            (f"c{i}", "string", make_category_sampler(10 ** (1 + i % 5)), REPEATED)
            for i in range(strings)
        ),
        *(
            (f"i{i}", "int64", make_zipf_sampler(10 ** (1 + i % 5)), REPEATED)
            for i in range(counts)
        ),
        *((f"f{i}", "float32", _FLOATS, INCOMPRESSIBLE) for i in range(floats)),
    ]
    return [Column(*kind, null_ratio=null_ratio) for kind in kinds]


DATASETS: dict[str, list[Column]] = {
    "tabular": _make_scalar_columns(strings=27, counts=7, floats=6, null_ratio=0.1),
    "tokens": [
        _ID,
        Column("tokens", "int64", make_integer_sampler(50_000), REPEATED, Length(32, 1024)),
    ],
    "embeddings": [
        _ID,
        Column("embedding", "float32", _FLOATS, INCOMPRESSIBLE, fixed_shape=(768,)),
    ],
    "images": [
        Column("image", "bytes", make_blob_sampler(100_000), INCOMPRESSIBLE),
        Column("filename", "string", sample_identifiers, DISTINCT),
        Column("height", "int64", make_integer_sampler(1024), REPEATED),
        Column("width", "int64", make_integer_sampler(1024), REPEATED),
        _LABEL,
    ],
    "tiny": [
        Column("user_id", "int64", make_integer_sampler(10**7), DISTINCT),
        Column("item_id", "int64", make_zipf_sampler(10**6), DISTINCT),
        Column("timestamp", "int64", make_integer_sampler(2**31), INCOMPRESSIBLE),
        Column("rating", "float32", _FLOATS, INCOMPRESSIBLE),
        Column("country", "string", make_category_sampler(200), REPEATED),
    ],
    "raw_tensors": [
        Column("pixels", "uint8", sample_pixels, REPEATED, fixed_shape=(32, 32, 3), encoding="raw"),
        _LABEL,
    ],
    "serialized_tensors": [
        Column("state", "float64", _DOUBLES, INCOMPRESSIBLE, None, (16, 32), encoding="tensor"),
        _LABEL,
    ],
    "sequences": [
        _ID,
        Column("frames", "float32", _FLOATS, INCOMPRESSIBLE, _STEPS, (16,), is_sequence=True),
        Column("phonemes", "int64", make_integer_sampler(64), REPEATED, _STEPS, is_sequence=True),
    ],
    "boxes": [
        _ID,
        Column("boxes", "float32", _FLOATS, INCOMPRESSIBLE, _OBJECTS, (4,)),
        Column("classes", "int64", make_zipf_sampler(80), REPEATED, _OBJECTS),
        Column("class_names", "string", make_category_sampler(80), REPEATED, _OBJECTS),
    ],
    "sparse": _make_scalar_columns(strings=200, counts=400, floats=400, null_ratio=0.95),
}
