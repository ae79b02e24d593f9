"""One `.npz` file of named arrays and a JSON header. docs/format.md describes the contents."""

import json
import os
import re
import secrets
import stat
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxgmm.data.names import StandIn
from jaxgmm.shapes import NDArray

FORMAT_VERSION = 2

# A zip's own checksums leave out its directory, so its comment holds one for the whole file.
_SEAL = b"jaxgmm crc32 "
_SEAL_SIZE = len(_SEAL) + 8
_END_RECORD, _END_RECORD_SIZE = b"PK\x05\x06", 22


def locate(path: str | os.PathLike) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to {path}: the folder {target.parent} does not exist."
        )
    return target


def remove_unfinished(target: Path) -> None:
    """What writes to it left behind when their process was killed."""
    for leftover in target.parent.glob(_temporary_name(target, "*")):
        leftover.unlink(missing_ok=True)


def _temporary_name(target: Path, token: str) -> str:
    return f".jaxgmm-{sha256(os.fsencode(target.name)).hexdigest()[:16]}-{token}.tmp"


def write(path: str | os.PathLike, header: dict[str, Any], tree: dict[str, Any]) -> None:
    """Nested dicts and lists become arrays with names such as ``draws/occupied``."""
    target = locate(path)
    arrays: dict[str, Any] = dict(_flatten("", tree))
    arrays["header"] = np.array(
        json.dumps({"format": "jaxgmm", "version": FORMAT_VERSION, **header})
    )
    temporary = target.with_name(_temporary_name(target, secrets.token_hex(8)))
    old = target.stat() if target.exists() else None
    # Private until it has the old file's group, as whoever opens a file keeps that access.
    mode = 0o666 if old is None else old.st_mode & stat.S_IRWXU
    try:
        with open(temporary, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old is not None:
                _copy_access(old, file.fileno())
            np.savez(file, **arrays)
            file.seek(-2, os.SEEK_END)  # the length of the comment
            file.write(_SEAL_SIZE.to_bytes(2, "little"))
            file.write(_seal(file, file.tell()))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header, and the arrays as nested dicts."""
    foreign = ValueError(f"{path} was not written by jaxgmm.")
    with open(path, "rb") as file:
        try:
            arrays = _read_arrays(file)
        except MemoryError:
            raise
        except Exception as error:  # zipfile answers damage with errors of nearly every type
            raise ValueError(f"{path} is truncated or damaged.") from error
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
    if _has_stand_ins(header):
        header["columns"] = list(map(StandIn, header["columns"]))
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *folders, leaf = name.split("/")
        branch = tree
        for folder in folders:
            branch = branch.setdefault(folder, {})
        branch[leaf] = array
    return header, tree


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    if not hasattr(os, "fchown"):
        return  # On Windows, access comes from the folder.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    withheld = 0 if os.fstat(descriptor).st_gid == old.st_gid else stat.S_IRWXG
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & ~withheld)


def _seal(file: BinaryIO, size: int) -> bytes:
    """The seal for the first `size` bytes, after which the file is left."""
    file.seek(0)
    checksum = 0
    while piece := file.read(min(size - file.tell(), 2**20)):
        checksum = zlib.crc32(piece, checksum)
    return _SEAL + b"%08x" % checksum


def _read_arrays(file: BinaryIO) -> dict[str, Any]:
    """Nothing for a file of another kind, and an error for a damaged one."""
    start, size = file.read(2), file.seek(0, os.SEEK_END)
    file.seek(max(size - _END_RECORD_SIZE, 0))
    end = file.read()
    if end.startswith(_END_RECORD) and end.endswith(b"\0\0"):
        # Early files have no seal, nor do those that other tools have rewritten.
        with zipfile.ZipFile(file) as contents:
            count = min(len(contents.namelist()), 0xFFFF)
            intact = count == int.from_bytes(end[10:12], "little") and not contents.testzip()
    elif b"PK".startswith(start) or _SEAL in end:
        intact = end.endswith(_seal(file, max(size - _SEAL_SIZE, 0)))
    else:
        return {}
    if not intact:
        raise zipfile.BadZipFile("The contents do not match their checksum.")
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
        return dict(stored) if "header" in stored else {}


def _has_stand_ins(header: dict[str, Any]) -> bool:
    if not header.get("columns"):
        return False
    if "named" in header:
        return not header["named"]
    # Early files do not say, but only a marginal or conditional was saved with stand-ins.
    is_derived = header.get("kind") in ("mixture", "mixtures")
    return is_derived and all(re.fullmatch(r"x\d+", name) for name in header["columns"])


def _flatten(name: str, value: Any) -> Iterator[tuple[str, NDArray]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        yield name, np.asarray(value)
