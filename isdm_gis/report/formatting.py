"""Formatting numbers, intervals and images for display."""

import base64
import math
from collections.abc import Mapping
from typing import Any


def format_number(value: float | None, digits: int = 3) -> str:
    """To some significant digits, with thousands separated and no exponent."""
    if value is None or not math.isfinite(value):
        return "–"
    if abs(value) < 1e-9:
        return "0"
    decimals = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}".replace("-", "−")


def format_percent(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return "–"
    if 0 < fraction < 0.001 or 0.995 <= fraction < 1:
        return "under 0.1%" if fraction < 0.5 else "over 99%"
    return f"{fraction:.1%}" if 0 < fraction < 0.095 else f"{fraction:.0%}"


def make_data_url(content: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def round_down(value: float) -> float:
    """The nearest 1, 2 or 5 times a power of ten, from below."""
    power = 10.0 ** math.floor(math.log10(value))
    return max(step for step in (1, 2, 5) if step * power <= value * (1 + 1e-9)) * power


def make_ticks(low: float, high: float) -> list[tuple[float, str]]:
    step = round_down((high - low) / 2.9)
    steps = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    return [
        (n * step, f"{n * step:,.6g}".replace("-", "−"))
        for n in steps
        if len(steps) < 7 or n % 2 == 0
    ]


def format_interval(row: Mapping[str, Any], name: str) -> str:
    """A share, an area or a population from a table of totals, as "12% (9.1% to 15%)"."""
    formatter = format_percent if name.endswith("share") else format_number
    unit = " km²" if name.endswith("km2") else ""
    mean, lower, upper = (formatter(row.get(name + end)) for end in ("", "_lower", "_upper"))
    return mean if mean == "–" else f"{mean}{unit} ({lower} to {upper})"


def format_plan_row(row: Mapping[str, Any]) -> str:
    subject = row["species"] + (f", scenario {row['scenario']}" if row["scenario"] else "")
    is_relative = row["occupancy_scale"] == "relative"
    if is_relative:
        text = f"{subject}: occupancy is relative, so its occupied area is unknown"
    else:
        text = f"{subject}: expected occupied area {format_interval(row, 'occupied_km2')}"
    if "occupied_protected_share" in row:
        fraction = format_interval(row, "occupied_protected_share")
        text += f"; {fraction} of its total" if is_relative else f", of which {fraction}"
        text += " is protected"
    if row.get("population") is not None and math.isfinite(row["population"]):
        text += f"; expected population {format_interval(row, 'population')}"
    text += f". Its range is where occupancy is over {row['threshold']:g}."
    return f"{text} Verdict: {row['verdict']}."
