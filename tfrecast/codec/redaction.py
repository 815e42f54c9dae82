"""Removes the keys that a job drops from a rejected record, before the record is stored."""

from collections.abc import Collection

from google.protobuf.message import DecodeError

from tfrecast.codec.messages import SequenceExample
from tfrecast.codec.parser import Key
from tfrecast.codec.validation_result import Reason, Violation
from tfrecast.schema.schema import Schema

# The bytes of these records cannot be attributed to keys.
_UNPARSED = (Reason.BAD_CHECKSUM, Reason.NOT_EXAMPLE)


class Redactor:
    def __init__(self, schema: Schema, written: Collection[str]) -> None:
        """`written` names the features whose values reach the output."""
        self._keys = {f.name: {Key(key, f.is_sequence) for key in f.keys} for f in schema.features}
        self._declared = {key for keys in self._keys.values() for key in keys}
        self._written = {key for name in written for key in self._keys.get(name, ())}
        self._is_record = schema.is_record
        # A `record:` payload has no keys to ignore.
        ignores_keys = bool(schema.ignore) and not schema.is_record
        self.has_dropped_keys = ignores_keys or self._written != self._declared

    def redact_record(self, record: bytes, violation: Violation) -> bytes | None:
        """Returns `record` with only the written and offending keys, or None if not separable."""
        if not self.has_dropped_keys:
            return record
        if violation.reason in _UNPARSED:
            return None
        if self._is_record:
            is_offending = violation.is_input_feature and violation.feature in self._keys
            return record if is_offending else None
        try:
            message = SequenceExample.FromString(record)
        except DecodeError:
            return None
        sections = message.context.feature, message.feature_lists.feature_list
        for is_list, section in zip((False, True), sections, strict=True):
            for text in list(section):
                key = Key(text, is_list)
                if key not in self._written and not self._is_offending(key, violation):
                    del section[text]
        message.DiscardUnknownFields()
        return message.SerializeToString(deterministic=True)

    def _is_offending(self, key: Key, violation: Violation) -> bool:
        if not violation.is_input_feature:
            return False
        if violation.reason == Reason.UNDECLARED:
            return key.text == violation.feature and key not in self._declared
        return violation.feature is not None and key in self._keys.get(violation.feature, ())
