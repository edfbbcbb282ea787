"""fit.nc: NetCDF with the draws in a `posterior` group, as ArviZ reads it."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import h5netcdf
import h5py
import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.fit.migrations import migrate_metadata
from isdm_gis.model.prediction import Levels
from isdm_gis.model.terms.lattice import draw_prior_levels
from isdm_gis.storage.atomic import get_recorded_checksum

FORMAT_VERSION = 2
VERSION_KEY, METADATA_KEY = "isdm_format_version", "isdm_description"
CHECKSUM_KEY = "isdm_checksum"
MAX_PLAUSIBLE_DRAW = 1e30
MAX_STORED_VALUES = 6_000_000  # of one term; about 4 MB once compressed
CODES_PER_SD = 8


@dataclass(frozen=True)
class Draws:
    """The draws of one part of the model, as (chain, draw, term)."""

    part: str
    terms: tuple[str, ...]
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class FitData:
    """A fit's arrays. `draws` is by NetCDF variable. Format 1 has no `is_divergent`."""

    draws: dict[str, Draws]
    levels: tuple[StoredLevels, ...] = ()
    is_divergent: np.ndarray | None = None


def write_fit(path: Path, metadata: FitMetadata, data: FitData) -> None:
    """Users' names go only into values and attributes."""
    draws = data.draws
    # Through memory, as HDF5 crashes on a full disk.
    with h5netcdf.File(content := io.BytesIO(), "w") as file:
        file.attrs[VERSION_KEY] = FORMAT_VERSION
        file.attrs[METADATA_KEY] = metadata_json = metadata.model_dump_json()
        file.attrs[CHECKSUM_KEY] = _compute_checksum(metadata_json, data)
        group = file.create_group("posterior")

        def add_axis(name: str, labels: np.ndarray) -> None:
            group.dimensions[name] = len(labels)
            group.create_variable(name, (name,), labels.dtype, labels)

        for axis, length in zip(
            ("chain", "draw"), draws[metadata.state].values.shape, strict=False
        ):
            add_axis(axis, np.arange(length))
        for name, part in draws.items():
            add_axis(f"{name}_term", np.array(part.terms, h5py.string_dtype()))
            axes = "chain", "draw", f"{name}_term"
            group.create_variable(name, axes, data=part.values).attrs["part"] = part.part
        if data.is_divergent is not None:
            group = file.create_group("sample_stats")
            for axis, length in zip(("chain", "draw"), data.is_divergent.shape, strict=True):
                add_axis(axis, np.arange(length))
            flags = data.is_divergent.astype(np.int8)
            group.create_variable("diverging", ("chain", "draw"), data=flags).attrs["dtype"] = (
                "bool"
            )
        for number, levels in enumerate(data.levels, start=1):
            group = file.create_group(f"levels_{number}")
            group.attrs.update(part=levels.part, label=levels.label)
            for name, values in levels.arrays.items():
                lengths = {f"{name}_{axis}": length for axis, length in enumerate(values.shape)}
                group.dimensions.update(lengths)
                group.create_variable(name, tuple(lengths), data=values, compression="gzip")
    path.write_bytes(content.getbuffer())


def read_fit(path: Path) -> tuple[FitMetadata, FitData]:
    if not path.is_file():
        raise InputError(f"there is no file {path}. A fit is the fit.nc in a species' folder.")
    try:
        content = path.read_bytes()
        with h5netcdf.File(io.BytesIO(content), "r", decode_vlen_strings=True) as file:
            if (version := file.attrs[VERSION_KEY]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} is in format {version}, and this isdm reads up to format "
                    f"{FORMAT_VERSION}. Upgrade isdm-gis."
                )
            variables = file["posterior"].variables
            draws = {
                name: Draws(values.attrs["part"], tuple(variables[f"{name}_term"][:]), values[:])
                for name, values in variables.items()
                if values.ndim == 3
            }
            metadata_json, checksum = file.attrs[METADATA_KEY], file.attrs.get(CHECKSUM_KEY)
            level_count = sum(name.startswith("levels") for name in file.groups)
            level_groups = [f"levels_{number + 1}" for number in range(level_count)]
            levels = tuple(
                StoredLevels(**group.attrs, **{n: v[...] for n, v in group.variables.items()})
                for group in map(file.__getitem__, level_groups)
            )
            has_stats = "sample_stats" in file.groups
            data = FitData(
                draws, levels, file["sample_stats/diverging"][:] > 0 if has_stats else None
            )
        metadata = FitMetadata(**migrate_metadata(json.loads(metadata_json), version))
        if checksum is None:
            damage = _find_invalid_draws(metadata, draws) or _find_modification(path, content)
        elif checksum != _compute_checksum(metadata_json, data):
            damage = "its content does not match its checksum"
        else:
            damage = None
    except InputError:
        raise
    except OSError, KeyError, ValueError, TypeError, RuntimeError:  # HDF5 raises each of these
        raise InputError(
            f"{path} is not a fit that isdm wrote, or it is damaged. Give the fit.nc in a "
            "species' folder, or fit again."
        ) from None
    if damage:
        raise InputError(f"{path} is damaged: {damage}. Restore it from a backup, or fit again.")
    return metadata, data


