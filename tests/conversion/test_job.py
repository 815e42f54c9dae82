"""Every entry point runs the same `ConversionJob`, under the same lock."""

import os
from dataclasses import replace

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

from support.api import Convert, convert
from support.conversions import (
    PARSED_NUMBERED_SCHEMA,
    SMALL_SIZES,
    list_names,
    read_ids,
    read_report,
)
from support.datasets import read_files, write_dataset
from tfrecast import UsageError, pipelines, transforms
from tfrecast.conversion.reading import ConvertBundles
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.storage import local


@pytest.fixture
def job(tmp_path, monkeypatch):
    # The input counts as old enough to be cached at once.
    monkeypatch.setattr(local, "_FINE_TICK_NS", 0)
    data = write_dataset(tmp_path / "in", [300, 300])
    return {
        "input": data,
        "output": tmp_path / "out",
        "schema": PARSED_NUMBERED_SCHEMA,
        "overwrite": True,
    }


def run_transform(expect_unchanged=False, **options):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        is_unchanged = pipeline | Convert(**options) | beam.Map(lambda r: "unchanged" in r)
        assert_that(is_unchanged, equal_to([expect_unchanged]))


def run_function(expect_unchanged=False, **options):
    assert ("unchanged" in convert(**options)) == expect_unchanged


@pytest.mark.parametrize("first", [run_function, run_transform])
@pytest.mark.parametrize("second", [run_function, run_transform])
def test_unchanged_output_is_kept_and_killed_staging_is_deleted(job, tmp_path, first, second):
    first(**job)
    before = read_files(tmp_path)
    killed = tmp_path / f"out.meta/staging/run-{'0' * 32}"
    (killed / "signals").mkdir(parents=True)
    for name in ("signals/running", "shard-a", "note-a"):
        (killed / name).write_bytes(b"a value that the output does not have")
    second(expect_unchanged=True, **job)
    assert read_files(tmp_path) == before
    assert "staging" not in list_names(tmp_path / "out.meta")
    second(**job, rebuild=True)


def test_transform_locks_output_of_shuffle_with_enlarged_bundles(job, tmp_path):
    sizes = replace(SMALL_SIZES, bundle=100)
    assert (
        sizes.get_shuffle_task_size(sum(map(os.path.getsize, job["input"].iterdir())))
        > sizes.bundle
    )
    run_transform(**job, shuffle_seed=1, sizes=sizes)
    assert sorted(read_ids(tmp_path / "out")) == list(range(600)) != read_ids(tmp_path / "out")


@pytest.mark.parametrize("entry_point", [pipelines.convert, transforms.Convert])
def test_public_functions_refuse_sizes(job, entry_point):
    with pytest.raises(UsageError, match="sizes"):
        entry_point(**job, sizes=SMALL_SIZES)


def test_transform_refuses_pcollection(job):
    with pytest.raises(UsageError, match="apply it to the pipeline"):
        beam.Pipeline(FnApiRunner()) | beam.Create([1]) | Convert(**job)


def test_graph_has_named_stages_and_plans_none_during_construction(job, monkeypatch):
    monkeypatch.setattr(ConvertBundles, "plan_tasks", lambda *_: pytest.fail("planned"))
    pipeline = beam.Pipeline(FnApiRunner())
    pipeline | Convert(**job, num_shards=2)
    labels = [label.split("/")[2:] for label in pipeline.applied_labels]
    assert {label[0] for label in labels if label} == {
        *("ListInputs", "LockOutput", "ConvertBundles", "WriteShards", "CommitOutput", "Conclude")
    }


def test_template_submits_job_for_unchanged_output(job, tmp_path, monkeypatch):
    run_id, pipelines = convert(**job)["run_id"], []
    create_pipeline = Runner.build_pipeline

    def record_pipeline(*arguments):
        pipelines.append(create_pipeline(*arguments))
        return pipelines[-1]

    monkeypatch.setattr(Runner, "is_submit_only", True)
    monkeypatch.setattr(Runner, "build_pipeline", record_pipeline)
    assert convert(**job)["unchanged"]
    assert [len(pipeline.applied_labels) > 0 for pipeline in pipelines] == [True]
    assert read_report(tmp_path / "out.meta")["run_id"] == run_id
