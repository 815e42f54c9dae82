"""Runs the code blocks of manual pages in order: files, commands and Python."""

import re
import runpy
import shlex
import shutil
import sys

import pyarrow.parquet as pq

from support.datasets import PROJECT, normalize_summary
from tfrecast.pipelines import read


def run_page(page, cli, tmp_path, monkeypatch):
    page = (PROJECT / "docs" / page).read_text()
    shutil.copytree(PROJECT / "configs", tmp_path / "configs")
    monkeypatch.chdir(tmp_path)
    for previous_line, language, text in re.findall(r"(.*)\n\n```(\w+)\n((?s:.*?))```", page):
        if file_name := re.search(r"`([\w.]+)`:$", previous_line):
            (tmp_path / file_name[1]).write_text(text)
        elif language == "yaml":
            assert text == (tmp_path / "configs/schemas/logs.yaml").read_text()
        elif language == "python":
            exec(text, {})
        else:
            for entry in text.replace("\\\n", "").split("$ ")[1:]:
                command, expected = entry.split("\n", 1)
                program, *arguments = shlex.split(command)
                if program == "python":
                    monkeypatch.setattr(sys, "argv", arguments)
                    runpy.run_path(arguments[0], run_name="__main__")
                else:
                    code, out, err = cli(*arguments)
                    assert (code, normalize_summary(out + err)) == (0, normalize_summary(expected))


def test_nightly_job_matches_documented_output(cli, tmp_path, monkeypatch):
    run_page("rebuilds.md", cli, tmp_path, monkeypatch)
    min((tmp_path / "demo/logs").iterdir()).unlink()
    result = cli("convert", "--config", "nightly.yaml", "--allow_missing_shards")
    assert (result.code, "--max_shrink" in result.err) == (1, True)


def test_recipes_match_documented_output(cli, tmp_path, monkeypatch):
    run_page("recipes.md", cli, tmp_path, monkeypatch)
    train, held_out = (
        set(read(f"demo/clicks/{split}", "demo/clicks.meta/schema.yaml").read_all()["user"])
        for split in ("train", "eval")
    )
    assert train and held_out and not train & held_out
    queries = read("demo/logs", "configs/schemas/logs.yaml").read_all()["query"].to_pylist()
    tokens = pq.read_table("demo/tokens")["tokens"].to_pylist()
    assert [4 - row.count(0) for row in tokens] == [len(query.split()) for query in queries]
