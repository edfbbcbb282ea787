"""A species' report and the run's index, each as one HTML file that needs nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from isdm_gis import __version__
from isdm_gis.planning.results import StoredPlan
from isdm_gis.planning.summary import RunSummary
from isdm_gis.report import formatting
from isdm_gis.report.charts import (
    make_calibration_chart,
    make_detection_sections,
    make_response_charts,
)
from isdm_gis.report.data import ReportData, read_csv
from isdm_gis.report.maps import MapImage, MapPanels, draw_plan_maps
from isdm_gis.report.odmap import describe_odmap
from isdm_gis.report.slide import draw_slide
from isdm_gis.report.trend import TrendSection
from isdm_gis.report.verdict import HEADLINES, Verdict
from isdm_gis.storage.layout import ModelLayout

COEFFICIENT_COLUMNS = "part", "term", "mean", "sd", "lower", "upper", "ess", "r_hat"
SLIDE_MAPS = {
    "occupancy": ("occupancy", "sd", "extrapolation"),
    "abundance": ("abundance", "abundance_sd", "extrapolation"),
}
LEDGER_COLUMNS = "source", "step", "reason", "records"


@dataclass(frozen=True)
class IndexEntry:
    """What the index shows of a species."""

    name: str
    link: str
    verdict: Verdict
    picture: MapImage | None
    totals: Mapping[str, Any] | None
    trend: str | None = None


def write_species_report(data: ReportData, layout: ModelLayout) -> IndexEntry:
    """Write the page and the slides into `layout`, not atomically."""
    species, summary, verdict = data.species, data.summary, Verdict.from_data(data)
    panels = MapPanels(data) if summary.mapped else None
    maps = panels.present if panels else {}
    totals = data.plan.get_totals(species.name) if data.plan else {}
    layout.root.mkdir(parents=True, exist_ok=True)
    if maps:
        shown = [maps[name] for name in SLIDE_MAPS[species.fit.metadata.state]]
        slide = draw_slide(species.name, verdict.headline, verdict.findings, shown)
        slide.save(layout.slide, compress_level=2)
    scenarios = {}
    for name, source in species.scenarios.items():
        future = panels.draw_scenario(name) if panels else {}
        scenarios[name] = {
            "maps": future,
            "summary": summary.scenarios[name],
            **_read_submodel_outputs(source),
        }
        if future:
            _write_scenario_slide(species.name, name, verdict, future, layout.get_scenario(name))
    trend = TrendSection.from_data(data, verdict)
    converged, medians = summary.converged, summary.median_detection
    page = _templates.get_template("species.html").render(
        title=species.name,
        summary=summary,
        state=species.fit.metadata.state,
        verdict=verdict,
        maps=maps,
        trend=trend,
        years=data.describe_years(),
        resolution=species.fit.metadata.spatial_resolution,
        planning=panels.planning if panels else {},
        totals=totals,
        scenarios=scenarios,
        extras=_read_submodel_outputs(species.layout),
        responses=make_response_charts(species.fit) if converged else [],
        detections=[*make_detection_sections(species.fit, summary.provenance.visits, medians)]
        if converged
        else [],
        coefficients=_to_rows(read_csv(species.layout.coefficients, COEFFICIENT_COLUMNS)),
        scores=_to_rows(data.scores),
        calibration={
            s: make_calibration_chart(c) for s, c in data.calibration.groupby("source", sort=False)
        },
        ledger=_to_rows(read_csv(species.layout.ledger, LEDGER_COLUMNS)),
        notices=[*_list_other_notices(summary)],
        odmap=describe_odmap(data),
        inputs=summary.provenance.inputs,
    )
    layout.report.write_text(page, encoding="utf-8")
    link = f"{quote(species.layout.root.name)}/{ModelLayout.report}"
    conclusion = trend.conclusion if trend else None
    return IndexEntry(
        species.name, link, verdict, maps.get("occupancy"), totals.get(""), conclusion
    )


def write_index(
    entries: Sequence[IndexEntry], failures: Mapping[str, str], plan: StoredPlan | None, path: Path
) -> None:
    page = _templates.get_template("index.html").render(
        title="Occupancy maps",
        entries=entries,
        failures=failures,
        plan=plan.record if plan else None,
        maps=draw_plan_maps(plan) if plan else {},
    )
    path.write_text(page, encoding="utf-8")


def _write_scenario_slide(
    species: str, name: str, verdict: Verdict, maps: Mapping[str, MapImage], layout: ModelLayout
) -> None:
    scenario_findings = verdict.scenarios[name]
    questions = {finding.question for finding in scenario_findings}
    findings = [*scenario_findings, *(f for f in verdict.findings if f.question not in questions)]
    headline = HEADLINES[max(finding.level for finding in findings)].format("map")
    shown = [maps[key] for key in ("occupancy", "change", "extrapolation")]
    layout.root.mkdir(parents=True, exist_ok=True)
    slide = draw_slide(f"{species}: {name}", headline, findings, shown)
    slide.save(layout.slide, compress_level=2)


def _read_submodel_outputs(layout: ModelLayout) -> dict[str, Any]:
    """Read the figures and the table that a run with sub-models adds."""
    files, compared = (
        sorted(layout.figures.glob("*.png")),
        layout.compared_coefficients,
    )
    return {
        "figures": {file.stem: formatting.make_data_url(file.read_bytes()) for file in files},
        "compared": _to_rows(read_csv(compared)) if compared.is_file() else [],
    }


def _list_other_notices(summary: RunSummary) -> Iterator[str]:
    """Yield the notices that the verdict does not repeat."""
    warnings = summary.checks.warnings if summary.checks else []
    for text in dict.fromkeys(summary.notices):
        if not text.endswith(tuple(warnings)):
            yield text


def _to_rows(table: pd.DataFrame) -> list[dict]:
    return table.to_dict("records")


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["version"] = __version__
_templates.filters |= {
    "number": formatting.format_number,
    "percent": formatting.format_percent,
    "with_interval": formatting.format_interval,
}
