"""Random value samplers with realistic distributions, and so realistic compressibility."""

import numpy as np

from benchmarks.data.columns import Sampler


def make_integer_sampler(limit: int) -> Sampler:
    return lambda rng, count: rng.integers(limit, size=count)


def make_zipf_sampler(limit: int) -> Sampler:
    """Zipf's law: small values are common, and there is a long tail."""
    return lambda rng, count: (limit ** rng.random(count)).astype(np.int64) - 1


def make_normal_sampler(dtype: str = "float32") -> Sampler:
    return lambda rng, count: rng.standard_normal(count, dtype=dtype)


def sample_pixels(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(256, size=count, dtype=np.uint8)


def sample_identifiers(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.array([b"%08x" % value for value in rng.integers(2**32, size=count)], dtype=object)


def make_category_sampler(cardinality: int) -> Sampler:
    ranks = make_zipf_sampler(cardinality)
    return lambda rng, count: sample_identifiers(rng, cardinality)[ranks(rng, count)]


def make_blob_sampler(size: int) -> Sampler:
    return lambda rng, count: np.array([rng.bytes(size) for _ in range(count)], dtype=object)
