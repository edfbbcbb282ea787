"""Runs in QGIS's own Python, and evaluates what the tests send it: one JSON line each way."""

import json
import os
import sys
import traceback
from contextlib import suppress

import qgis.core
import qgis.utils
from qgis.core import (
    QgsApplication,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProject,
    QgsRasterLayer,
    QgsVectorLayer,
)

responses = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
QgsApplication.setOrganizationName("QGIS")
QgsApplication.setApplicationName("QGIS3")
application = QgsApplication([], False)
application.initQgis()
sys.path += [application.pkgDataPath() + "/python/plugins", os.environ["QGIS_PLUGINPATH"]]

from processing.core.Processing import Processing  # noqa: E402
from processing.gui.Postprocessing import handleAlgorithmResults  # noqa: E402

Processing.initialize()
assert qgis.utils.loadPlugin("isdm")
assert qgis.utils.startProcessingPlugin("isdm")
project = QgsProject.instance()
registry = application.processingRegistry()


class Feedback(QgsProcessingFeedback):
    """Keeps the log, and cancels as soon as `cancel_when()` holds."""

    def __init__(self, cancel_when):
        super().__init__()
        self.log, self.warnings, self.errors, self.tasks, self.percents = [], [], [], [], []
        self.progressChanged.connect(self.percents.append)
        self.timer = qgis.PyQt.QtCore.QTimer(interval=10)
        self.timer.timeout.connect(lambda: cancel_when(self) and self.cancel())
        self.timer.start()

    def pushInfo(self, text):
        self.log.append(text)

    pushCommandInfo = pushConsoleInfo = pushInfo

    def pushFormattedMessage(self, html, text):
        self.log.append(text)

    def pushWarning(self, text):
        self.warnings.append(text)

    def reportError(self, text, fatalError=False):
        self.errors.append(text)

    def setProgressText(self, text):
        self.tasks.append(text)


def run(name, parameters, cancel_when=lambda feedback: False):
    """Run an algorithm and load its results, by the steps that its dialog takes."""
    algorithm = registry.createAlgorithmById(f"isdm:{name}")
    context, feedback = QgsProcessingContext(), Feedback(cancel_when)
    context.setProject(project)
    for output in algorithm.destinationParameterDefinitions():
        target = parameters.get(output.name(), "TEMPORARY_OUTPUT")
        if output.type() != "folderDestination":
            target = qgis.core.QgsProcessingOutputLayerDefinition(target, project)
        parameters[output.name()] = target
    ok, error_message = algorithm.checkParameterValues(parameters, context)
    results = {}
    if ok:
        results, ok = algorithm.run(parameters, context, feedback)
    feedback.timer.stop()
    output = {key: list(getattr(feedback, key)) for key in ("log", "warnings", "tasks", "percents")}
    loading = QgsProcessingFeedback()
    assert not ok or handleAlgorithmResults(algorithm, context, loading), loading.textLog()
    return {
        "ok": ok,
        "results": results,
        "error": error_message or "\n".join(feedback.errors),
        **output,
    }


def add(source, name, provider="ogr"):
    layer = (QgsRasterLayer if provider == "gdal" else QgsVectorLayer)(source, name, provider)
    assert layer.isValid(), source
    return project.addMapLayer(layer)


def layer(name):
    [actual] = project.mapLayersByName(name)
    return actual


def legend():
    """Each layer's name, with its renderer and whether it is shown."""
    actual = {}
    for node in project.layerTreeRoot().findLayers():
        renderer = node.layer().renderer()
        actual[node.name()] = [renderer and renderer.type(), node.isVisible()]
    return actual


names = {**vars(qgis.core), **globals()}
for line in sys.stdin:
    *steps, last = json.loads(line).strip().splitlines()
    try:
        exec("\n".join(steps), names)
        response = {"value": eval(last, names)}
    except Exception:
        response = {"traceback": traceback.format_exc()}
    with suppress(BrokenPipeError):
        print(json.dumps(response, default=str), file=responses, flush=True)
project.clear()
os._exit(0)  # PyQGIS often crashes while it shuts down
