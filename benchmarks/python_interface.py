"""Calls tfrecast's `read` or `decode`. Runs in tfrecast's environment, not the peers'."""

import argparse
from pathlib import Path

import tfrecast
from benchmarks import in_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["read", "decode"])
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--schema", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--reader", default="beam")
    args = parser.parse_args()

    schema = tfrecast.Schema.load(args.schema)
    if args.task == "read":
        from tfrecast.pipelines import read  # Kept out of the timing of decode().

        batches = read(str(args.input), schema, reader=args.reader)
    else:
        batches = in_memory.decode_on_threads(
            lambda records: tfrecast.decode(records, schema), in_memory.load_batches(args.input)
        )
    in_memory.consume_batches(batches, args.output)


if __name__ == "__main__":
    main()
