"""The user's cache of engines, their timings and CPU kernels. Anything in it can be made again."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from hsr_runtime.errors import OutputError
from hsr_runtime.system.files import digest, write_whole
from hsr_runtime.system.locks import locked

logger = logging.getLogger(__name__)

_VERSION = 2
"""Part of every name, so that releases which seal entries differently can share a cache."""


def cache_folder() -> Path:
    if folder := os.environ.get("HSR_CACHE_DIR"):
        return Path(folder)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(base or os.path.expanduser("~/.cache"), "hsr-toolkit")  # noqa: PTH111 (never raises)


class CacheEntry:
    """A file named for all that it was made from, beside a digest of that name and its contents."""

    def __init__(self, stem: str, suffix: str, *made_from: object) -> None:
        key = digest(json.dumps([_VERSION, *made_from], sort_keys=True).encode())[:24]
        self.path = cache_folder() / f"{stem}.{key}.{suffix}"
        self._digest = Path(f"{self.path}.sha256")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes waiting. Where nothing can be written, each works alone."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(locked(self.path, wait=True))
            yield

    def _seal(self, data: bytes) -> bytes:
        # Sound machine code under another kernel's name would crash the process.
        return digest(f"{self.path.name} {digest(data)}".encode()).encode()

    def read(self) -> bytes | None:
        try:
            data, expected = self.path.read_bytes(), self._digest.read_bytes()
        except OSError:
            return None
        if self._seal(data) != expected:
            logger.warning("%s is damaged, and will be made again", self.path)
            return None
        return data

    def write(self, data: bytes, complaint: int = logging.WARNING) -> None:
        try:
            # The seal shows any damage, so nobody need wait for the disk.
            write_whole(self.path, data, durable=False)
            write_whole(self._digest, self._seal(data), durable=False)
        except (OutputError, OSError) as error:
            logger.log(
                complaint, "%s; to keep what is built between runs, set HSR_CACHE_DIR", error
            )

    def load(self) -> bytes:
        with self.locked():
            return self.read() or b""

    def save(self, data: bytes) -> None:
        with self.locked():
            self.write(data)

    def discard(self) -> None:
        with self.locked(), suppress(OSError):
            self._digest.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)
