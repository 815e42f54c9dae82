"""Fuzzes one parser against its reference, with inputs mutated at every depth of their structure.

cd tests && NUMBA_BOUNDSCHECK=1 python -m support.fuzz example --seconds 600 --seed 1
"""

import argparse
import itertools
import random
import sys
import time
import traceback
import warnings

from support.differential import TARGETS
from tfrecast.kernels.jit import BOUNDS_CHECKED

_MUTATION_RATES = (0, 0.002, 0.01, 0.05)


def _is_failing(check_cases, cases):
    try:
        check_cases(cases)
    except Exception:
        return True
    return False


def _minimize_cases(check_cases, cases):
    """Returns `cases` without those that are not needed to reproduce the failure."""
    for index in reversed(range(len(cases))):
        remaining = cases[:index] + cases[index + 1 :]
        if remaining and _is_failing(check_cases, remaining):
            cases = remaining
    return cases


def fuzz_target(target, seconds, seed):
    """Stops at the first finding. Returns the exit code."""
    generate_cases, check_cases = TARGETS[target]
    accepted = rejected = findings = 0
    for iteration in itertools.count():
        rng = random.Random(f"{seed}/{iteration}")
        cases = generate_cases(rng, rng.choice(_MUTATION_RATES))
        try:
            accepted_count, rejected_count = check_cases(cases)
        except Exception:
            traceback.print_exc()
            print(f"from support.differential import {check_cases.__name__}")
            print(f"{check_cases.__name__}({_minimize_cases(check_cases, cases)!r})")
            findings = 1
            break
        accepted, rejected = accepted + accepted_count, rejected + rejected_count
        if iteration == 0:
            # The first iteration compiles the kernels, so it does not count toward `seconds`.
            deadline = time.monotonic() + seconds
        if time.monotonic() > deadline:
            break
    print(
        f"{target}: {accepted + rejected:,} cases ({accepted:,} accepted, {rejected:,} refused),"
        f" {findings} findings, seed {seed}, bounds checks {'on' if BOUNDS_CHECKED else 'OFF'}"
    )
    return findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    warnings.simplefilter("error", RuntimeWarning)
    sys.exit(fuzz_target(**vars(parser.parse_args())))
