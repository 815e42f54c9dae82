"""Syntax errors in YAML pasted from a web page or a chat report the root cause."""

import pytest

from tfrecast import Schema, SchemaError


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("features:\n  a:\N{NO-BREAK SPACE}int64\n  b: int64\n", "no-break space"),
        ("features:\n\ta: int64\n", "not tabs"),
        ("```yaml\nfeatures:\n  a: int64\n```\n", "Markdown fence"),
        ("features:\n  a: {dtype: int64\n", "close each bracket"),
    ],
)
def test_syntax_error_includes_cause(text, cause):
    with pytest.raises(SchemaError, match=cause):
        Schema.parse(text)