def _compute_checksum(metadata_json: str, data: FitData) -> str:
    digest = hashlib.sha256(metadata_json.encode())
    for name, part in sorted(data.draws.items()):
        digest.update(json.dumps([name, part.part, part.terms, part.values.shape]).encode())
        digest.update(np.ascontiguousarray(part.values, "<f8").tobytes())
    for levels in data.levels:
        for values in levels.arrays.values():
            digest.update(values.tobytes())
    return digest.hexdigest()


def _find_invalid_draws(metadata: FitMetadata, draws: dict[str, Draws]) -> str | None:
    """What can be detected in a file written without a checksum."""
    *sample_shape, term_count = draws["occupancy"].values.shape
    if term_count != (column_count := metadata.predictor.column_count):
        return f"it has {term_count} occupancy terms, and its design has {column_count}"
    for name, part in draws.items():
        if part.values.shape != (*sample_shape, len(part.terms)) or not all(sample_shape):
            return f"the draws of '{name}' have the shape {part.values.shape}"
        if not metadata.convergence.is_met:
            continue  # such draws may have any value, and are never mapped
        if not (np.abs(part.values) < MAX_PLAUSIBLE_DRAW).all():
            return f"the draws of '{name}' have non-finite or out-of-range values"
        # Lost disk blocks read as zeros, and a continuous draw is never exactly 0.
        if np.count_nonzero(part.values == 0) > 1:
            return f"the draws of '{name}' have been overwritten with zeros"
    return None


def _find_modification(path: Path, content: bytes) -> str | None:
    if get_recorded_checksum(path) in (None, hashlib.sha256(content).hexdigest()):
        return None
    return (
        "it differs from the file that isdm wrote at this path (if you replaced that file "
        "deliberately, move this one to another directory)"
    )


@dataclass(frozen=True, eq=False)
class StoredLevels:
    """Each level's posterior `mean` and `sd`, and its draws as int8 multiples of an eighth of that.

    Only the levels `coded`, which the most locations inform, have `codes`. The others are nearly
    independent a posteriori, and are drawn again around their means.
    """

    part: str
    label: str
    keys: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    coded: np.ndarray
    codes: np.ndarray

    @classmethod
    def from_levels(
        cls, part: str, label: str, levels: Levels, location_counts: np.ndarray, min_locations: int
    ) -> Self:
        rows = np.flatnonzero(location_counts >= min_locations)
        values, counts = levels.values[rows], location_counts[rows]
        mean, sd = values.mean(axis=1), values.std(axis=1) + np.float32(1e-20)
        coded = np.argsort(-counts, kind="stable")[: MAX_STORED_VALUES // values.shape[1]]
        coded = np.sort(coded)
        codes = (values[coded] - mean[coded, None]) * (CODES_PER_SD / sd[coded, None])
        codes = codes.round().clip(-127, 127).astype(np.int8)
        return cls(part, label, levels.keys[rows], mean, sd, coded, codes)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, str)}

    def expand(self, term_sd: np.ndarray, salt: str = "") -> Levels:
        """`term_sd` has the draws of the term's own SD."""
        values = draw_prior_levels(self.keys, self.label + salt, len(term_sd))
        values *= term_sd / np.sqrt(np.mean(term_sd**2))
        values[self.coded] = self.codes / np.float32(CODES_PER_SD)
        values *= self.sd[:, None]
        return Levels(self.keys, np.add(values, self.mean[:, None], out=values))
