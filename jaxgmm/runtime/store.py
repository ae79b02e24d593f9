"""A private folder of entries by key: bounded in size, and safe to share, damage or fill."""

import logging
import os
import re
import secrets
import stat
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

SETTING = "JAXGMM_CACHE_DIR"
MOST_BYTES = 2**29
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.jaxgmm(\.[0-9a-f]{16})?")
_SEAL_SIZE = sha256().digest_size


class Entry(NamedTuple):
    """Neither method fails: the worst that can happen is that nothing is kept."""

    path: Path

    def read(self) -> bytes | None:
        try:
            with open(self.path, "rb") as file:
                # Of the open file, since whoever can write to a parent can swap the folder.
                content = file.read() if _is_private(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        if content[:_SEAL_SIZE] != self._seal(content[_SEAL_SIZE:]):
            return None
        with suppress(OSError):
            os.utime(self.path)
        return content[_SEAL_SIZE:]

    def write(self, content: bytes) -> None:
        if _SEAL_SIZE + len(content) > MOST_BYTES:  # it would drive out all others, and go too
            return
        temporary = self.path.with_name(f"{self.path.name}.{secrets.token_hex(8)}")
        try:
            with suppress(OSError):
                with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
                    file.write(self._seal(content) + content)
                temporary.replace(self.path)
                _trim(self.path.parent)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def _seal(self, content: bytes) -> bytes:
        return sha256(self.path.name.encode() + content).digest()


def entry_for(key: bytes) -> Entry | None:
    """Unless the folder is turned off, cannot be made, or is open to others."""
    if (setting := os.environ.get(SETTING)) in ("", "off") or os.name != "posix":
        return None
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME", "")).expanduser()
        home = home if home.is_absolute() else Path("~/.cache")  # as XDG's specification says
        folder = Path(setting or home / "jaxgmm").expanduser()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return Entry(folder / f"{sha256(key).hexdigest()}.jaxgmm")
        _report_open(folder)
    except (OSError, RuntimeError):  # the second, if there is no home folder
        pass
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _report_open(folder: Path) -> None:
    logging.getLogger("jaxgmm").warning(
        "Compiled programs are not kept, since others can write to %s. Set %s to a private folder.",
        folder,
        SETTING,
    )


def _trim(folder: Path) -> None:
    """Delete the least recently used, which in time include those that a killed writer left."""
    entries = []
    for path in folder.iterdir():
        with suppress(OSError):
            if _OWN_NAME.fullmatch(path.name):
                entries.append((path.stat(), path))
    room = MOST_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
