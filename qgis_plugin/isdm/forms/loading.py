"""Adding results to the QGIS project, named and styled."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterable, Sequence

from qgis.core import (
    QgsDataProvider,
    QgsMapLayer,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingLayerPostProcessorInterface,
    QgsProcessingUtils,
)

from .job import Job

# The maps worth a place in the legend. The others stay in the folder.
TITLES = {
    "occupancy": "{occupancy}",
    "occupancy_sd": "uncertainty (SD)",
    "abundance": "{abundance}",
    "extrapolation": "extrapolation (below 0)",
    "change": "change in {occupancy}",
}


class _Styler(QgsProcessingLayerPostProcessorInterface):
    """Processing does not apply the style that lies beside a file."""

    def __init__(self, visible: bool) -> None:
        super().__init__()
        self.visible = visible

    def postProcessLayer(
        self, layer: QgsMapLayer, context: QgsProcessingContext, feedback: QgsProcessingFeedback
    ) -> None:
        # After a second run, QGIS hands over the layer that still shows the first run's file.
        options = QgsDataProvider.ProviderOptions()
        layer.reload()
        layer.setDataSource(layer.source(), layer.name(), layer.providerType(), options)
        layer.loadDefaultStyle()
        layer.triggerRepaint()
        if node := context.project().layerTreeRoot().findLayer(layer.id()):
            node.setItemVisibilityChecked(self.visible)
            node.setExpanded(self.visible)


# C++ owns these, but without a reference here their Python half would be lost.
_stylers: list[_Styler] = []


def name_output(job: Job, destination: Path | str, name: str, visible: bool = True) -> str:
    """Name and style an output parameter's layer, if the user has asked to load it."""
    destination = str(destination)
    if job.context.willLoadLayerOnCompletion(destination):
        details = job.context.layerToLoadOnCompletionDetails(destination)
        details.name, details.forceName = name, True
        if Path(destination).is_absolute():
            _stylers.append(_Styler(visible))
            details.setPostProcessor(_stylers[-1])
    return destination


def load_layer(job: Job, path: Path, name: str, visible: bool = False) -> str:
    """Load a file from an output folder, if it is there and the parameter LOAD is ticked."""
    if job["LOAD"] and job.context.project() and path.exists():
        hints = QgsProcessingUtils.LayerHint
        hint = hints.Raster if path.suffix == ".tif" else hints.Vector
        details = QgsProcessingContext.LayerDetails(name, job.context.project(), "", hint)
        job.context.addLayerToLoadOnCompletion(str(path), details)
    return name_output(job, path, name, visible)


def read_summary(directory: Path) -> dict[str, Any]:
    file = directory / "summary.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def load_maps(
    job: Job,
    directory: Path,
    summary: dict[str, Any],
    qualifiers: Sequence[str],
    stems: Iterable[str],
    visible: bool = False,
) -> list[str]:
    """Load some of the maps in `directory`, which `qualifiers` name."""
    relative = summary.get("occupancy_scale") == "relative"
    labels = {name: "relative " * relative + name for name in ("occupancy", "abundance")}
    loaded = []
    for stem in stems:
        if (path := directory / f"{stem}.tif").exists():
            title = TITLES[stem].format_map(labels)
            name = ", ".join(
                [": ".join(filter(None, [summary.get("species"), title])), *qualifiers]
            )
            loaded.append(load_layer(job, path, name, visible and stem == "occupancy"))
    return loaded


def load_species(job: Job, directory: Path, visible: bool) -> list[str]:
    """The main maps of a species and of its scenarios. Only its occupancy is ever `visible`."""
    summary, loaded = read_summary(directory), []
    for inner in sorted(path.parent for path in directory.rglob("occupancy.tif")):
        qualifiers = [part for part in inner.relative_to(directory).parts if part != "scenarios"]
        if not any(part.startswith(".") for part in qualifiers):
            stems = ["occupancy"] if "naive" in qualifiers else TITLES
            loaded += load_maps(job, inner, summary, qualifiers, stems, visible and not qualifiers)
    return loaded


def link_report(job: Job, report: Path) -> dict[str, str]:
    """The result REPORT, which QGIS lists in its Results Viewer. From 3.36 the log links it too."""
    if not report.exists():
        return {}
    message = f"Read the report before using the maps: {report}"
    if hasattr(job.feedback, "pushFormattedMessage"):
        link = f'<a href="{report.as_uri()}">Read the report</a> before using the maps.'
        job.feedback.pushFormattedMessage(link, message)
    else:
        job.feedback.pushInfo(message)
    return {"REPORT": str(report)}
