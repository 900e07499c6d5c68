"""Recipes: short TOML files that say what to train and how, checked key by key."""

from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from hsr_runtime.errors import InputError
from hsr_runtime.evaluation.comparison import Sensor
from hsr_runtime.model.spec import ModelSpec
from hsr_train.networks import Network, find_architecture

BLURS = "bicubic", "area", "gaussian"
SAMPLINGS = *BLURS, "point"
"""The ways from fine pixels to coarse ones. Each is a key of `Degradation`."""

Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Decay = Annotated[float, Meta(ge=0, le=0.99999)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
BandCount = Annotated[int, Meta(ge=0, le=256)]
Sigma = Annotated[float, Meta(ge=0.1, le=1)]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One table of a recipe."""


class Bands(Table, frozen=True):
    keys: BandCount = 16
    """How many key bands the network sees; 0 for all the sensor's own."""
    per_patch: BandCount = 0
    """Train on this many at a time, where the weights are shared along the bands; 0 for all."""
    survey_side: Annotated[int, Meta(ge=16, le=512)] = 64


class Patches(Table, frozen=True):
    size: Annotated[int, Meta(ge=2, le=1024)] = 24
    """The side of a patch, in input pixels unless `size_is` says otherwise."""
    size_is: Annotated[str, Meta(pattern="^(input|output)$")] = "input"
    batch: Annotated[int, Meta(ge=1, le=65536)] = 16
    flips: bool = True
    favour_texture: bool = False
    rescale: Share = 0.0
    """The share of patches that are first shrunk, by up to a half."""
    band_mixing: Share = 0.0
    synthetic: Share = 0.0
    defocus: Share = 0.0
    """The share of patches that are out of focus, often more in some bands than in others."""
    water: Share = 0.0
    """The share of patches that are nearly flat, and always noisy."""
    contrast: Annotated[float, Meta(ge=1, le=100)] = 1.0
    """Patches are multiplied by up to this factor, or divided by it."""


class Degradation(Table, frozen=True):
    """The first four say how often each sampling is used."""

    bicubic: Weight = 1.0
    area: Weight = 0.0
    gaussian: Weight = 0.0
    point: Weight = 0.0
    sigma: tuple[Sigma, Sigma] = (0.4, 0.6)
    """The Gaussian's range of widths, in input pixels."""
    noise: Share = 0.0
    """The largest noise deviation, as a share of each band's deviation."""
    noisy_share: Share = 1.0
    striped_share: Share = 0.0
    """Of the noisy patches."""
    noise_kept: Share = 0.0
    """How much of the noise stays in the target, enlarged by bicubic. With none, the network
    learns to remove all that looks like noise, fine texture too."""
    warped_share: Share = 0.0
    """The share of inputs that were put on a map grid by nearest neighbour."""
    flawed_share: Share = 0.0
    """The share of inputs with a damaged or filled part, which the loss leaves out."""

    def __post_init__(self) -> None:
        if self.bicubic + self.area + self.gaussian == 0:
            raise InputError("one of degradation's bicubic, area and gaussian must be above 0")

    @property
    def typical(self) -> Sensor:
        """The commonest case, which validation uses."""
        kernel = max(BLURS, key=lambda name: getattr(self, name))
        return Sensor(kernel, sum(self.sigma) / 2, self.noise / 2 if self.noisy_share > 0.5 else 0)


class Loss(Table, frozen=True):
    l1: Weight = 0.0
    rmse: Weight = 0.0
    gtv: Weight = 0.0
    sam: Weight = 0.0
    relative: bool = False
    """Measure each patch's error against bicubic's there, as a gain in decibels does."""
    regret: Weight = 0.0
    """What a band that comes out worse than bicubic's costs on top."""

    def __post_init__(self) -> None:
        if self.regret and not self.relative:
            raise InputError("loss.regret needs loss.relative = true")
        if self.l1 + self.rmse == 0:
            raise InputError("one of loss.l1 and loss.rmse must be above 0")


class Optimiser(Table, frozen=True):
    kind: Annotated[str, Meta(pattern="^(adam|soap)$")] = "adam"
    rate: Weight = 1e-4
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    epsilon: Annotated[float, Meta(ge=1e-30, le=1)] = 1e-8
    weight_decay: Share = 0.0
    average: Decay = 0.0
    """The decay of the running average of the weights; 0 keeps the last ones."""
    clip: Weight = 0.0
    """The largest gradient norm; 0 for no limit."""


class Schedule(Table, frozen=True):
    """A run lasts `epochs` or `steps`. It decays linearly, unless `drop_epochs` is set."""

    steps: Count = 0
    epochs: Count = 0
    drop_epochs: Count = 0
    drop_factor: Share = 0.1
    warmup_epochs: Count = 0
    warmup_factor: Share = 0.1
    validations: Annotated[int, Meta(ge=1)] = 10

    def __post_init__(self) -> None:
        if bool(self.steps) == bool(self.epochs):
            raise InputError("give exactly one of schedule.steps and schedule.epochs")


class Speed(Table, frozen=True):
    bfloat16: bool = False
    """Mixed precision in bfloat16, where the device has it. Its eight bits suit only a network
    that learns the detail alone."""
    compile: bool = False
    """`torch.compile` the step, which takes a minute or so, and on a CPU a C++ compiler."""


class Recipe(Table, frozen=True):
    model: str
    loss: Loss
    schedule: Schedule
    network: dict[str, Any] = {}
    bands: Bands = Bands()
    patches: Patches = Patches()
    degradation: Degradation = Degradation()
    optimiser: Optimiser = Optimiser()
    speed: Speed = Speed()

    def __post_init__(self) -> None:
        if not self.bands.keys and (self.patches.band_mixing or self.bands.per_patch):
            raise InputError("patches.band_mixing and bands.per_patch need bands.keys above 0")
        sizes = find_architecture(self.model).sizes
        known = [field.name for field in fields(sizes)]
        if unknown := sorted(self.network.keys() - known):
            raise InputError(f"unknown key network.{unknown[0]}; use {', '.join(known)}")
        try:
            msgspec.convert(self.network, sizes)
        except msgspec.ValidationError as error:
            raise InputError(str(error).replace("`$", "`$.network")) from error

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def input_side(self, scale: int) -> int:
        size = self.patches.size
        return size if self.patches.size_is == "input" else max(1, size // scale)

    def with_sensor(self, sensor: Sensor) -> "Recipe":
        """This recipe, with inputs made only as `sensor` makes them."""
        odds: dict[str, Any] = {name: float(name == sensor.kernel) for name in SAMPLINGS}
        only = Degradation(**odds, sigma=(sensor.sigma, sensor.sigma), noise=sensor.noise)
        return replace(self, degradation=only)

    def continuing(self, spec: ModelSpec, network: Network) -> "Recipe":
        """This recipe, for fine-tuning a network that already has its sizes and bands."""
        sizes = msgspec.to_builtins(network.sizes)
        for key, value in self.network.items():
            if sizes[key] != value:
                raise InputError(
                    f"the recipe has network.{key} = {value}, but the model to start from has "
                    f"{sizes[key]}: use recipe finetune, or one that extends it"
                )
        if not spec.uses_key_bands:
            bands, patches = Bands(0, 0, spec.survey_side), replace(self.patches, band_mixing=0)
            return replace(self, network=sizes, bands=bands, patches=patches)
        per_patch = self.bands.per_patch
        if per_patch > spec.bands or not network.accepts(per_patch):
            per_patch = 0
        return replace(self, network=sizes, bands=Bands(spec.bands, per_patch, spec.survey_side))


def _bundled() -> dict[str, str]:
    folder = files("hsr_train") / "recipes"
    return {item.name.removesuffix(".toml"): item.read_text() for item in folder.iterdir()}


def _tables(name: str, model: str, *, may_be_file: bool = True) -> dict[str, Any]:
    """A recipe's tables, laid over those of the recipe that it `extends`."""
    bundled = _bundled()
    if may_be_file and name.lower().endswith(".toml"):
        text = Path(name).read_text(encoding="utf-8-sig")
    elif (known := bundled.get(f"{model}-{name}", bundled.get(name))) is not None:
        text = known
    else:
        own = [n.removeprefix(f"{model}-") for n in bundled if n.startswith(model)]
        names = sorted([*own, "finetune"])
        raise InputError(f"{model} has no recipe {name!r}: use {', '.join(names)} or a .toml file")
    tables: dict[str, Any] = msgspec.toml.decode(text)
    if "extends" not in tables:
        return tables
    merged = _tables(str(tables.pop("extends")), model, may_be_file=False)
    for key, table in tables.items():
        base = merged.get(key, {})
        if key == "schedule" and isinstance(table, dict) and table.keys() & {"steps", "epochs"}:
            base = {k: v for k, v in base.items() if k not in ("steps", "epochs")}
        merged[key] = base | table if isinstance(table, dict) else table
    return merged


def load_recipe(name: str, model: str) -> Recipe:
    """The bundled recipe `name` for the network `model`, or the TOML file of that name."""
    find_architecture(model)
    try:
        tables = _tables(name, model)
        if "model" in tables:
            raise InputError("a recipe does not name its model: pass --model")
        return msgspec.convert(tables | {"model": model}, Recipe)
    except (InputError, OSError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"recipe {name}: {str(error).replace('`$.', '`')}") from error
