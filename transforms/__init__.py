"""tfrecast's Beam transforms."""

from typing import TYPE_CHECKING

from tfrecast.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from tfrecast.transforms.convert import Convert
    from tfrecast.transforms.examples import DecodeExamples, EncodeExamples

__getattr__ = make_lazy_getattr(
    __name__, {"convert": ["Convert"], "examples": ["DecodeExamples", "EncodeExamples"]}
)
__all__ = ["Convert", "DecodeExamples", "EncodeExamples"]
