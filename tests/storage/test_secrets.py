import traceback

import pytest

from tfrecast.errors import TfrecastError
from tfrecast.transforms.file_systems import make_storage_registry

REGISTRY = make_storage_registry(
    {"s3_secret_access_key": "from-a-flag\n", "s3_region_name": "eu-west-1"}
)


def test_credentials_from_every_source_are_redacted(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-shell")
    text = r"eu-west-1 b'from-a-flag\n' from-the-shell http://me:word@host/?sig=a%2B&sp=r"
    assert REGISTRY.redact_text(text) == r"eu-west-1 b'***\n' *** http://***@host/?sig=***&sp=r"


@pytest.mark.parametrize("error_type", [OSError, ValueError])
@pytest.mark.parametrize("is_in_cause", [False, True])
def test_traceback_omits_secret(error_type, is_in_cause):
    secret_error = error_type("refused from-a-flag")
    error = error_type("refused") if is_in_cause else secret_error
    with pytest.raises(TfrecastError, match="refused") as caught, REGISTRY.translate_errors():
        raise error from (secret_error if is_in_cause else None)
    assert "from-a-flag" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.exit_code == 3
