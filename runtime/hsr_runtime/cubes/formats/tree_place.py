"""Where an array in an HDF5, NetCDF or Zarr file lies on the ground."""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hsr_runtime.arrays import Array
from hsr_runtime.cubes.cube import Cube
from hsr_runtime.cubes.formats.cf import unpacked, value_metadata
from hsr_runtime.cubes.formats.envi_geo import LATITUDE_LONGITUDE, NO_CRS, interpret
from hsr_runtime.cubes.formats.envi_header import as_list
from hsr_runtime.cubes.formats.tree import Node, Tree, node_cube
from hsr_runtime.cubes.metadata import Geolocation, Metadata, Transform
from hsr_runtime.cubes.variables import Variables, crs_of, numbers_of, text_of
from hsr_runtime.windows import Window

logger = logging.getLogger(__name__)

_MAX_JITTER_PIXELS = 0.05  # Coordinates are often rounded to float32.
_METRES = {"km": 1e3, "kilometer": 1e3, "kilometre": 1e3, "m": 1.0, "meter": 1.0, "metre": 1.0}
DEGREES = {"latitude": r"lat(itude)?(_vnir)?", "longitude": r"lon(g|gitude)?(_vnir)?"}
NOT_A_SWATH = "%s: its latitudes are not given for each pixel, so the result has no place"


def is_position(node: Node) -> bool:
    return any(_is(node, kind) for kind in DEGREES)


def _is(node: Node, kind: str) -> bool:
    return node.text("standard_name") == kind or bool(re.fullmatch(DEGREES[kind], node.name, re.I))


def coordinate(tree: Tree, node: Node, axis: int) -> Node | None:
    """The array that labels one axis of a node."""
    name, shape = node.dimensions[axis], (node.shape[axis],)
    return next((n for n in tree.nearest(node) if n.name == name and n.shape == shape), None)


def place(tree: Tree, node: Node, layout: str, cube: Cube) -> None:
    """Give `cube`, whose pixels are on the grid of `node`, its place."""
    axes = dict(zip(layout, node.axes(len(layout)), strict=True))
    x, y = (coordinate(tree, node, axes[axis]) for axis in "wh")
    variables, own = tree.variables(node), cube.metadata
    mapping = _grid_mapping(tree, node)
    stated = _gdal_transform(mapping.get("GeoTransform")) or own.transform
    crs = _mapped_crs(tree, mapping) or crs_of(variables.get("crs")) or own.crs
    crs = crs or crs_of(variables.get("proj:code") or variables.get("proj:epsg"))
    if x and not crs and (_is(x, "longitude") or x.text("units").startswith("degree")):
        crs = LATITUDE_LONGITUDE
    if crs == NO_CRS and stated == (1, 0, 0, 0, 1, 0):
        crs = stated = None
    centres = [_centres(axis, crs, mapping) for axis in (x, y)] if x and y else None
    transform = _fitted(centres, stated) if centres else stated
    found = Metadata(crs=crs, transform=transform)
    if not transform:
        found = _map_info(variables) or _hdfeos_grid(tree, node, variables, cube) or found
    if not (found.transform and found.crs):
        if geolocation := _swath(tree, node, layout, cube):
            found = Metadata(geolocation=geolocation)
        elif centres and not transform and crs == LATITUDE_LONGITUDE:
            found = Metadata(geolocation=_crossed(*centres))
        elif centres and not transform and not _are_indices(centres):
            logger.warning("%s: its coordinates are uneven, so the result has no place", cube.name)
        elif not (found.transform or any(map(is_position, tree.nodes.values()))):
            # Beside latitudes, as in EMIT's files, these would describe another grid.
            texts = (crs_of(variables.get(key)) for key in ("spatial_ref", "crs_wkt", "projection"))
            transform = _gdal_transform(variables.get("geotransform"))
            found = Metadata(crs=crs or next(filter(None, texts), None), transform=transform)
    crs = found.crs if found.transform else own.crs if own.gcps else None
    cube.metadata = replace(own, crs=crs, transform=found.transform, geolocation=found.geolocation)


