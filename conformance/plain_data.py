"""Dataclasses to JSON-ready values and back, checked against their annotations."""

import dataclasses
import functools
import math
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]

HUGE = 1e30  # stands for infinity and NaN, which JSON cannot spell


class Mismatch(Exception):
    """A value that does not fit its annotation. The message begins with the path to it."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.path)}: {self.problem}" if self.path else self.problem


def to_plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else HUGE
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "item"):  # a NumPy scalar
        return to_plain(value.item())
    items = value if isinstance(value, dict) else vars(value)
    return {key: to_plain(item) for key, item in items.items()}


def from_plain(cls: type[T], value: object) -> T:
    """Builds `cls`. Unknown keys are ignored, so that a format can gain fields without a new version."""
    return _reader(cls)(value)  # type: ignore[arg-type]


def require_format(version: object, newest: int) -> None:
    """Raises `Mismatch` unless a file's `format` is one that this release reads."""
    number = _at("format", _integer, version)
    if number > newest:
        raise Mismatch(f"format {number} is newer than this release reads ({newest}); upgrade it")
    if number < 1:
        raise Mismatch(f"there is no format {number}")


def _expect(value: Any, kind: type, words: str) -> Any:
    if type(value) is not kind:
        raise Mismatch(f"expected {words}, found {reprlib.repr(value)}")
    return value


def _at(key: object, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except Mismatch as error:
        error.path.insert(0, str(key)[:80])
        raise


def _number(value: Any) -> float:
    if type(value) is not int:
        _expect(value, float, "a number")
    return float(value) if abs(value) <= HUGE else HUGE


def _integer(value: Any) -> int:
    if abs(_expect(value, int, "an integer")) >= 1 << 63:
        raise Mismatch("the integer is out of range")
    return value


def _text(value: Any) -> str:
    if _expect(value, str, "a string").isascii():
        return value
    return value.encode(errors="backslashreplace").decode()  # a lone surrogate could not be printed


_SIMPLE: dict[Any, _Reader] = {
    Any: lambda value: value,
    str: _text,
    int: _integer,
    float: _number,
    bool: lambda value: _expect(value, bool, "true or false"),
}


@functools.cache
def _reader(hint: Any) -> _Reader:
    if hint in _SIMPLE:
        return _SIMPLE[hint]
    if dataclasses.is_dataclass(hint):
        return _dataclass_reader(hint)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return functools.partial(_choice, args)
    if origin is tuple:
        return functools.partial(_tuple, [_reader(arg) for arg in args])
    read = _reader(args[1] if origin is dict else args[0])
    if origin is list:
        return lambda value: [_at(i, read, item) for i, item in enumerate(_expect(value, list, "a list"))]
    if origin is dict:
        return lambda value: {
            _text(key): _at(key, read, item) for key, item in _expect(value, dict, "an object").items()
        }
    if origin in (typing.Union, types.UnionType) and args[1:] == (type(None),):
        return lambda value: None if value is None else read(value)
    raise TypeError(f"{hint} cannot be read from JSON")


def _choice(choices: tuple[str, ...], value: Any) -> Any:
    if value not in choices:
        raise Mismatch(f"expected one of {', '.join(choices)}, found {reprlib.repr(value)}")
    return value


def _tuple(readers: list[_Reader], value: Any) -> tuple[Any, ...]:
    if len(_expect(value, list, "a list")) != len(readers):
        raise Mismatch(f"expected {len(readers)} items, found {len(value)}")
    return tuple(read(item) for read, item in zip(readers, value, strict=True))


def _dataclass_reader(cls: Any) -> _Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(cls).items()}
    needed = [
        field.name
        for field in dataclasses.fields(cls)
        if field.default is field.default_factory is dataclasses.MISSING
    ]

    def read(value: Any) -> Any:
        _expect(value, dict, "an object")
        for name in needed:
            if name not in value:
                raise Mismatch(f"{name!r} is missing")
        return cls(**{key: _at(key, readers[key], item) for key, item in value.items() if key in readers})

    return read
