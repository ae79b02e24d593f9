"""One `.npz` file of named arrays and a JSON header. docs/format.md describes the contents."""

import json
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxgmm.shapes import NDArray

FORMAT_VERSION = 1


def write(path: str | os.PathLike, header: dict[str, Any], tree: dict[str, Any]) -> None:
    """Nested named tuples, dicts and lists become arrays with names such as ``draws/occupied``."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: the folder {target.parent} does not exist."
        )
    arrays: dict[str, Any] = dict(_flatten("", tree))
    arrays["header"] = np.array(
        json.dumps({"format": "jaxgmm", "version": FORMAT_VERSION, **header})
    )
    temporary = target.with_name(f".jaxgmm-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and the arrays as nested dicts."""
    foreign = ValueError(f"{path} was not written by jaxgmm.")
    with open(path, "rb") as file:
        start = file.read(2)
        if start != b"PK"[: len(start)]:
            raise foreign
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as stored:
                arrays = dict(stored) if "header" in stored else {}
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    try:
        header = json.loads(arrays.pop("header").item())
        if header["format"] != "jaxgmm":
            raise foreign
    except (KeyError, TypeError, ValueError, AttributeError):
        raise foreign from None
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['version']}, newer than the {FORMAT_VERSION} that "
            "this jaxgmm reads. Upgrade jaxgmm."
        )
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *folders, leaf = name.split("/")
        branch = tree
        for folder in folders:
            branch = branch.setdefault(folder, {})
        branch[leaf] = array
    return header, tree


def _flatten(name: str, value: Any) -> Iterator[tuple[str, NDArray]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        yield name, np.asarray(value)
