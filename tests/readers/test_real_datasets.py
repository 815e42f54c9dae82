import runpy

import duckdb
import polars
import pytest

from support.conversions import parametrize_readers, read_report
from support.datasets import CORPUS, CORPUS_DATASETS, NOT_EXAMPLES, needs_corpus, read_files
from tfrecast.pipelines import convert

pytestmark = needs_corpus


@pytest.mark.parametrize("dataset", CORPUS_DATASETS, ids=lambda path: path.name)
def test_both_readers_match_tensorflow_and_write_identical_bytes(dataset, tmp_path):
    for reader in ("beam", "scan"):
        report = convert(
            # A glob merges splits, as the expected values do.
            dataset / "data/**",
            tmp_path / reader,
            dataset / "schema.yaml",
            reader=reader,
            allow_missing_shards=True,
        )
    output, rows = tmp_path / "beam", report["records_written"]
    assert runpy.run_path(CORPUS / "check.py")["differences"](dataset, output) == []
    assert read_files(output) == read_files(tmp_path / "scan")
    assert len(duckdb.read_parquet(str(output)).to_arrow_table()) == rows
    assert len(polars.read_parquet(output)) == rows


@parametrize_readers
@pytest.mark.parametrize("file", NOT_EXAMPLES, ids=lambda path: path.name)
def test_other_message_types_are_rejected_by_permissive_schema(file, reader, cli, tmp_path):
    schema, output = tmp_path / "loose.yaml", tmp_path / "out"
    schema.write_text('features:\n  x: {dtype: int64, nullable: true}\nignore: ["*"]\n')
    outcome = cli(
        "convert", "--input", file, "--schema", schema, "--output", output, "--reader", reader
    )
    assert outcome.code == 1
    assert file.name in outcome.err
    assert read_report(tmp_path / "out.meta/failed")["error"]["reason"] == "not_example"
    assert not output.exists()
