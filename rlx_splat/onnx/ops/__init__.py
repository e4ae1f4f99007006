"""A converter for each ONNX op.

A converter takes the importer, then the op's inputs, then its attributes by keyword. That
signature is also what a model is checked against at load: an attribute that it lacks, or a value
outside a `Literal`, is unsupported.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Converter(NamedTuple):
    convert: Callable[..., Any]
    outputs: int | None  # how many it can give; None for any number


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, outputs: int | None = 1) -> Callable[[Callable], Callable]:
    def register(convert: Callable) -> Callable:
        CONVERTERS.update(dict.fromkeys(ops, Converter(convert, outputs)))
        return convert

    return register
