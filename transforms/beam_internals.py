"""Every use of a name that is private to Beam. setup.py admits only the versions tested here."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, BinaryIO, NamedTuple, NoReturn

import google_crc32c
from apache_beam.internal import cloudpickle_pickler
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.io.filesystems import FileSystems
from apache_beam.io.tfrecordio import _TFRecordUtil
from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.runners.worker import sdk_worker
from apache_beam.utils.thread_pool_executor import UnboundedThreadPoolExecutor

from tfrecast.errors import UsageError
from tfrecast.kernels.crc import MASK_DELTA
from tfrecast.kernels.framing import LENGTH_BYTES
from tfrecast.transforms import storage_flags

_compute_crc = google_crc32c.value
# Records have few distinct lengths, so most length CRCs are cache hits.
_compute_length_crc = lru_cache(4096)(partial(_TFRecordUtil._masked_crc32c, crc32c_fn=_compute_crc))


class _RecordReader(_TFRecordUtil):
    """Overrides Beam's CRC hook, which searches for a CRC library on every call."""

    @staticmethod
    def _masked_crc32c(value: bytes) -> int:
        if len(value) == LENGTH_BYTES:
            return _compute_length_crc(value)
        # The product holds the CRC twice, so one shift rotates it.
        return ((_compute_crc(value) * 0x100000001 >> 15) + MASK_DELTA) & 0xFFFFFFFF


def _rebind_method(method: Any, owner: object, **names: object) -> Any:
    """Returns a copy of `method` that is bound to `owner`, with `names` overriding its globals."""
    namespace = method.__globals__ | names
    return MethodType(FunctionType(method.__code__, namespace, argdefs=method.__defaults__), owner)


# Returns the next record's payload, or None at EOF. Raises `ValueError` for a CRC mismatch or a
# truncated record, without the hex dump of the record that Beam adds to the message.
read_record: Callable[[BinaryIO], bytes | None] = _rebind_method(
    _TFRecordUtil.read_record, _RecordReader, codecs=SimpleNamespace(encode=lambda *_: "")
)
write_record = _RecordReader.write_record


def is_length_error(error: Exception) -> bool:
    """Whether `read_record` failed on the CRC of the length, rather than on the payload."""
    return "length mask" in str(error)[:80]


class TfrecastStorageOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: Any) -> None:
        for name in storage_flags.SWITCHES:
            parser.add_argument(name, action="store_true")
        for name in storage_flags.VALUE_FLAGS:
            parser.add_argument(name)


class Flag(NamedTuple):
    # The same for all spellings of a flag.
    option: str
    # The class that declares it, or None if that class is not Beam's.
    group: str | None
    is_switch: bool


class FlagParser(pipeline_options._BeamArgumentParser):
    """Parses the flags of every subclass of `PipelineOptions` that has been imported."""

    def __init__(self) -> None:
        super().__init__(allow_abbrev=False, conflict_handler="resolve", add_help=False)
        self.flags: dict[str, Flag] = {}
        for subclass in PipelineOptions.__subclasses__():
            is_beam_class = subclass.__module__.startswith("apache_beam.")
            with self._assign_group(subclass.__name__ if is_beam_class else None):
                subclass._add_argparse_args(self)

    def declare_flags(self, group: str, names: Iterable[str], switches: Iterable[str] = ()) -> None:
        with self._assign_group(group):
            for name in names:
                self.add_argument(name, nargs="?")
            for name in switches:
                self.add_argument(name, action="store_true")

    @contextmanager
    def _assign_group(self, group: str | None) -> Iterator[None]:
        yield
        for name, action in self._option_string_actions.items():
            self.flags.setdefault(name, Flag(action.dest, group, action.nargs == 0))

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, "see Beam's documentation of that option")


class LocalRunner(fn_runner.FnApiRunner):
    """Runs the graph in this process. It opens no port, and no thread outlives its run."""

    def run_pipeline(self, pipeline: Any, options: PipelineOptions) -> Any:
        direct = options.view_as(DirectOptions)
        # Beam's other modes listen on all interfaces, with no authentication.
        direct.direct_running_mode = "in_memory"
        # The stages dispatch their tasks to a `PoolExecutor`.
        direct.direct_num_workers = 1
        return super().run_pipeline(pipeline, options)

    def _get_bundle_manager(self, context: Any) -> Any:
        manager = super()._get_bundle_manager(context)
        # Uses one thread pool per stage instead of Beam's process-wide pool, whose threads are
        # never joined and are assumed to be alive in a forked child.
        pools = SimpleNamespace(shared_unbounded_instance=UnboundedThreadPoolExecutor)
        method = type(manager).process_bundle
        manager.process_bundle = _rebind_method(method, manager, thread_pool_executor=pools)
        return manager


@contextmanager
def silence_sdk_workers() -> Iterator[None]:
    sdk_worker.print = lambda *_, **__: None
    try:
        yield
    finally:
        del sdk_worker.print


def get_job_id(result: Any) -> str | None:
    """Returns the job id from Dataflow or a job server, or None for Dask."""
    return result.job_id() if hasattr(result, "job_id") else getattr(result, "_job_id", None)


def get_file_system_options() -> PipelineOptions | None:
    return FileSystems._pipeline_options


def check_picklable(value: object) -> None:
    """Raises the exception that a runner would raise when it pickles `value`."""
    cloudpickle_pickler.dumps(value)


def _reset_locks() -> None:
    """A forked child lacks the threads that may have held the locks that a local run takes."""
    cloudpickle_pickler._pickle_lock = threading.RLock()
    cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK = threading.RLock()
    fn_runner.BundleManager._lock = threading.Lock()
    worker_handlers.WorkerHandler._lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_locks)
