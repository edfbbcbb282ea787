"""What every tool shares."""

from __future__ import annotations

from typing import Any, ClassVar, Sequence

from qgis.core import (
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
)
from qgis.PyQt.QtGui import QIcon

from ..forms.inputs import Crs, Extent, Features, Flag, Kind, Raster, Text
from ..forms.job import Input, Job

# Numbered, since the toolbox sorts by name.
GROUPS = {
    "start": "1 Start here",
    "prepare": "2 Prepare surveys and rasters",
    "define": "3 Define the pieces of a model",
    "fit": "4 Fit and check",
    "use": "5 Use the results",
}
OVERWRITE = Flag(
    "OVERWRITE",
    "Also replace files that isdm did not write (--overwrite)",
    "Earlier results are always replaced. Other files, and results that were edited since, are "
    "safe unless this is ticked.",
    advanced=True,
)
LOAD = Flag("LOAD", "Add the results to the map", default=True)
GRID = (
    Features(
        "REGION",
        "Region to map",
        "Polygons, such as a state or a park.",
        kind=Kind.TypeVectorPolygon,
    ),
    Text(
        "RESOLUTION",
        "Cell size (1km if blank)",
        "With its unit: 250m, 5km, 0.5deg or 30arcsec.",
    ),
    Extent("EXTENT", "Or an extent to map"),
    Raster("LIKE", "Or a raster whose cells to use", "Such as the result of 'Make grid'."),
    Crs(
        "CRS",
        "CRS of the grid",
        "If blank: an equal-area one centred on the region, or degrees for a cell size in degrees.",
        advanced=True,
    ),
)


class Algorithm(QgsProcessingAlgorithm):
    """A subclass lists its `form` and implements `execute`. Its docstring is the help, in HTML."""

    key: ClassVar[str]
    title: ClassVar[str]
    section: ClassVar[str]
    form: ClassVar[Sequence[Input]]
    # Further results, each with its QgsProcessingOutput class, name and label.
    results: ClassVar[Sequence[tuple[type, str, str]]] = ()

    def execute(self, job: Job) -> dict[str, Any]:
        raise NotImplementedError

    def name(self) -> str:
        return self.key

    def displayName(self) -> str:
        return self.title

    def groupId(self) -> str:
        return self.section

    def group(self) -> str:
        return GROUPS[self.section]

    def tags(self) -> list[str]:
        return ["isdm", "sdm", "species", "distribution", "occupancy"]

    def icon(self) -> QIcon:
        return self.provider().icon() if self.provider() else super().icon()

    def shortHelpString(self) -> str:
        # The dialog makes a paragraph of each line.
        return "\n".join(" ".join(text.split()) for text in (self.__doc__ or "").split("\n\n"))

    def createInstance(self) -> Algorithm:
        return type(self)()

    def initAlgorithm(self, config: Any = None) -> None:
        for parameter in self.form:
            self.addParameter(parameter.build_definition())
        for kind, name, label in self.results:
            self.addOutput(kind(name, label))

    def processAlgorithm(
        self,
        parameters: dict[str, Any],
        context: QgsProcessingContext,
        feedback: QgsProcessingFeedback,
    ) -> dict[str, Any]:
        form = {parameter.name: parameter for parameter in self.form}
        try:
            return self.execute(Job(self, form, parameters, context, feedback))
        except OSError as error:
            raise QgsProcessingException(
                f"Cannot use {error.filename or 'a file'}: {error.strerror or error}. Close any "
                "program that has it open, or choose another place."
            ) from None
