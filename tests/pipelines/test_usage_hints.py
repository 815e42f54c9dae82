import pytest

from tfrecast import UsageError
from tfrecast.pipelines import read


@pytest.mark.parametrize("arguments", [{"input": None}, {"input": "data", "zzzzqqqq": 1}])
def test_read_error_lists_keywords_instead_of_a_nonexistent_command(arguments):
    with pytest.raises(UsageError) as raised:
        read(**arguments)
    assert raised.value.hint.startswith("read() takes input, ")
    assert "input_split" in raised.value.hint
