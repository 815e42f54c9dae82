"""Writes a synthetic dataset in four shards: make_demo_data.py DIRECTORY [reviews|searches]."""

import gzip
import random
import sys
from pathlib import Path

import tfrecast
from tfrecast.pipelines.launch.beam_options import import_beam

SHARD_COUNT, RECORDS_PER_SHARD = 4, 2500
PRODUCTS = ["kettle", "lamp", "backpack", "headphones", "café press"]
WORDS = ["red", "blue", "cheap", "wireless", "lamp", "desk", "kettle", "headphones"]
# The searches start on 1 January 2027, and there are 2,500 a day.
START_TIME_MS, SEARCH_INTERVAL_MS = 1_798_761_600_000, 86_400_000 // 2500


def make_review(index: int, rng: random.Random) -> dict:
    values = {
        "id": index,
        "product": rng.choice(PRODUCTS),
        "stars": rng.randint(1, 5),
        "tokens": [rng.randrange(1, 30_000) for _ in range(rng.randint(0, 12))],
    }
    if rng.random() < 0.9:
        values["price"] = rng.randrange(20, 400) / 4
    return values


def make_search(index: int, rng: random.Random) -> dict:
    return {
        "id": index,
        "user": f"user-{rng.randrange(500)}",
        "email": f"{index}@example.invalid",
        "ts": START_TIME_MS + index * SEARCH_INTERVAL_MS,
        "query": " ".join(rng.sample(WORDS, rng.randrange(4))),
        "clicked": rng.random() < 0.3,
    }


def main(directory: Path, dataset: str = "reviews") -> None:
    import_beam()
    from tfrecast.transforms.beam_internals import write_record

    make_values = {"reviews": make_review, "searches": make_search}[dataset]
    rng = random.Random(0)
    directory.mkdir(parents=True, exist_ok=True)
    for shard in range(SHARD_COUNT):
        path = directory / f"{dataset}-{shard:05}-of-{SHARD_COUNT:05}.gz"
        with gzip.GzipFile(path, "wb", mtime=0) as file:
            for index in range(shard * RECORDS_PER_SHARD, (shard + 1) * RECORDS_PER_SHARD):
                write_record(file, tfrecast.to_example(make_values(index, rng)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
