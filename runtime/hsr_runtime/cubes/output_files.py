"""Every path that writing a cube may create, lock, replace or remove.

They follow from the output's name and format alone. What lies on the disk can only strike a path
off the list, or have the output refused.
"""

import math
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hsr_runtime.cubes.formats.envi import TYPES
from hsr_runtime.cubes.formats.envi_header import Header
from hsr_runtime.cubes.names import PARTIAL, PICTURE_SUFFIXES, appended, header_of
from hsr_runtime.cubes.outputs import ENVI, FORMATS, GEOTIFF, HEADER, WORLD_FILES, Format, format_of
from hsr_runtime.cubes.virtual import VirtualPath, holder
from hsr_runtime.errors import InputError, OutputError
from hsr_runtime.system.files import (
    check_local,
    copy_access,
    followed,
    newcomer,
    publish,
    replacing,
)

_TIFFS = tuple(suffix for suffix, kind in FORMATS.items() if kind is GEOTIFF)
_RAW_FILES = tuple(suffix for suffix, kind in FORMATS.items() if kind is ENVI and suffix != HEADER)
_IMAGES = (*_TIFFS, *_RAW_FILES, ".jp2", ".ntf", ".nitf")
# The images that would read a sidecar of their stem, where they are not just _IMAGES.
_READ_BY = {**dict.fromkeys(WORLD_FILES, _TIFFS), ".wld": (*_IMAGES, *PICTURE_SUFFIXES, ".gif")}
# Other programs use these extensions too, for files that no image reads.
_MARKS = {".aux": b"ehfa_header_tag", ".rrd": b"ehfa_header_tag", ".tab": b"raster"}
_ZARR_ROOTS = (".zgroup", ".zarray", "zarr.json")
_ZARR_PARTS = re.compile(r"\.z[a-z]+|zarr\.json|(c|\d+)(\.\d+)*|pam\.aux\.xml|\.DS_Store")


@dataclass(frozen=True)
class OutputFiles:
    name: Path
    """As it was asked for."""
    format: Format
    data: Path
    """The file of pixels, or a Zarr's folder."""
    header: Path | None

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "OutputFiles":
        check_local(path := Path(path))
        if (kind := format_of(path)) is not ENVI:
            return cls(path, kind, path, None)
        if path.suffix.lower() != HEADER:
            return cls(path, kind, path, path.with_suffix(HEADER))
        stem = path.with_suffix("")
        data = stem if stem.suffix.lower() in _RAW_FILES else appended(stem, ".img")
        return cls(path, kind, data, path)

    @property
    def target(self) -> Path:
        return followed(self.data)

    @property
    def partial(self) -> Path:
        return appended(self.target, PARTIAL)

    @property
    def journal(self) -> Path:
        return appended(self.target, ".resume")

    @property
    def claim(self) -> Path:
        """The name to lock. Two outputs that would write any file in common have the same one."""
        return self.target.with_suffix(HEADER) if self.header else self.target

    def earlier(self, inputs: Iterable[Path] = ()) -> list[Path]:
        """What an earlier output of this name left, all of which goes when it is replaced."""
        found = [self.data] if os.path.lexists(self.data) else []
        obstacles = list(self._strangers_inside())
        for data in dict.fromkeys([self.data, self.target]):
            own = [appended(data, suffix) for suffix in _in_both_cases(self.format.sidecars)]
            found += [path for path in own if _is_sidecar(path)]
            for suffix in _in_both_cases(self.format.stem_sidecars):
                if not _is_sidecar(path := data.with_name(data.stem + suffix)):
                    continue
                owner = _other_owner(path, suffix.lower(), data, is_envi=self.format is ENVI)
                is_written = bool(self.header and _same(path, self.header))
                is_spare_header = suffix.lower() == HEADER and not is_written
                if is_spare_header and (owner or not (self.header or _is_envi_header(path))):
                    continue  # No reader pairs it with our file.
                found.append(path)
                if owner:
                    obstacles.append(f"{path} describes {owner}: choose another output name")
                elif not is_written and not data.exists():
                    obstacles.append(f"{path} would be read with {self.name}: move it away")
        if self.header:
            found += [self.header] * os.path.lexists(self.header)
            stem = self.header.with_suffix("")
            if stem.suffix and stem.is_file() and not _same(stem, self.data):
                obstacles.append(f"{self.header} would describe {stem}: choose another name")
        self._spare([*found, self.partial, self.journal], inputs)
        folders = (path for path in found if path != self.data and path.is_dir())
        obstacles += [f"{path} is a folder: give the output another name" for path in folders]
        if obstacles:
            raise OutputError(obstacles[0])
        return list(dict.fromkeys(found))

    def _spare(self, ours: Iterable[Path], inputs: Iterable[Path]) -> None:
        taken = {_inode(path) for path in ours} - {None}
        for source in map(holder, inputs if taken else ()):
            if isinstance(source, VirtualPath):
                continue
            around = source.resolve().parents if self.format.is_folder else ()
            if taken.intersection(map(_inode, (source, *around))):
                raise OutputError(
                    f"writing {self.name} would replace the input's {source}: choose another name"
                )

    def _strangers_inside(self) -> Iterator[str]:
        if not (self.format.is_folder and self.data.is_dir()):
            return
        is_store = any((self.data / name).is_file() for name in _ZARR_ROOTS)
        for folder, _, files in os.walk(self.data):
            for name in files:
                if not (is_store and _ZARR_PARTS.fullmatch(name)):
                    yield f"{Path(folder, name)} is no part of a Zarr: move it, or name another"
                    return

    def clear(self, drafts: Collection[Path], allowed: Collection[Path] | None) -> None:
        """Put the sidecars' `drafts` in the place of the earlier ones. The pixels come after.

        With `allowed`, any other file that is in the way is an error.
        """
        earlier = self.earlier()
        for path in earlier:
            if allowed is not None and path not in allowed:
                raise newcomer(path)
        places = {self._place(draft.name): draft for draft in drafts}
        if self.target != self.data:
            # The file behind a link may be opened by its own name too.
            for draft in drafts:
                behind = [appended(self.target, draft.name.removeprefix(self.data.name))]
                behind += [self.target.with_suffix(HEADER)] * (draft.suffix == HEADER)
                places |= {path: draft for path in behind if path in earlier}
        for draft in drafts:
            copy_access(self.target, draft)
        if drafts and self.target.is_file():
            self.target.unlink()  # Old pixels must never be seen beside a new header.
        kept = {_inode(path) for path in places}
        for path in earlier:
            if path != self.data and path not in places and _inode(path) not in kept - {None}:
                path.unlink(missing_ok=True)
        for path, draft in places.items():
            if self.target == self.data and not path.is_symlink():
                publish(draft, path, replace=path in earlier)
            else:
                with replacing(path) as file, draft.open("rb") as source:
                    shutil.copyfileobj(source, file)

    def _place(self, draft_name: str) -> Path:
        if self.header and draft_name.endswith(HEADER):
            return self.header
        return self.data.with_name(draft_name)