def _grid_mapping(tree: Tree, node: Node) -> Mapping[str, Any]:
    others = tree.nearest(node)
    named = re.split(r"[:\s]", node.text("grid_mapping"))[0].rpartition("/")[2]
    keys = {"crs_wkt", "spatial_ref", "grid_mapping_name"}
    mappings = [n for n in others if n.name == named] or [
        n for n in others if keys & n.attrs.keys()
    ]
    return mappings[0].attrs if mappings else {}


def _mapped_crs(tree: Tree, mapping: Mapping[str, Any]) -> str | None:
    given = (mapping.get(key) for key in ("crs_wkt", "spatial_ref", "epsg_code", "esri_pe_string"))
    if (crs := next(filter(None, map(crs_of, given)), None)) or "grid_mapping_name" not in mapping:
        return crs
    import pyproj

    parameters: dict[str, Any] = {}
    for key, value in mapping.items():
        numbers = numbers_of(value)
        parameters[key] = text_of(value) if not numbers else numbers if numbers[1:] else numbers[0]
    try:
        return pyproj.CRS.from_cf(parameters).to_wkt()
    except (pyproj.exceptions.CRSError, KeyError) as error:
        logger.warning(
            "%s: the result has no CRS, as PROJ cannot read it (%s)", tree.path.name, error
        )
        return None


def _gdal_transform(value: Any) -> Transform | None:
    numbers = numbers_of(text_of(value).strip("()[]").replace(",", " ").split()) or ()
    if len(numbers) != 6:
        return None
    c, a, b, f, d, e = numbers
    return a, b, c, d, e, f


def _centres(axis: Node, crs: str | None, mapping: Mapping[str, Any]) -> Array:
    """In the unit of the CRS."""
    values = unpacked(np.asarray(axis).astype(axis.dtype), value_metadata(axis, 1))
    height = numbers_of(mapping.get("perspective_point_height"))
    if height and axis.text("units").startswith("rad"):  # A geostationary sensor's scan angles.
        return values * height[0]
    if crs and (metres := _METRES.get(axis.text("units").lower().removesuffix("s"), 1)) != 1:
        from rasterio.crs import CRS

        return np.asarray(values * metres / CRS.from_user_input(crs).units_factor[1])
    return values


def _are_indices(centres: list[Array]) -> bool:
    return all(axis[0] in (0, 0.5, 1) and (np.diff(axis) == 1).all() for axis in centres)


def _fitted(centres: list[Array], stated: Transform | None) -> Transform | None:
    """Pixel centres win over a stated transform, which a subset or a flip leaves stale."""
    x, y = centres
    if stated and _is_regular(x, stated[2], stated[0]) and _is_regular(y, stated[5], stated[4]):
        return stated
    if _are_indices(centres) or (stated and (stated[1] or stated[3])):
        return stated
    dx, dy = (
        float(axis[-1] - axis[0]) / (len(axis) - 1) if len(axis) > 1 else step
        for axis, step in zip(centres, stated[::4] if stated else (0, 0), strict=True)
    )
    left, top = float(x[0]) - dx / 2, float(y[0]) - dy / 2
    is_regular = _is_regular(x, left, dx) and _is_regular(y, top, dy)
    return (dx, 0.0, left, 0.0, dy, top) if is_regular else None


def _is_regular(centres: Array, edge: float, step: float) -> bool:
    expected = edge + step * (np.arange(len(centres)) + 0.5)
    rounding = min(abs(step), float(np.spacing(np.float32(np.abs(centres).max()))))
    return bool(
        np.abs(centres - expected).max() < max(_MAX_JITTER_PIXELS * abs(step), rounding / 1.9)
    )


