"""Building project sections from the layers chosen in a dialog."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Iterable, Sequence

from qgis.core import QgsFeatureSource, QgsProcessingException, QgsRasterLayer, QgsVectorLayer

from ..forms.job import Job
from ..forms.layer_files import (
    LayerFile,
    compute_bounds_in_degrees,
    resolve_raster_file,
    resolve_records_file,
)
from ..running.command import run_inspect
from .sections import ProjectSection, read_sections, to_identifier

SPECIES = "{species}"
YEARLY_BAND_SUFFIX = re.compile(r" \(year \d{4}\)$")


def build_grid_keys(job: Job) -> dict[str, Any] | None:
    """The [grid] section that the dialog asks for, if any."""
    where = job.require_at_most_one("REGION", "EXTENT", "LIKE")
    if where == "LIKE":
        return _build_template_keys(job, job["LIKE"])
    cells = job.get_values("RESOLUTION", "CRS")
    if where == "REGION":
        return {"region": job["REGION"].path, **job["REGION"].keys, **cells}
    return {"bounds": job["EXTENT"], **cells} if where else None


def _build_template_keys(job: Job, template: LayerFile) -> dict[str, Any]:
    for name in job.get_values("RESOLUTION", "CRS"):
        raise QgsProcessingException(
            f"The cells are those of '{template.name}', so leave "
            f"{job.format_label(name.upper())} blank, "
            "or give a region or an extent."
        )
    if "nodata" in template.keys:
        job.feedback.pushWarning(
            f"The grid keeps the cells of '{template.name}' that are no-data only in QGIS. To "
            "leave them out, save it as a GeoTIFF (Export > Save As), and use that."
        )
    keys = {key: value for key, value in template.keys.items() if key == "variable"}
    return {"like": template.require_path("variable", "nodata"), **keys}


def build_grid_and_covariates(job: Job) -> list[ProjectSection]:
    """With no grid given, it is that of aligned covariates, or else covers the first raster."""
    layers = job["COVARIATES"]
    rasters = {
        layer.id(): resolve_raster_file(layer)
        for layer in layers
        if isinstance(layer, QgsRasterLayer)
    }
    # Only GeoTIFFs are looked into: another format's bands are rarely named, and never ours.
    stacks = [str(file.path) for file in rasters.values() if file.path.suffix in (".tif", ".tiff")]
    bands = run_inspect(["bands", *stacks], job.feedback) if stacks else {}
    sections = []
    for layer in layers:
        if file := rasters.get(layer.id()):
            sections += _build_band_sections(file, bands.get(str(file.path)))
        elif not (defined := read_sections(layer, "covariate")):
            raise QgsProcessingException(
                f"'{layer.name()}' is not a raster. Use 'Define covariate' to say what to measure "
                "of it, and choose the table that this makes."
            )
        else:
            sections += defined
    _check_unique_names(sections)

    grid = build_grid_keys(job)
    aligned = [file for file in rasters.values() if bands.get(str(file.path), {}).get("ours")]
    if grid is None and aligned and not job.get_values("RESOLUTION", "CRS"):
        grid = _build_template_keys(job, aligned[0])
    elif grid is None and (first := _find_first_raster(layers, sections)):
        job.feedback.pushInfo(f"No region is given, so the grid covers '{first.name()}'.")
        bounds = compute_bounds_in_degrees(first.extent(), first.crs(), job.context)
        grid = {"bounds": bounds, **job.get_values("RESOLUTION", "CRS")}
    if grid is None and any("raster" in section.keys for section in sections):
        raise QgsProcessingException(
            f"No raster states its CRS to QGIS, so the grid cannot cover one. Fill in "
            f"{job.format_label('REGION')} or {job.format_label('EXTENT')}, or assign the "
            "raster's CRS and "
            "choose it directly."
        )
    if grid is None:
        job.require_exactly_one("REGION", "EXTENT", "LIKE")
    return [ProjectSection("grid", "", grid or {}), *sections]


def _find_first_raster(
    layers: Sequence[Any], sections: Sequence[ProjectSection]
) -> QgsRasterLayer | None:
    rasters = [layer for layer in layers if isinstance(layer, QgsRasterLayer)] or [
        QgsRasterLayer(str(section.keys["raster"]), section.name)
        for section in sections
        if "raster" in section.keys and "crs" not in section.keys
    ]
    return next((raster for raster in rasters if raster.crs().isValid()), None)


def _build_band_sections(file: LayerFile, bands: dict[str, Any] | None) -> list[ProjectSection]:
    """A covariate for each named band of a stack. Any other raster is one, named as its layer."""
    keys = {"raster": file.path, **file.keys}
    if not bands or not all(bands["names"]) or not (bands["ours"] or len(bands["names"]) > 1):
        return [ProjectSection("covariates", to_identifier(file.name), keys)]
    sections = []
    # The bands of a yearly layer are one covariate.
    patterns = [YEARLY_BAND_SUFFIX.sub(" (year {year})", name) for name in bands["names"]]
    for band, classes in dict(zip(patterns, bands["classes"])).items():
        name = band.replace(" (year {year})", "")
        derive = {"derive": "majority" if classes else "mean"} if bands["ours"] else {}
        sections.append(
            ProjectSection("covariates", to_identifier(name), {**keys, "band": band, **derive})
        )
    return sections


def build_sources_and_species(job: Job) -> tuple[list[ProjectSection], list[str]]:
    """With no species typed, they are those that the sources were defined for."""
    definitions = [(layer, read_sections(layer, "source")) for layer in job["SOURCES"]]
    defined_for = [
        name
        for _, sections in definitions
        for section in sections
        for name in section.keys.pop("species", [])
    ]
    species = list(dict.fromkeys(job["SPECIES"] or defined_for))
    if not species:
        raise QgsProcessingException(f"Fill in {job.format_label('SPECIES')}.")
    sources = []
    for layer, sections in definitions:
        sources += sections or [_build_default_source(job, layer, species)]
    _check_unique_names(sources)
    return [_select_species(section, species) for section in sources], species


def _build_default_source(
    job: Job, layer: QgsVectorLayer, species: Sequence[str]
) -> ProjectSection:
    fields = [name for name in species if layer.fields().lookupField(name) >= 0]
    if not fields:
        raise QgsProcessingException(
            f"'{layer.name()}' has no field called {' or '.join(map(repr, species))}. Use 'Define "
            "source' to say which fields hold the results, and choose the table that this makes."
        )
    check_has_absences(layer, fields)
    job.feedback.pushWarning(
        f"'{layer.name()}' is used as it is: each row is a site of its own, and every survey is "
        "as likely to detect the species. 'Define source' adds effort and repeat visits."
    )
    file = resolve_records_file(layer, job)
    return ProjectSection(
        "sources", to_identifier(file.name), {"path": file.path, **file.keys, "counts": SPECIES}
    )


def check_has_absences(source: QgsFeatureSource, fields: Iterable[str]) -> None:
    """Taken for surveys, such records would say that the species is found wherever one looks."""

    def has_only_detections(name: str) -> bool:
        values = source.uniqueValues(source.fields().lookupField(name), 2)
        return bool(values) and {str(value).casefold() for value in values} <= {"1", "1.0", "true"}

    if (fields := list(fields)) and all(map(has_only_detections, fields)):
        raise QgsProcessingException(
            f"Every record of '{source.sourceName()}' is a detection, so it does not show where "
            "the species was sought and not found. In 'Define source', choose 'Presences only'."
        )


def _select_species(source: ProjectSection, species: Sequence[str]) -> ProjectSection:
    """Fields that were chosen for one species must never be read as another's."""
    names = {k: v for k, v in source.keys.get("names", {}).items() if k in species}
    results = source.keys.get("detections") or source.keys.get("counts") or SPECIES
    if source.keys.get("names") and not names and SPECIES not in str(results):
        raise QgsProcessingException(
            f"The source '{source.name}' holds {', '.join(source.keys['names'])}, which is not "
            f"among the species to fit ({', '.join(species)}). Check the spelling, or leave it out."
        )
    keys = {key: value for key, value in source.keys.items() if key != "names"}
    return replace(source, keys={**keys, "names": names} if names else keys)


