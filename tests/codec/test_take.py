import random

import numpy as np
import pyarrow as pa
import pytest

from support.operations import decode_rows
from support.schemas import generate_row, generate_schema
from tfrecast import encode
from tfrecast.codec.encoder import encode_records
from tfrecast.codec.records import Records
from tfrecast.codec.take import take_rows
from tfrecast.codec.to_arrow import to_batch
from tfrecast.codec.validation_result import ValidationResult


@pytest.mark.parametrize("seed", range(60))
def test_taking_rows_equals_decoding_only_those_records(seed):
    rng = random.Random(seed)
    schema = generate_schema(rng)
    table = pa.Table.from_pylist(
        [generate_row(rng, schema) for _ in range(12)], schema.arrow_schema
    )
    records = Records.from_payloads(encode(table, schema))
    columns = decode_rows(schema, records, np.arange(12), ValidationResult(12)).columns
    indexes = np.array(rng.choices(range(12), k=rng.randint(1, 15)), np.int64)

    taken = [take_rows(column, indexes) for column in columns]

    assert not len(to_batch([take_rows(column, indexes[:0]) for column in columns], schema))
    batch = to_batch(taken, schema)
    batch.validate(full=True)
    expected = to_batch(columns, schema).take(indexes)
    assert [array.to_string(window=99) for array in batch.columns] == [
        array.to_string(window=99) for array in expected.columns
    ]
    encoded = encode_records(taken, schema, ValidationResult(len(indexes))).get_payloads()
    all_payloads = encode_records(columns, schema, ValidationResult(12)).get_payloads()
    assert encoded == [all_payloads[row] for row in indexes]
