"""Check the package's array annotations as it runs; mypy has the rest.

jaxtyping's own import hook does not work on Python 3.15.
"""

import ast
import inspect
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import UnionType
from typing import Union, get_args, get_origin

from jaxtyping import AbstractArray, jaxtyped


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


def _checked(function):
    signature = inspect.signature(function)
    hints = {n: p.annotation for n, p in signature.parameters.items() if _has_arrays(p.annotation)}

    def check(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        result = function(*arguments, **keywords)
        pairs = [(name, given[name], hint) for name, hint in hints.items() if name in given]
        for name, value, hint in [*pairs, ("the result", result, signature.return_annotation)]:
            if not _matches(value, hint):
                raise TypeError(f"In {function.__qualname__}, {name} is not {hint}.")
        return result

    return check


def _check_shapes(function):
    if any(map(_has_arrays, inspect.get_annotations(function).values())):
        return jaxtyped(function, typechecker=_checked)
    return function


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        """From the source, so that no checked bytecode is left for other programs."""
        tree = ast.parse(self.get_source(self.name))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                name = ast.Name("_check_shapes", ast.Load())
                node.decorator_list.append(ast.copy_location(name, node))
        module._check_shapes = _check_shapes
        exec(compile(tree, self.path, "exec"), vars(module))


class _Finder:
    def find_spec(self, name, path, target=None):
        if name.startswith("jaxgmm.") and (spec := PathFinder.find_spec(name, path, target)):
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


def install():
    sys.meta_path.insert(0, _Finder())