def _map_info(variables: Variables) -> Metadata | None:
    """ENVI's line, as NEON and converters from ENVI store it."""
    items = [item.strip() for item in (variables.text("map info") or "").strip("{} ").split(",")]
    if len(items) < 7:
        return None
    if len(items) == 12 and "=" not in items[-1]:  # NEON leaves the rotation unnamed.
        items[-1] = f"rotation={items[-1]}"
    found = interpret({"map info": as_list(items)})
    crs = crs_of(variables.get("EPSG Code")) or crs_of(variables.get("Coordinate_System_String"))
    return Metadata(crs=crs or found.crs, transform=found.transform)


def _hdfeos_grid(tree: Tree, node: Node, variables: Variables, cube: Cube) -> Metadata | None:
    """HDF-EOS describes its grids in a text of its own."""
    grid = re.match(r"HDFEOS/GRIDS/([^/]+)/", node.key)
    structure = tree.nodes.get("HDFEOS INFORMATION/StructMetadata.0")
    if not grid or not structure:
        return None
    section = text_of(structure).partition(f'GridName="{grid[1]}"')[2].partition("GridName=")[0]
    fields = dict(re.findall(r"(\w+)=\(?([^\n)]*)", section))
    corners = ",".join(fields.get(key, "") for key in ("UpperLeftPointMtrs", "LowerRightMtrs"))
    if not (numbers := numbers_of(corners.split(","))) or len(numbers) != 4:
        return None
    crs, projection = crs_of(variables.get("epsg_code")), fields.get("Projection", "")
    if projection.endswith("GEO"):
        crs, numbers = crs or LATITUDE_LONGITUDE, tuple(map(_from_packed_degrees, numbers))
    elif projection.endswith("UTM") and not crs and fields.get("SphereCode", "12") == "12":
        zone = int(fields["ZoneCode"])
        crs = f"EPSG:{(32600 if zone > 0 else 32700) + abs(zone)}"
    if not crs:
        logger.warning("%s: the result has no CRS, as %s is not known", cube.name, projection)
    left, top, right, bottom = numbers
    width, height = (right - left) / cube.shape[2], (bottom - top) / cube.shape[1]
    return Metadata(crs=crs, transform=(width, 0.0, left, 0.0, height, top))


def _from_packed_degrees(value: float) -> float:
    """From DDDMMMSSS.SS."""
    degrees, rest = divmod(abs(value), 1e6)
    return math.copysign(degrees + rest // 1e3 / 60 + rest % 1e3 / 3600, value)


def _swath(tree: Tree, node: Node, layout: str, cube: Cube) -> Geolocation | None:
    order = layout.replace("c", "")
    shape = cube.shape[1:] if order == "hw" else cube.shape[:0:-1]
    others = [other for other in tree.nearest(node) if len(other.shape) > 1]
    found = [[other for other in others if _is(other, kind)] for kind in DEGREES]
    fitting = [
        [other for other in nodes if tuple(other.shape[i] for i in other.axes(2)) == shape]
        for nodes in found
    ]
    if not all(fitting):
        if all(found):
            logger.warning(NOT_A_SWATH, cube.name)
        return None
    planes = [node_cube(tree.path, n[0], order, value_metadata(n[0], 1)) for n in fitting]
    return geolocation_of(cube, planes[0], planes[1])


def geolocation_of(
    cube: Cube, latitude: Cube, longitude: Cube, bands: tuple[int, int] = (0, 0)
) -> Geolocation:
    """The two are closed with `cube`."""
    cube.own(latitude, longitude)

    def read(window: Window) -> Array:
        planes = zip((latitude, longitude), bands, strict=True)
        degrees = np.stack([unpacked(p.read(window)[band], p.metadata) for p, band in planes])
        degrees[:, ~((np.abs(degrees[0]) <= 90) & (np.abs(degrees[1]) <= 360))] = np.nan
        return degrees

    return Geolocation((cube.shape[1], cube.shape[2]), read)


def _crossed(longitudes: Array, latitudes: Array) -> Geolocation:
    def read(window: Window) -> Array:
        rows, cols = window.slices
        return np.stack(np.meshgrid(latitudes[rows], longitudes[cols], indexing="ij"))

    return Geolocation((len(latitudes), len(longitudes)), read)
