"""All the planning files of a run's species."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.covariates.io import read_stack
from isdm_gis.fit.fit import Fit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.planning import exports
from isdm_gis.planning.polygons import make_class_rules, make_graduated_rules, write_polygons
from isdm_gis.planning.population import warn_of_missing_population
from isdm_gis.planning.reliability import UNRELIABLE
from isdm_gis.planning.results import CHANGE_CLASSES, CLASS_COLOURS, RANGE_CLASSES, SpeciesResults
from isdm_gis.planning.richness import JointRichness
from isdm_gis.planning.settings import PlanningSettings
from isdm_gis.planning.species import SpeciesPlan, compute_species_plan
from isdm_gis.planning.units import PlanningArea
from isdm_gis.storage.atomic import to_directory_name
from isdm_gis.storage.layout import PlanLayout, RangeLayout
from isdm_gis.storage.styles import MAGMA, Style, write_class_style
from isdm_gis.storage.tables import make_unique_name, write_csv

# A GeoPackage holds 2,000 columns, so with more species than this only units.csv has them all.
MAX_SPECIES_IN_LAYER = 200
LAYER_COLUMNS = (
    *("occupancy", "occupancy_lower", "occupancy_upper"),
    *("occupied_km2", "occupied_km2_lower", "occupied_km2_upper"),
    *("occupied_share", "occupied_share_lower", "occupied_share_upper"),
    *("abundance", "population", "population_lower", "population_upper", "population_share"),
    *("abundance_scale", "trend", "decline_probability", "extrapolated_share", "verdict"),
)


@dataclass
class PlanWriter:
    """Writes species by species, so that only one species' maps are in memory at a time.

    `verdicts` is by species and then by scenario, where the present is "".
    """

    layout: PlanLayout
    planning_area: PlanningArea
    settings: PlanningSettings
    verdicts: Mapping[str, Mapping[str, str]]
    names: dict[str, str] = field(default_factory=dict)
    totals: list[dict] = field(default_factory=list)
    unit_tables: list[pd.DataFrame] = field(default_factory=list)
    present: dict[str, pd.DataFrame] = field(default_factory=dict)
    amounts: dict[str, np.ndarray] = field(default_factory=dict)
    features: list[dict[str, str]] = field(default_factory=list)
    sums_over_species: dict[str, np.ndarray] = field(default_factory=dict)
    joint_unit_richness: dict[str, np.ndarray] = field(default_factory=dict)
    exported: np.ndarray | bool = False

    def write(self, species: Sequence[SpeciesResults]) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """Returns the tables of species.csv and units.csv."""
        self.names = exports.make_ascii_names(results.name for results in species)
        with track_progress("Planning", len(species)) as progress:
            for results in species:
                with add_error_context(results.name):
                    for scenario, fit, plan in self._compute_plans(results):
                        self._add_plan(results.name, scenario, fit, plan)
                progress.advance()
        self._warn_of_limitations()
        self._write_sums_over_species([s.fit for s in species if self._is_included(s.name)])
        totals, units = pd.DataFrame(self.totals), None
        write_csv(totals, self.layout.species_table)
        if self.unit_tables:
            units = pd.concat(self.unit_tables, ignore_index=True)
            write_csv(
                units.astype(dict.fromkeys(_list_float_columns(units), "float32")),
                self.layout.unit_table,
            )
            self._write_units()
        if self.features and "zonation" in self.settings.selected_exports:
            exports.write_zonation_settings(
                self.layout.zonation,
                pd.DataFrame(self.features),
                replace(self.planning_area.grid, mask=np.asarray(self.exported)),
                self.planning_area.protected.fraction if self.planning_area.protected else None,
            )
        return totals, units

    def _is_included(self, species: str, scenario: str = "") -> bool:
        overrides = map(to_directory_name, self.settings.include_unreliable)
        return (
            self.verdicts[species][scenario] != UNRELIABLE
            or to_directory_name(species) in overrides
        )

    def _list_relative_species(self) -> list[str]:
        return sorted({r["species"] for r in self.totals if r["occupancy_scale"] == "relative"})

    def _warn_of_limitations(self) -> None:
        if relative := self._list_relative_species():
            emit_notice(
                f"Occupancy is relative for {', '.join(relative)}. Their amounts are shares of "
                "their totals, and their thresholds and part in richness only rank places."
            )
        scenario = self.settings.scenario or ""
        for species in self.names:
            if self.verdicts[species][scenario] != UNRELIABLE:
                continue
            subject = f"{species}, scenario '{scenario}'," if scenario else species
            outputs = "richness and the exports"
            if self.verdicts[species][""] != UNRELIABLE:
                outputs = "the exports"
            consequence = (
                f"but include_unreliable keeps it in {outputs}."
                if self._is_included(species, scenario)
                else f"so it is left out of {outputs}. To keep it, name it in "
                "planning.include_unreliable or with isdm plan --include-unreliable."
            )
            emit_notice(f"{subject} has the verdict '{UNRELIABLE}', {consequence}")

    def _compute_plans(self, results: SpeciesResults) -> Iterator[tuple[str, Fit, SpeciesPlan]]:
        """The present, whose scenario is "", and then each scenario at the same threshold."""
        stack, detection = results.fit.covariates(), self.settings.survey_detection
        grid, common = Grid.from_dataset(stack), self.planning_area.grid
        if (grid.crs, grid.transform, grid.shape) != (common.crs, common.transform, common.shape):
            raise InputError(
                f"its grid, {grid}, is not the other species', {common}. Plan them apart, with "
                "isdm plan --species."
            )
        amount = self.settings.amount
        warn_of_missing_population(results.fit)
        plan = compute_species_plan(
            self.planning_area, results.fit, stack, None, self.settings.threshold, detection, amount
        )
        yield "", results.fit, plan
        for name, layout in results.scenarios.items():
            if not results.is_mapped(name):
                emit_notice(
                    f"{results.name}: the scenario '{name}' was not mapped, so it is left out."
                )
                continue
            with add_error_context(f"scenario '{name}'"):
                fit, future = results.load_scenario_fit(name), read_stack(layout.covariates)
                plan = compute_species_plan(
                    self.planning_area, fit, future, stack, plan.threshold, detection, amount
                )
            yield name, fit, plan

    def _add_plan(self, species: str, scenario: str, fit: Fit, plan: SpeciesPlan) -> None:
        verdict = self.verdicts[species][scenario]
        _write_maps(
            plan, self.planning_area.grid, self.layout.get_ranges(species, scenario), verdict
        )
        scales = {f"{name}_scale": fit.metadata.scale for name in fit.metadata.quantities}
        labels = {"species": species, "scenario": scenario, **scales, "verdict": verdict}
        submodels = ", ".join(fit.metadata.submodels)
        self.totals.append(
            labels
            | {"included": self._is_included(species, scenario)}
            | {"submodels": submodels, "threshold": plan.threshold}
            | plan.totals
        )
        if plan.units is not None and self.planning_area.attributes is not None:
            identifiers = self.planning_area.attributes.filter(["unit", "name"])
            self.unit_tables.append(pd.concat([identifiers.assign(**labels), plan.units], axis=1))
            if not scenario:
                self.present[species] = plan.units.assign(verdict=verdict, **scales)
        if not scenario:
            layers = {"survey_priority": plan.maps.survey_priority}
            if self._is_included(species):
                layers |= {"richness": plan.maps.occupancy, "variance": plan.maps.occupancy_sd**2}
            for name, layer in layers.items():
                self.sums_over_species[name] = (
                    self.sums_over_species.get(name, 0) + layer.to_numpy()
                )
        if scenario == (self.settings.scenario or "") and self._is_included(species, scenario):
            self._export(labels, plan)

    def _export(self, labels: dict[str, str], plan: SpeciesPlan) -> None:
        name = self.names[labels["species"]]
        self.features.append({"name": name} | labels)
        if plan.unit_amounts is not None:
            self.amounts[name] = plan.unit_amounts
        if "zonation" in self.settings.selected_exports:
            self.exported = self.exported | ~np.isnan(plan.cell_amounts)
            directory, grid = self.layout.zonation, self.planning_area.grid
            exports.write_zonation_feature(directory, name, grid, plan.cell_amounts, labels)

    def _write_sums_over_species(self, included_fits: Sequence[Fit]) -> None:
        """The variances of species that were fitted apart add. A community's draws are joint."""
        # Surveys help unreliable maps most, so the priority covers every species.
        priority = self.sums_over_species["survey_priority"] / len(self.names)
        layers = {"survey_priority": (priority, list(self.names))}
        if included := list(filter(self._is_included, self.names)):
            layers["richness"] = self.sums_over_species["richness"], included
            layers["richness_sd"] = np.sqrt(self.sums_over_species["variance"]), included
        if richness := JointRichness.from_fits(included_fits):
            by_cell, self.joint_unit_richness = richness.summarize(self.planning_area.units)
            layers |= {name: (values, included) for name, values in by_cell.items()}
        for name, (values, species) in layers.items():
            relative = [s for s in self._list_relative_species() if s in species]
            scale = f"relative, for {', '.join(relative)}" if relative else "absolute"
            tags = {"species": ", ".join(species), "occupancy_scale": scale}
            if unreliable := [s for s in species if self.verdicts[s][""] == UNRELIABLE]:
                tags["verdict"] = f"{UNRELIABLE}, for {', '.join(unreliable)}"
            _write_layer(self.layout.get_raster(name), self.planning_area.grid, values, tags)

    def _write_units(self) -> None:
        assert self.planning_area.units
        assert self.planning_area.attributes is not None
        frame, attributes, tables = (
            self.planning_area.units.frame,
            self.planning_area.attributes,
            self.present.values(),
        )
        columns = dict(attributes.drop(columns="name", errors="ignore").items())
        columns["covered_share"] = pd.concat([t["covered_share"] for t in tables], axis=1).min(
            axis=1
        )
        if included := {s: table for s, table in self.present.items() if self._is_included(s)}:
            columns["richness"] = sum(table["occupancy"] for table in included.values())
            variances = (table["occupancy_sd"] ** 2 for table in included.values())
            columns["richness_sd"] = np.sqrt(sum(variances))
            columns |= self.joint_unit_richness
            is_relative = not included.keys().isdisjoint(self._list_relative_species())
            columns["richness_scale"] = "relative" if is_relative else "absolute"
        for species in list(self.present)[:MAX_SPECIES_IN_LAYER]:
            table = self.present[species].filter(LAYER_COLUMNS)
            columns |= dict(table.add_prefix(f"{self.names[species]}_").items())
        taken = {name.lower() for name in [*columns, "geometry"]}
        user_fields = frame.drop(columns=frame.geometry.name)
        columns |= {
            make_unique_name(str(name), taken): values for name, values in user_fields.items()
        }
        shapes = frame.geometry.rename("geometry")
        rules = make_graduated_rules("richness", columns["richness"].to_numpy()) if included else []
        write_polygons(gpd.GeoDataFrame(columns, geometry=shapes), self.layout.unit_layer, rules)

        if not self.features:
            return
        amounts, features = pd.DataFrame(self.amounts), pd.DataFrame(self.features)
        problem = exports.Problem(shapes, attributes, amounts, features, self.settings.target)
        if "marxan" in self.settings.selected_exports:
            problem.write_marxan(self.layout.marxan)
        if "prioritizr" in self.settings.selected_exports:
            problem.write_prioritizr(self.layout.prioritizr)


