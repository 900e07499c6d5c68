"""Folders that hold one grey image for each band."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from hsr_runtime.cubes import names
from hsr_runtime.cubes.cube import Cube, reading
from hsr_runtime.cubes.formats.envi import with_header
from hsr_runtime.cubes.layouts import describe_shape
from hsr_runtime.cubes.metadata import wavelengths_in
from hsr_runtime.cubes.sensors import is_mask
from hsr_runtime.cubes.views import Stack
from hsr_runtime.errors import InputError

IMAGE_SUFFIXES = (*names.IMAGES_WITH_HEADERS, *names.PICTURE_SUFFIXES)
_PREVIEW = re.compile(r"(?<![a-z])(s?rgb|preview|thumb(nail)?s?|quicklook|browse)(?![a-z])", re.I)
_PLACES = re.compile(r"(tile|patch|chip)[-_ ]?[#_-]+\.\w+$")
_FULL_RANGES = {"uint8": 255.0, "uint16": 65535.0}
_MOST_OPEN_FILES = 16


def is_named_preview(path: Path) -> bool:
    return _PREVIEW.search(path.stem) is not None


def band_images(folder: Path, files: Sequence[Path]) -> list[Path]:
    """The grey images of one place whose names differ only in a number or a colour, in order."""
    series = defaultdict(list)
    for path in sorted(files, key=lambda path: names.band_key(path.stem)):
        if path.suffix.lower() in IMAGE_SUFFIXES and not is_mask(path.name):
            is_colour = names.colour_rank(path.stem) is not None
            stem = re.sub(r"(red[-_ ]edge[-_]?)?[a-z0-9]*$", "@", path.stem.lower(), count=1)
            key = stem if is_colour else names.series_of(path.stem.lower())
            series[key + path.suffix.lower()].append(path)
    found = [
        paths
        for key, paths in series.items()
        if len(paths) > 1 and not _PLACES.search(key) and _are_bands(paths)
    ]
    found = [paths for paths in found if not is_named_preview(paths[0])] or found
    if len(found) > 1 or (found and not _counts_once(found[0])):
        raise InputError(
            f"{folder} holds more than one series of band images ({found[0][0].name} to "
            f"{found[-1][-1].name}): give each scene a folder of its own"
        )
    return found[0] if found else []


def _are_bands(paths: list[Path]) -> bool:
    """Whether the first image is grey, and the next lies in the same place."""
    seen: list[Cube] = []
    for path in paths:
        # Whoever reads a bad file reports it. The next one tells what the series is.
        with suppress(InputError), open_band(path) as image:
            seen.append(image)
        if seen and (seen[0].shape[0] > 1 or not seen[0].metadata.transform or len(seen) > 1):
            break
    if not seen:  # Such pictures are no cubes by themselves, so nothing else would say why.
        return paths[0].suffix.lower() in names.PICTURE_SUFFIXES
    return seen[0].shape[0] == 1 and _same_place(seen[0], seen[-1])


def _same_place(first: Cube, other: Cube) -> bool:
    ours, theirs = first.metadata.transform, other.metadata.transform
    if not ours or not theirs:
        return True
    slack = max(abs(t[0]) + abs(t[1]) for t in (ours, theirs)) / 2
    return abs(ours[2] - theirs[2]) <= slack and abs(ours[5] - theirs[5]) <= slack


def _counts_once(paths: list[Path]) -> bool:
    """False for names like scene1_band1, scene1_band2, scene2_band1."""
    if names.colour_rank(paths[0].stem) is not None:
        return True
    counters = zip(*(names.numbers_in(path.stem) for path in paths), strict=False)
    return any(len(set(numbers)) == len(paths) for numbers in counters)


def open_band(path: Path, among: int = 1) -> Cube:
    with reading(path):
        if path.suffix.lower() in names.PICTURE_SUFFIXES:
            from hsr_runtime.cubes.formats.pictures import Picture

            return Picture(path)
        from hsr_runtime.cubes.formats.raster import RasterCube

        drivers = ["GTiff"] if path.suffix.lower() in names.TIFF_SUFFIXES else ["JP2OpenJPEG"]
        return with_header(RasterCube(path, drivers, many=among > _MOST_OPEN_FILES), path)


def stack_bands(folder: Path, bands: Sequence[Cube]) -> Cube:
    first = bands[0]
    for band in bands:
        if (band.shape, band.dtype) != (first.shape, first.dtype):
            raise InputError(
                f"{band.name} is {describe_shape(band.shape)} {band.dtype}, but the first band "
                f"is {describe_shape(first.shape)} {first.dtype}: move it out of the folder"
            )
        if not _same_place(first, band):
            raise InputError(
                f"{band.name} lies elsewhere than {first.name}: move it out of the folder"
            )
    return Stack(str(folder), bands)


def open_band_folder(folder: Path, paths: Sequence[Path]) -> Cube:
    with ExitStack() as on_error:
        cube = stack_bands(
            folder, [on_error.enter_context(open_band(p, len(paths))) for p in paths]
        )
        on_error.pop_all()
    stems = tuple(path.stem for path in paths)
    full_range = _FULL_RANGES.get(cube.dtype.name)
    metadata = replace(cube.metadata, band_names=stems, band_tags=None, full_range=full_range)
    cube.metadata = (
        metadata if metadata.wavelengths else wavelengths_in(stems).filled_from(metadata)
    )
    return cube
