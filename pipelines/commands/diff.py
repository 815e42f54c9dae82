"""`diff`: resolves two datasets and compares their rows, in the calling process."""

from dataclasses import replace

from tfrecast.conversion.inputs import InputDataset, find_input
from tfrecast.conversion.processor_builder import load_schema, make_processor
from tfrecast.diff.compare import compare_datasets
from tfrecast.diff.dataset import Dataset
from tfrecast.diff.result import Comparison
from tfrecast.diff.schemas import ChosenSchema, choose_schemas
from tfrecast.errors import UsageError
from tfrecast.options import Options
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.pipelines.launch.worker_config import get_usable_cores
from tfrecast.storage.registry import StorageRegistry
from tfrecast.transforms.tfrecordio import make_tfrecord_source

# Each thread holds a decoded block, and more would only wait for the thread that hashes rows.
_MAX_THREADS = 4


def run_diff(options: Options, runner: Runner) -> Comparison:
    stores = runner.stores
    given = options.schema, options.schema_a, options.schema_b
    shared_schema, *side_schemas = (load_schema(schema, stores) for schema in given)
    inputs = _find_inputs(options, stores)
    schemas = choose_schemas(inputs, side_schemas, shared_schema)
    unprojected, threads = replace(options, columns=()), min(get_usable_cores(), _MAX_THREADS)

    def make_dataset(path: str, dataset: InputDataset, chosen: ChosenSchema) -> Dataset:
        processor = make_processor(unprojected, dataset, chosen.schema, None)
        origin, never_null = chosen.origin, chosen.never_null
        return Dataset(path, origin, never_null, processor, dataset.files, stores, threads)

    a, b = map(make_dataset, options.input, inputs, schemas, strict=True)
    comparison = compare_datasets(a, b, options.columns, options.key)
    comparison["warnings"] += [warning for dataset in inputs for warning in dataset.warnings]
    return comparison


def _find_inputs(options: Options, stores: StorageRegistry) -> list[InputDataset]:
    """Ignores `--input_split` for one input without splits, which may derive from that split."""

    def find_side(path: str, split: str | None) -> InputDataset:
        one_side = replace(options, input=(path,), input_split=split)
        return find_input(one_side, stores, make_tfrecord_source).require_valid_input()

    inputs, has_unsplit = [], False
    for path in options.input:
        try:
            inputs.append(find_side(path, options.input_split))
        except UsageError:
            if not options.input_split or has_unsplit or (unsplit := find_side(path, None)).splits:
                raise
            inputs.append(unsplit)
            has_unsplit = True
    return inputs