def _list_float_columns(table: pd.DataFrame) -> pd.Index:
    return table.select_dtypes("float").columns.drop("name", errors="ignore")


def _write_maps(plan: SpeciesPlan, grid: Grid, layout: RangeLayout, verdict: str) -> None:
    layout.root.mkdir(parents=True, exist_ok=True)
    tags = {str(key): str(value) for key, value in plan.maps.attrs.items()} | {"verdict": verdict}
    layers = {str(name): layer.to_numpy() for name, layer in plan.maps.items()}
    exceedance = {"exceedance": layers["exceedance"]}
    write_raster(layout.exceedance, grid, exceedance, tags=tags, style=Style.sequential(0, 1))
    labels = {"species": tags["species"], "threshold": plan.threshold}
    labels |= {key: tags[key] for key in ("occupancy_scale", "verdict")}
    write_polygons(plan.range.assign(**labels), layout.range, make_class_rules([*RANGE_CLASSES]))
    if plan.range_change is None:
        _write_layer(layout.survey_priority, grid, layers["survey_priority"], tags)
        return
    changes, path = CHANGE_CLASSES[1:], layout.range_change
    tags["classes"] = ", ".join(f"{code} {name}" for code, name in enumerate(CHANGE_CLASSES))
    write_raster(path, grid, {name: layers[name] for name in ("range_change", *changes)}, tags=tags)
    write_class_style(path, {name: CLASS_COLOURS[name] for name in CHANGE_CLASSES})
    polygons = plan.range_change.assign(**labels)
    write_polygons(polygons, layout.range_change_areas, make_class_rules(changes))


def _write_layer(path: Path, grid: Grid, values: np.ndarray, tags: dict[str, str]) -> None:
    maximum = float(f"{np.nanmax(values, initial=0):.2g}")
    style = (
        Style.sequential(0, maximum)
        if path.stem in ("richness", "richness_lower", "richness_upper")
        else Style.sequential(0, maximum, MAGMA)
    )
    write_raster(path, grid, {path.stem: values}, tags=tags, style=style)
