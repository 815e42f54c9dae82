"""A range error states both bounds, and each bound is accepted."""

import re

import pytest

from tfrecast import option_values


@pytest.mark.parametrize("bounds", [(0, 2**64 - 1), (1, 1_000_000), (1,)], ids=str)
def test_range_error_states_accepted_bounds(bounds):
    parse = option_values.make_int_parser(*bounds)
    with pytest.raises(ValueError, match="an integer") as caught:
        parse(2**64)
    minimum, maximum = re.search(r"from (\S+) to (\S+), with", str(caught.value)).groups()
    assert (parse(minimum), parse(maximum)) == (*bounds, 2**63 - 1)[:2]
