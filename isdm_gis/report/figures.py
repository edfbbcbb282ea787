"""Every chart: those of a species' report, of variant comparisons, and of integrated models."""

import io
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from isdm_gis.report.formatting import make_ticks

if TYPE_CHECKING:
    import xarray as xr

    from isdm_gis.report.charts import Chart

# Okabe and Ito's colours, which stay apart with colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
TITLES = {"brier": "Brier score", "auc": "AUC", "log_score": "Log score"}
MAX_TERMS = 12
Span = tuple[float, float]
PANELS_PER_ROW = 3
MAX_CLASS_LABELS = 8
# Text stays text, so the browser supplies any glyph. A fixed salt makes the file reproducible.
SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "isdm-gis"}
_svg_lock = threading.Lock()  # Matplotlib's settings are process-wide


def make_panels(
    rows: int, columns: int, size: tuple[float, float], **sharing: str
) -> tuple[Figure, np.ndarray]:
    """A figure and its (rows, columns) axes, each about `size` inches."""
    figure = Figure((columns * size[0], rows * size[1] + 0.5), dpi=110, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)  # type: ignore[call-overload]
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def escape_label(text: object) -> str:
    """Escape dollar signs, between which Matplotlib would parse a label as mathematics."""
    return str(text).replace("$", r"\$")


