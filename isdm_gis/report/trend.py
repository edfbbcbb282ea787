"""The trend of a species' report: one sentence, a chart of the index, and maps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from isdm_gis.model.settings import COLONIZATION, EXTINCTION
from isdm_gis.report.charts import Chart
from isdm_gis.report.data import RasterBand, ReportData, read_csv
from isdm_gis.report.formatting import format_number, format_percent
from isdm_gis.report.maps import MapImage, draw_diverging, draw_sequential
from isdm_gis.report.verdict import Level, Verdict
from isdm_gis.storage.styles import MAGMA, VIRIDIS, round_up

CHANGE_COLUMNS = ["change_percent", "change_percent_lower", "change_percent_upper"]
SHOWN_PROBABILITY, SUGGESTED_PROBABILITY = 0.975, 0.9
DECLINE_BAND = 5
DECLINE_CLASSES = {
    "under 2.5%": "#2166ac",
    "2.5 to 10%": "#92c5de",
    "10 to 90%": "#e6e6e6",
    "90 to 97.5%": "#f4a582",
    "over 97.5%": "#b2182b",
}


@dataclass(frozen=True)
class TrendSection:
    conclusion: str
    note: str
    chart: Chart
    maps: dict[str, MapImage]

    @classmethod
    def from_data(cls, data: ReportData, verdict: Verdict) -> Self | None:
        """None if the species has no trend."""
        layout, metadata = data.species.layout, data.species.fit.metadata
        if not (metadata.years and data.summary.converged and layout.trend_table.is_file()):
            return None
        state, prefix = metadata.state, "abundance_" * metadata.has_abundance
        index_columns = [state + suffix for suffix in ("", "_lower", "_upper")]
        names = {prefix + name: name for name in ("decline_probability", *CHANGE_COLUMNS)}
        columns = ["year", *index_columns, *names]
        table = read_csv(layout.trend_table, columns)[columns].rename(columns=names)
        subject = f"relative {state}" if metadata.relative_reason else state
        conclusion = describe_change(table.iloc[-1].to_dict(), metadata.years[0], subject, verdict)
        index = table[index_columns].to_numpy(float).T
        chart = Chart(
            "year", f"mean {subject}", table["year"].tolist(), index, round_up(index.max())
        )
        extent = "the map" if data.summary.mapped else "the surveyed sites"
        note = f"The mean {subject} of {extent} in each year, with its 95% interval."
        return cls(conclusion, note, chart, _draw_maps(data) if data.summary.mapped else {})


def describe_change(row: Mapping[str, Any], first_year: int, subject: str, verdict: Verdict) -> str:
    """Whether the data show a decline, from the last `row` of trend.csv."""
    probability = row["decline_probability"]
    if verdict.level == Level.BAD:
        answer = f"This {verdict.subject} is too unreliable to show whether there is a decline"
    elif probability >= SHOWN_PROBABILITY:
        answer = "The data show a decline"
    elif probability >= SUGGESTED_PROBABILITY:
        answer = "The data suggest a decline, but do not establish one"
    elif probability > 1 - SHOWN_PROBABILITY:
        answer = "The data show no clear decline or increase"
    else:
        answer = "The data show an increase, not a decline"
    mean, lower, upper = (
        f"{'+' * (row[name] > 0)}{format_number(row[name], 2)}%" for name in CHANGE_COLUMNS
    )
    chance = "over 99%" if probability == 1 else format_percent(probability or 1e-9)
    return (
        f"{answer}: from {first_year} to {row['year']:.0f}, mean {subject} changed by {mean} (95% "
        f"interval {lower} to {upper}), and the probability of a decline is {chance}."
    )


def _draw_maps(data: ReportData) -> dict[str, MapImage]:
    layout, metadata = data.species.layout, data.species.fit.metadata
    change, probability = (
        RasterBand.read(layout.trend, band, like=data.occupancy) for band in (1, DECLINE_BAND)
    )
    period = f"{metadata.years[0]} to {metadata.years[-1]}"
    edges = 1 - SHOWN_PROBABILITY, 1 - SUGGESTED_PROBABILITY, SUGGESTED_PROBABILITY
    maps = {
        "change": draw_diverging("Change in occupancy", f"From {period}. Red is loss.", change),
        "decline": MapImage.classed(
            "Probability of a decline",
            f"In each cell, from {period}.",
            probability,
            [*edges, SHOWN_PROBABILITY],
            DECLINE_CLASSES,
        ),
    }
    rates = {
        COLONIZATION: ("an unoccupied site is occupied a year later", VIRIDIS),
        EXTINCTION: ("an occupied site is unoccupied a year later", MAGMA),
    }
    for part in metadata.transition_formulas:
        band = RasterBand.read(layout.get_raster(part), like=data.occupancy)
        note = f"The probability that {rates[part][0]}, averaged over {period}."
        maps[part] = draw_sequential(part.capitalize(), note, band, rates[part][1])
    return maps
