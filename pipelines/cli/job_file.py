"""Reads `--config`: a YAML file whose keys are the command line's options."""

from tfrecast.conversion.processor_builder import read_document
from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text
from tfrecast.options import OPTION_SPECS, list_options, parse_option
from tfrecast.pipelines.launch import beam_options
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.schema.yaml_tree import Document, Node


def read_job_file(
    path: str, command: str, beam_flags: list[str]
) -> tuple[dict[str, object], list[str]]:
    """Returns the options that apply to `command`, and Beam's flags. Commands share one file."""
    stores, document = Runner.from_flags(command, beam_flags).stores, Document(path)
    with stores.translate_errors():
        root = document.parse_source(read_document(path, stores))
    if not isinstance(root.value, dict):
        document.add_issue(root.line, "a job file has one `option: value` on each line")
        raise document.to_error()
    options: dict[str, object] = {}
    flags: list[str] = []
    line_by_name: dict[str, int] = {}
    for key, node in root.value.items():
        name = key.lower().removeprefix("--").replace("-", "_")
        try:
            if (line := line_by_name.setdefault(name, node.line)) != node.line:
                raise UsageError(f"{quote_text(name)} is also on line {line}", "remove one")
            if name not in OPTION_SPECS:
                value = _get_raw_value(node)
                key_flags = beam_options.format_flags({name: value}) or [f"--{name}="]
                beam_options.reject_unknown_flags(command, key_flags)
                flags += beam_options.parse_beam_flags(command, key_flags)
            elif node.value is not None:
                parse_option(name, _get_raw_value(node))
                options[name] = _get_raw_value(node)
        except UsageError as error:
            document.add_issue(node.line, "; ".join(filter(None, [error.message, error.hint])))
    document.raise_issues()
    if command == "diff":
        # A conversion's inputs are not the two datasets to compare.
        options.pop("input", None)
    if command == "infer":
        # `schema` names the file that infer is run to create.
        options.pop("schema", None)
    if command == "infer" and not str(options.get("output")).lower().endswith((".yaml", ".yml")):
        # `output` and `overwrite` then refer to a conversion's shards, not to a schema file.
        options = {name: options[name] for name in options.keys() - {"output", "overwrite"}}
    return {name: options[name] for name in list_options(command) if name in options}, flags


def _get_raw_value(node: Node) -> object:
    """Returns scalars as source text: a directory named 2027.10 must not become a number."""
    if isinstance(node.value, list):
        return [_get_raw_value(item) for item in node.value]
    if isinstance(node.value, dict):
        return {key: _get_raw_value(item) for key, item in node.value.items()}
    return None if node.value is None else node.text
