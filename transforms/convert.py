"""`Convert`: the complete conversion as one transform."""

import apache_beam as beam

from tfrecast.conversion.inputs import InputDataset
from tfrecast.conversion.job import ConversionJob, create_output_lock
from tfrecast.conversion.processor_builder import make_error_policy, resolve_paths
from tfrecast.errors import UsageError
from tfrecast.inference.render import Inference
from tfrecast.options import Options
from tfrecast.transforms.file_systems import make_storage_registry
from tfrecast.transforms.graph import ClusterExecutor, RunPlan
from tfrecast.transforms.tfrecordio import make_tfrecord_source

_LOCAL_RUNNERS = ("DirectRunner", "FnApiRunner")


class Convert(beam.PTransform):
    """Converts a dataset and publishes it. Outputs one element, the report.

    Takes the options of `tfrecast convert` as keywords. It needs a `schema`, unless the input has
    its own. Applying it lists the input and writes nothing. The pipeline contains that listing, so
    run it only once.
    """

    def __init__(self, **options: object) -> None:
        super().__init__()
        self._options = Options.from_mapping("convert", options)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        if not isinstance(begin, beam.pvalue.PBegin):
            raise UsageError(
                "Convert reads its `input` option, so it cannot be applied to a PCollection",
                "apply it to the pipeline: `pipeline | Convert(input=..., output=...)`",
            )
        is_local = type(begin.pipeline.runner).__name__.endswith(_LOCAL_RUNNERS)
        beam_options = begin.pipeline.options.get_all_options(drop_default=True)
        stores = make_storage_registry(beam_options, is_on_cluster=not is_local)
        options = resolve_paths(self._options)

        def infer_schema(dataset: InputDataset) -> Inference:
            dataset.require_embedded_schema("Convert")
            return dataset.infer_embedded_schema(make_error_policy(options), options.safe_names)

        # The transform holds the only strong reference, so a discarded pipeline releases its lock.
        self._lock = create_output_lock(options, stores)
        with stores.translate_errors():
            job = ConversionJob(options, self._lock, make_tfrecord_source)
            job.check_replaceable()
            plan = job.create_plan(infer_schema)
        return begin | "RunPlan" >> RunPlan(plan, ClusterExecutor(), stores)

    def __getstate__(self) -> dict[str, object]:
        # Runners pickle complete transforms, and a lock is not picklable.
        return {name: value for name, value in vars(self).items() if name != "_lock"}
