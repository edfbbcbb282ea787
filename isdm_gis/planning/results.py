"""Reading an output directory: each species' results, and the plan that was made from them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.fit.fit import Fit, load_fit
from isdm_gis.planning.reliability import MapUncertainty
from isdm_gis.planning.summary import RunSummary
from isdm_gis.storage.atomic import (
    compute_checksum,
    remove_files,
    to_directory_name,
    translate_write_errors,
)
from isdm_gis.storage.cache import get_or_compute
from isdm_gis.storage.layout import ModelLayout, OutputLayout, PlanLayout

# The minimum probability that occupancy exceeds the threshold, from the outermost class inwards.
RANGE_CLASSES = {"possible": 0.05, "likely": 0.5, "core": 0.95}
# Indexed by 2 × (in the scenario's range) + (in the present range).
CHANGE_CLASSES = ("absent", "loss", "gain", "stable")
# Cynthia Brewer's Greens, and Okabe and Ito's colours; both suit every kind of colour vision.
CLASS_COLOURS = {
    "core": "#00441b",
    "likely": "#41ab5d",
    "possible": "#c7e9c0",
    "absent": "#eeeeee",
    "loss": "#d55e00",
    "gain": "#56b4e9",
    "stable": "#00664a",
}


@dataclass(frozen=True)
class SpeciesResults:
    layout: ModelLayout
    summary: RunSummary

    @classmethod
    def open(cls, layout: ModelLayout) -> Self:
        return cls(layout, _read_json(layout.summary, RunSummary.model_validate))

    @property
    def name(self) -> str:
        return self.summary.species

    @cached_property
    def fit(self) -> Fit:
        return load_fit(self.layout.fit)

    @cached_property
    def map_uncertainty(self) -> MapUncertainty:
        return self.summary.map_uncertainty or get_or_compute(
            "map uncertainty", self.compute_hash(), lambda: MapUncertainty.from_fit(self.fit)
        )

    @property
    def scenarios(self) -> dict[str, ModelLayout]:
        return {name: self.layout.get_scenario(name) for name in self.summary.scenarios}

    def is_mapped(self, scenario: str) -> bool:
        return self.summary.scenarios[scenario].cells is not None

    def compute_hash(self) -> str:
        """Hash the fits and covariates that a plan is made from."""
        layouts = self.layout, *self.scenarios.values()
        files = filter(Path.is_file, (f for each in layouts for f in (each.fit, each.covariates)))
        return sha256("".join(map(compute_checksum, files)).encode()).hexdigest()

    def load_scenario_fit(self, scenario: str) -> Fit:
        """A scenario with sub-models has its own fit."""
        path = self.scenarios[scenario].fit
        has_own_fit = self.summary.scenarios[scenario].has_own_fit or path.is_file()
        return load_fit(path) if has_own_fit else self.fit


def open_species_results(results: Path, requested: Iterable[str] = ()) -> list[SpeciesResults]:
    """Open the `requested` species in that order, or else all of them."""
    if ModelLayout(results).fit.is_file():
        raise InputError(f"{results} is one species' directory. Give the run's, which holds it.")
    by_directory: dict[str, SpeciesResults] = {}
    for file in sorted(results.glob(f"[!.]*/{ModelLayout.summary}")):
        if (layout := ModelLayout(file.parent)).fit.is_file():
            species = SpeciesResults.open(layout)
            first = by_directory.setdefault(to_directory_name(species.name), species)
            if first is not species:
                raise InputError(
                    f"{first.layout.root} and {layout.root} both hold {first.name}. Move the copy "
                    "away."
                )
    if not by_directory:
        raise InputError(
            f"{results} holds no species' results. Give the output directory of isdm run or "
            "isdm fit."
        )
    for name in requested:
        if to_directory_name(name) not in by_directory:
            hint = suggest_names(name, [species.name for species in by_directory.values()])
            raise InputError(f"{results} has no results for '{name}'. {hint}")
    selected = dict.fromkeys(map(to_directory_name, requested)) or by_directory
    return [by_directory[name] for name in selected]


class PlanRecord(BaseModel):
    """plan.json. `fits` has each species' hash, and `files` each relative path's checksum."""

    software: str
    key: str
    settings: dict[str, Any]
    fits: dict[str, str]
    totals: list[dict[str, Any]]
    notices: list[str]
    files: dict[str, str]


@dataclass(frozen=True)
class StoredPlan:
    layout: PlanLayout
    record: PlanRecord

    @classmethod
    def open(cls, layout: PlanLayout) -> Self:
        return cls(layout, _read_json(layout.record, PlanRecord.model_validate))

    @classmethod
    def find(cls, layout: PlanLayout) -> Self | None:
        """Return None if there is no valid plan.json."""
        with suppress(InputError):
            return cls.open(layout)
        return None

    def was_made_from(self, species: SpeciesResults) -> bool:
        return self.record.fits.get(species.name) == species.compute_hash()

    def get_totals(self, species: str) -> dict[str, dict[str, Any]]:
        """Return the rows of species.csv by scenario, where the present is ""."""
        return {row["scenario"]: row for row in self.record.totals if row["species"] == species}

    def list_unmodified_files(self) -> Iterator[Path]:
        for name, checksum in self.record.files.items():
            path = self.layout.root / name
            is_inside = path.resolve().is_relative_to(self.layout.root.resolve())
            if is_inside and path.is_file() and compute_checksum(path) == checksum:
                yield path

    def remove(self) -> None:
        """Files that a user added or edited stay."""
        with translate_write_errors(self.layout.root):
            files = [*self.list_unmodified_files(), self.layout.record]
            remove_files(files, self.layout.root.parent)


def remove_outdated_plan(layout: OutputLayout, *, quietly: bool) -> None:
    """Remove the plan if a fit that it was made from has been replaced."""
    if not (plan := StoredPlan.find(layout.plan)):
        return
    hashes = {}
    with suppress(InputError):
        hashes = {s.name: s.compute_hash() for s in open_species_results(layout.root)}
    if not plan.record.fits.items() <= hashes.items():
        plan.remove()
        if not quietly:
            emit_notice(
                f"The plan in {layout.planning} was made from earlier fits, and has been removed."
            )


def _read_json[Content](path: Path, validate: Callable[[Any], Content]) -> Content:
    try:
        return validate(json.loads(path.read_bytes()))
    except OSError, ValueError:
        raise InputError(
            f"{path} is not a file that isdm wrote, or it is damaged. Run it again."
        ) from None