def build_submodels(job: Job) -> list[ProjectSection]:
    sections = []
    for layer in job["SUBMODELS"]:
        if isinstance(layer, QgsRasterLayer):
            file = resolve_raster_file(layer)
            keys = {"probability": file.path, **file.keys}
            sections.append(ProjectSection("submodels", to_identifier(file.name), keys))
        elif not (defined := read_sections(layer, "sub-model")):
            raise QgsProcessingException(
                f"'{layer.name()}' is not a raster of probabilities. For an experiment, use "
                "'Define sub-model', and choose the table that this makes."
            )
        else:
            sections += defined
    _check_unique_names(sections)
    return sections


def _check_unique_names(sections: Sequence[ProjectSection]) -> None:
    seen = set()
    for section in sections:
        if (section.parent, section.name) in seen:
            raise QgsProcessingException(
                f"Two {section.kind}s are called '{section.name}'. Rename one, or leave it out."
            )
        seen.add((section.parent, section.name))


def check_shadowed_fields(
    sources: Sequence[ProjectSection], layers: Sequence[ProjectSection]
) -> None:
    """In a project a covariate comes before a field, so a raster 'distance' would become effort."""
    covariates = {section.name for section in layers if section.parent == "covariates"}
    for source in sources:
        fields = source.keys.pop("fields", []) + source.keys.get("effort", [])
        for name in covariates.intersection(fields):
            raise QgsProcessingException(
                f"'{name}' is both a covariate and a field on which detection depends in the "
                f"source '{source.name}'. Rename the covariate."
            )