def _in_both_cases(suffixes: Iterable[str]) -> list[str]:
    return [spelling for suffix in suffixes for spelling in (suffix, suffix.upper())]


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _same(path: Path, other: Path) -> bool:
    return path == other or (_inode(path) or 0) == _inode(other)


def _is_sidecar(path: Path) -> bool:
    if not os.path.lexists(path):
        return False
    if (mark := _MARKS.get(path.suffix.lower())) is None:
        return True
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1024).lower()
        return start.startswith(mark) or (start.startswith(b"!table") and mark in start)
    return False


def _other_owner(sidecar: Path, suffix: str, data: Path, *, is_envi: bool) -> Path | None:
    """A file other than `data` that a sidecar with the same stem may belong to."""

    def others(suffixes: Iterable[str]) -> Iterator[Path]:
        paths = (data.with_name(data.stem + end) for end in _in_both_cases(suffixes))
        return (path for path in paths if path.is_file() and not _same(path, data))

    if suffix != HEADER:
        return next(others(_READ_BY.get(suffix, _IMAGES)), None)
    size, least, is_ours = _described(sidecar)
    raw = [*others(_RAW_FILES), *(path for path in others([""]) if path.stat().st_size == size)]
    for path in raw:
        if not appended(path, HEADER).is_file():
            return path
    if is_envi and (is_ours or (data.is_file() and data.stat().st_size == size)):
        return None
    if tiff := next(others(_TIFFS), None):
        return tiff
    # Raw data may have any extension, so it is known by its size.
    for path in data.parent.iterdir():
        if path.stem == data.stem and path.is_file() and not _same(path, data) and path != sidecar:
            is_paired = _same(header_of(path) or path, sidecar)
            if (length := path.stat().st_size) == size or (is_paired and length >= least):
                return path
    return None


class _Described(NamedTuple):
    """The data file of a .hdr file."""

    size: int | None = None
    least: float = 0
    """It may have a trailer or be compressed, and other kinds of label do not tell its size."""
    is_ours: bool = False


def _described(path: Path) -> _Described:
    with suppress(InputError, OSError, KeyError):
        header = Header(path)
        values = header.count("bands") * header.count("lines") * header.count("samples")
        width = int(TYPES[header.count("data type")][1:])
        size = header.count("header offset", 0) + values * width
        least = 0 if header.count("file compression", 0) else size
        is_raw = "tiff" not in header.get("file type", "").lower()
        return _Described(size, least if is_raw else math.inf, "hsr version" in header)
    return _Described()


def _is_envi_header(path: Path) -> bool:
    try:
        Header(path)
    except (InputError, OSError):
        return False
    return True
