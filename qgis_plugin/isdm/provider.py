"""The plugin, and the Processing provider that it registers."""

from __future__ import annotations

from qgis.core import QgsApplication, QgsProcessingProvider
from qgis.PyQt.QtGui import QIcon

from .algorithms import ALGORITHMS
from .running.command import PLUGIN_DIRECTORY, read_plugin_version

ICON = str(PLUGIN_DIRECTORY / "icon.svg")


class Provider(QgsProcessingProvider):
    def id(self) -> str:
        return "isdm"

    def name(self) -> str:
        return "Species distribution models (isdm)"

    def icon(self) -> QIcon:
        return QIcon(ICON)

    def svgIconPath(self) -> str:
        return ICON

    def versionInfo(self) -> str:
        return read_plugin_version()

    def supportedOutputRasterLayerExtensions(self) -> list[str]:
        return ["tif"]

    def supportedOutputRasterLayerFormatAndExtensions(self) -> list[tuple[str, str]]:
        return [("GTiff", "tif")]  # what QGIS 4 asks instead

    def supportedOutputVectorLayerExtensions(self) -> list[str]:
        return ["gpkg", "csv", "parquet"]

    def supportedOutputTableExtensions(self) -> list[str]:
        return ["gpkg", "csv"]

    def loadAlgorithms(self) -> None:
        for algorithm in ALGORITHMS:
            self.addAlgorithm(algorithm())


class Plugin:
    def __init__(self) -> None:
        self.provider: Provider | None = None

    def initProcessing(self) -> None:
        if self.provider is None:
            self.provider = Provider()
            QgsApplication.processingRegistry().addProvider(self.provider)

    def initGui(self) -> None:
        self.initProcessing()

    def unload(self) -> None:
        QgsApplication.processingRegistry().removeProvider(self.provider)
        self.provider = None