def render_chart(chart: Chart) -> bytes:
    """Return SVG. The margins are fixed, because automatic layout doubles the time."""
    figure = Figure((3.6, 2.5))
    axis = figure.add_axes((0.17, 0.2, 0.78, 0.75), ylim=(0, chart.y_max))
    mean, lower, upper = np.clip(chart.values, 0, chart.y_max)
    has_classes = isinstance(chart.x[0], str)
    x = np.arange(len(chart.x)) if has_classes else np.asarray(chart.x, float)
    if has_classes or chart.is_calibration:
        axis.vlines(x, lower, upper, color=COLOURS[0])
        axis.plot(x, mean, "o", color=COLOURS[0], markersize=4, clip_on=False)
    else:
        axis.fill_between(x, lower, upper, color=COLOURS[0], alpha=0.2, linewidth=0)
        axis.plot(x, mean, color=COLOURS[0])
    x_ticks: list[tuple[float, str]]
    limits = (0, chart.y_max) if chart.is_calibration else (float(x.min()), float(x.max()))
    if has_classes:
        limits, indices = (-0.5, len(x) - 0.5), range(0, len(x), ceil(len(x) / MAX_CLASS_LABELS))
        x_ticks = [(i, _make_label(chart.x[i], max(40 // len(x), 5))) for i in indices]
    elif chart.x_label == "year":
        years = range(ceil(limits[0]), int(limits[1]) + 1)
        x_ticks = [(year, str(year)) for year in years[:: len(years) // 6 + 1]]
    else:
        x_ticks = make_ticks(*limits)
    if chart.is_calibration:
        axis.plot(limits, limits, "--", color="grey", linewidth=0.8)
    axis.set_xticks(*zip(*x_ticks, strict=True))
    axis.set_yticks(*zip(*make_ticks(0, chart.y_max), strict=True))
    axis.set(xlim=limits, xlabel=_make_label(chart.x_label, 40), ylabel=chart.y_label)
    axis.xaxis.set_label_coords(0.5, -0.16)
    axis.yaxis.set_label_coords(-0.16, 0.5)
    axis.spines[["top", "right"]].set_visible(False)
    axis.grid(axis="y", color="0.9")
    buffer = io.BytesIO()
    with _svg_lock, rc_context(SVG_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _make_label(text: str, max_length: int) -> str:
    text = "".join(filter(str.isprintable, text))  # XML forbids control characters
    return escape_label(text if len(text) <= max_length else text[: max_length - 1] + "…")


def draw_scores(scores: pd.DataFrame) -> Figure:
    """Each variant's improvement on its reference, in percent, with a 95% interval."""
    from isdm_gis.assessment.scores import BETTER

    by_species = list(scores.groupby("species", sort=False))
    height = 0.9 + 0.24 * max(len(table) for _, table in by_species)
    figure, axes = make_panels(len(by_species), len(BETTER), (4.2, height), sharey="row")
    for row, (species, table) in zip(axes, by_species, strict=True):
        family = pd.factorize(table["reference"])[0]
        for panel, (score, sign) in zip(row, BETTER.items(), strict=True):
            percent = 100 / (table[score] - table[f"{score}_change"]).abs().to_numpy()
            gain = sign * percent * table[f"{score}_change"].to_numpy()
            half_width = (
                percent * (table[f"{score}_change_upper"] - table[f"{score}_change"]).to_numpy()
            )
            panel.axvline(0, color="grey", linewidth=0.8)
            for y, index in enumerate(family):
                panel.errorbar(gain[y], y, xerr=half_width[y], fmt="o", color=COLOURS[index])
            panel.locator_params("x", nbins=5)
            panel.set(
                title=f"{escape_label(species)}: {TITLES[score]}",
                xlabel="% better than the reference",
            )
        descriptions = table["description"].where(table["log_score"].notna(), table["verdict"])
        labels = map(escape_label, table["variant"] + ": " + descriptions)
        row[0].set_yticks(range(len(table)), labels)
        row[0].set_ylim(len(table) - 0.4, -0.6)
    return figure


def draw_effects(coefficients: pd.DataFrame) -> Figure:
    """The linear part of each covariate's effect under each variant, with a 95% interval."""
    effects = coefficients[coefficients["part"].isin(["occupancy", "abundance"])]
    slopes = effects[
        ~effects["term"].str.contains(r"^Intercept$|^log\(dispersion\)$|sd\]$|\[km\]$")
    ]
    effects = slopes if len(slopes) else effects
    terms, species = effects["term"].unique()[:MAX_TERMS], effects["species"].unique()
    variants = pd.Index(coefficients["variant"].unique())
    size = 2.4, 0.9 + 0.22 * len(variants)
    figure, axes = make_panels(len(species), len(terms), size, sharey="all")
    for row, name in zip(axes, species, strict=True):
        row[0].set_ylabel(escape_label(name))
        for panel, term in zip(row, terms, strict=True):
            rows = effects[(effects["species"] == name) & (effects["term"] == term)]
            y = variants.get_indexer(rows["variant"])
            panel.axvline(0, color="grey", linewidth=0.8)
            panel.hlines(y, rows["lower"], rows["upper"], color=COLOURS[0])
            panel.plot(rows["median"], y, "o", color=COLOURS[0], markersize=4)
            panel.set_title(escape_label(term), fontsize=9)
            panel.locator_params("x", nbins=3)
    axes[0, 0].set_yticks(range(len(variants)), map(escape_label, variants))
    axes[0, 0].invert_yaxis()
    figure.supxlabel("Effect on logit occupancy", fontsize=10)
    return figure


@dataclass(frozen=True)
class OwnCurve:
    """An experiment's fit along one covariate, and its treatments where it varied only that."""

    name: str
    curve: xr.Dataset
    points: tuple[np.ndarray, np.ndarray] | None


def response_figure(
    curves: Mapping[str, Mapping[str, xr.Dataset]],
    surveyed: Mapping[str, Span],
    experiments: Mapping[str, Sequence[OwnCurve]],
) -> Figure:
    """`curves` is by covariate and then by model."""
    columns = min(len(curves), PANELS_PER_ROW)
    figure, axes = make_panels(ceil(len(curves) / columns), columns, (3.6, 2.8), sharey="all")
    for axis, (name, by_model) in zip(axes.flat, curves.items(), strict=False):
        axis.axvspan(*surveyed[name], color="0.9", label="surveyed range")
        experiment_curves = experiments.get(name, ())
        lines = [
            *by_model.items(),
            *((f"{experiment.name} alone", experiment.curve) for experiment in experiment_curves),
        ]
        for index, (label, curve) in enumerate(lines):
            colour, dashes = COLOURS[index % len(COLOURS)], "-" if label in by_model else "--"
            limits = curve["occupancy_lower"], curve["occupancy_upper"]
            axis.fill_between(curve[name], *limits, color=colour, alpha=0.15, linewidth=0)
            axis.plot(
                curve[name], curve["occupancy"], dashes, color=colour, label=escape_label(label)
            )
        for points in (experiment.points for experiment in experiment_curves if experiment.points):
            axis.plot(*points, "o", color="black", markersize=4, label="treatments")
        axis.set(xlabel=escape_label(name), ylim=(-0.02, 1.02))
    for axis in axes.flat[len(curves) :]:
        axis.set_visible(False)
    for axis in axes[:, 0]:
        axis.set_ylabel("occupancy, with 95% interval")
    _add_legend(figure, columns + 1)
    return figure


def surface_figure(surfaces: Mapping[str, xr.Dataset], surveyed: Mapping[str, Span]) -> Figure:
    """A column a model: occupancy above its SD. The box is the surveyed range."""
    figure, axes = make_panels(2, len(surfaces), (3.4, 2.6), sharex="all", sharey="all")
    (x_name, (left, right)), (y_name, (bottom, top)) = surveyed.items()
    rows = ("occupancy", "occupancy", "viridis"), ("occupancy_sd", "posterior SD", "magma")
    for row, (layer, title, colours) in zip(axes, rows, strict=True):
        maximum = max(float(surface[layer].max()) for surface in surfaces.values())
        for axis, surface in zip(row, surfaces.values(), strict=True):
            values = surface[layer].transpose(y_name, x_name)
            mesh = axis.pcolormesh(
                surface[x_name], surface[y_name], values, cmap=colours, vmin=0, vmax=maximum
            )
            size = right - left, top - bottom
            axis.add_patch(Rectangle((left, bottom), *size, fill=False, color="white", ls="--"))
        figure.colorbar(mesh, ax=row, label=title)
        row[0].set_ylabel(escape_label(y_name))
    for (above, below), label in zip(axes.T, surfaces, strict=True):
        above.set_title(escape_label(label))
        below.set_xlabel(escape_label(x_name))
    return figure


def weights_figure(tables: Mapping[str, pd.DataFrame], chosen: Mapping[str, float]) -> Figure:
    """`tables` is by model, as in weights.csv, and `chosen` has each sub-model's own weight."""
    titles = {"mean_occupancy": "mean occupancy", "mean_change": "mean change from weight 0"}
    figure, axes = make_panels(1, 2, (3.8, 2.8))
    lines = [
        (f"{name} in {label}" if len(tables) > 1 else name, chosen[str(name)], rows)
        for label, table in tables.items()
        for name, rows in table.groupby("submodel", sort=False)
    ]
    min_weight = min(rows["weight"][rows["weight"] > 0].min() for _, _, rows in lines)
    for axis, (column, title) in zip(axes.flat, titles.items(), strict=True):
        for index, (label, weight, rows) in enumerate(lines):
            colour = COLOURS[(index + 1) % len(COLOURS)]
            axis.plot(rows["weight"], rows[column], ".-", color=colour, label=escape_label(label))
            value = rows[column][rows["weight"] == weight]
            axis.plot(weight, value, "o", color="black", fillstyle="none", label="weight used")
        axis.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(min_weight)), linscale=0.5)
        axis.set(xlabel="weight", ylabel=title)
    figure.suptitle("At the posterior mode", fontsize="medium")
    _add_legend(figure, 2)
    return figure


def held_out_figure(auc: Mapping[str, np.ndarray], curves: Mapping[str, pd.DataFrame]) -> Figure:
    """By model: draws of AUC, and the calibration curve."""
    figure, ((left, right),) = make_panels(1, 2, (3.8, 3.0))
    right.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    for colour, (label, curve) in zip(COLOURS, curves.items(), strict=False):
        if np.isfinite(auc[label]).all():
            left.hist(auc[label], 25, density=True, color=colour, alpha=0.5)
        errors = np.abs(curve[["lower", "upper"]].to_numpy().T - curve["observed"].to_numpy())
        right.errorbar(
            curve["predicted"],
            curve["observed"],
            errors,
            fmt=".-",
            color=colour,
            label=escape_label(label),
        )
    left.set(xlabel="posterior of AUC on held-out records", yticks=[])
    right.set(xlabel="predicted chance of a detection", ylabel="share detected")
    _add_legend(figure, 3)
    return figure


def _add_legend(figure: Figure, columns: int) -> None:
    handles = {
        label: handle
        for axis in figure.axes
        for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=columns, frameon=False
    )
