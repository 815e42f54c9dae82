import sys

from support.datasets import read_files
from tfrecast.pipelines.launch.beam_options import format_flags

# The module is found in the launcher's working directory, which is not the workers'.
MAP_MODULE = "def duplicate_rows(batch):\n    return batch.take(sorted([*range(len(batch))] * 2))"


def test_operations_on_dask_match_local_run(
    cli, dask, wide_dataset, schema_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "maps.py").write_text(MAP_MODULE)
    options = {
        "where": "id % 3 = 0",
        "add": "short=lpad(name, 8, '0')",
        "map": "maps:duplicate_rows",
    }
    arguments = "convert", "--input", wide_dataset, "--schema", schema_file, *format_flags(options)
    for output, flags in (("local", ()), ("remote", dask.flags)):
        result = cli(*arguments, "--columns", "short,id", "--output", output, *flags)
        assert result.code == 0, result.err
    assert read_files(tmp_path / "remote") == read_files(tmp_path / "local")
    assert dask.get_worker_pids("ConvertBundles")
