"""The checker for jaxtyping's import hook. It reads array annotations; mypy has the rest."""

import inspect
from types import UnionType
from typing import Union, get_args, get_origin

from jaxtyping import AbstractArray


def _has_arrays(hint):
    if get_origin(hint) in (tuple, Union, UnionType):
        return any(map(_has_arrays, get_args(hint)))
    return inspect.isclass(hint) and issubclass(hint, AbstractArray)


def _matches(value, hint):
    if not _has_arrays(hint):
        return hint is not type(None) or value is None
    if get_origin(hint) is tuple:
        parts = [part for part in get_args(hint) if part is not Ellipsis]
        return isinstance(value, tuple) and all(map(_matches, value, parts))
    if get_origin(hint) is not None:
        return any(_matches(value, option) for option in get_args(hint))
    return isinstance(value, hint)


def checked(function):
    signature = inspect.signature(function)
    hints = {n: p.annotation for n, p in signature.parameters.items() if _has_arrays(p.annotation)}
    if not hints and not _has_arrays(signature.return_annotation):
        return function

    def check(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        result = function(*arguments, **keywords)
        pairs = [(name, given[name], hint) for name, hint in hints.items() if name in given]
        for name, value, hint in [*pairs, ("the result", result, signature.return_annotation)]:
            if not _matches(value, hint):
                raise TypeError(f"In {function.__qualname__}, {name} is not {hint}.")
        return result

    return check
