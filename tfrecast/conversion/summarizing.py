"""The stage that summarizes the features of every record, for schema inference."""

from dataclasses import dataclass

from tfrecast.conversion.boundaries import BundleResult
from tfrecast.conversion.reading import InputPass, get_read_counters
from tfrecast.conversion.splitting import Bundles
from tfrecast.conversion.stage import Outcome, Stage, State
from tfrecast.errors import DataError
from tfrecast.inference.feature_summary import FeatureSummaries, FeatureSummarizer, add_summary
from tfrecast.output.staging import StagedFile
from tfrecast.readers.base import Source
from tfrecast.readers.bundles import SourceBundle
from tfrecast.validation.scan import Scan


@dataclass(frozen=True)
class SummarizeFeatures(
    Stage[Bundles, SourceBundle, BundleResult[FeatureSummaries], FeatureSummaries]
):
    input_pass: InputPass
    source: Source

    def plan_tasks(self, state: State[Bundles]) -> Bundles:
        self.input_pass.begin_progress(state)
        return state.value

    def run_task(self, task: SourceBundle) -> BundleResult[FeatureSummaries]:
        return self.input_pass.read_bundle(task, self._summarize_bundle)

    def _summarize_bundle(self, scan: Scan) -> tuple[list[StagedFile], FeatureSummaries]:
        summarizer = FeatureSummarizer()
        for measured in scan.process_blocks(self.source, summarizer.measure_block):
            summarizer.add_measures(measured)
            # Frees its block before the next one is read.
            del measured
        return [], summarizer.summaries

    def get_counters(self, result: BundleResult[FeatureSummaries]) -> dict[str, int]:
        return get_read_counters(result.metrics)

    def merge_results(
        self, state: State[Bundles], results: list[BundleResult[FeatureSummaries]]
    ) -> Outcome[FeatureSummaries]:
        return self.input_pass.summarize_results(state, results, None, _merge_summaries)


def _merge_summaries(summaries: list[FeatureSummaries]) -> FeatureSummaries:
    merged: FeatureSummaries = {}
    for by_key in summaries:
        for key, summary in by_key.items():
            add_summary(merged, key, summary)
    if not merged:
        message = "no record has any feature, so there is no schema to infer"
        raise DataError(message, "check that --input is the intended dataset", "no_features")
    return merged
