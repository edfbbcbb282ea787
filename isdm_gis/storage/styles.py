"""QGIS layer styles, in colour ramps that stay readable with colour blindness."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

VIRIDIS = ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725")
MAGMA = ("#000004", "#51127c", "#b73779", "#fc8961", "#fcfdbf")
# ColorBrewer's RdBu, by Cynthia Brewer.
RED_TO_BLUE = ("#b2182b", "#ef8a62", "#f7f7f7", "#67a9cf", "#2166ac")
# Grey and Okabe and Ito's colours suit every kind of colour vision.
GREY, VERMILION, BLUE = "#8c8c8c", "#d55e00", "#0072b2"


@dataclass(frozen=True)
class Style:
    """Colours spread evenly from `low` to `high` over a raster's first band."""

    low: float
    high: float
    colours: tuple[str, ...]

    @classmethod
    def sequential(cls, low: float, high: float, colours: tuple[str, ...] = VIRIDIS) -> Style:
        """Dark at `low` and light at `high`."""
        return cls(float(low), float(high if high > low else low + 1), colours)

    @classmethod
    def diverging(cls, limit: float) -> Style:
        """Red at -`limit`, white at zero and blue at `limit`."""
        magnitude = float(abs(limit)) or 1.0
        return cls(-magnitude, magnitude, RED_TO_BLUE)

    def write_sidecar(self, raster: Path) -> None:
        """Write the .qml file that QGIS applies when it opens `raster`."""
        root = _make_root()
        renderer = SubElement(
            SubElement(root, "pipe"),
            "rasterrenderer",
            type="singlebandpseudocolor",
            band="1",
            opacity="1",
            alphaBand="-1",
            classificationMin=str(self.low),
            classificationMax=str(self.high),
        )
        ramp = SubElement(
            SubElement(renderer, "rastershader"),
            "colorrampshader",
            colorRampType="INTERPOLATED",
            clip="0",
            minimumValue=str(self.low),
            maximumValue=str(self.high),
        )
        for position, colour in enumerate(self.colours):
            value = self.low + (self.high - self.low) * position / (len(self.colours) - 1)
            SubElement(
                ramp, "item", value=str(value), label=f"{value:.4g}", color=colour, alpha="255"
            )
        _write_sidecar(root, raster)


class StyleRule(NamedTuple):
    """How the features that meet a QGIS expression look. `size` is a marker's, in mm."""

    label: str
    condition: str
    colour: str
    size: float | None = None


def write_rule_style(
    layer: Path, symbol: Literal["marker", "fill"], rules: Iterable[StyleRule]
) -> None:
    """Write the .qml beside a vector `layer`. Later rules are drawn on top."""
    root = _make_root()
    renderer = SubElement(root, "renderer-v2", type="RuleRenderer", symbollevels="1")
    rule_list, symbols = SubElement(renderer, "rules", key="rules"), SubElement(renderer, "symbols")
    for number, rule in enumerate(rules):
        name = str(number)
        SubElement(
            rule_list, "rule", key=name, symbol=name, filter=rule.condition, label=rule.label
        )
        symbol_layer = SubElement(
            SubElement(symbols, "symbol", type=symbol, name=name, alpha="1"),
            "layer",
            {"class": f"Simple{symbol.capitalize()}", "pass": name, "enabled": "1"},
        )
        channels = ",".join(map(str, bytes.fromhex(rule.colour[1:] + "ff")))
        shape = {"name": "circle", "size": str(rule.size)} if rule.size else {"style": "solid"}
        options = SubElement(symbol_layer, "Option", type="Map")
        for key, value in {"color": channels, "outline_style": "no", **shape}.items():
            SubElement(options, "Option", type="QString", name=key, value=value)
    _write_sidecar(root, layer)


def write_class_style(raster: Path, colours: Mapping[str, str]) -> None:
    """Write the .qml beside a raster whose first band holds positions among the labels."""
    root = _make_root()
    renderer = SubElement(SubElement(root, "pipe"), "rasterrenderer", type="paletted", band="1")
    palette = SubElement(renderer, "colorPalette")
    for code, (label, colour) in enumerate(colours.items()):
        SubElement(palette, "paletteEntry", value=str(code), label=label, color=colour, alpha="255")
    _write_sidecar(root, raster)


def round_up(value: float) -> float:
    """Round up to one significant digit, for the limit of a colour scale."""
    power = 10.0 ** math.floor(math.log10(max(value, 1e-9)))
    return float(f"{math.ceil(max(value, 1e-9) / power - 1e-6) * power:.2g}")


def _make_root() -> Element:
    return Element("qgis", version="3.22", styleCategories="Symbology")


def _write_sidecar(root: Element, layer_path: Path) -> None:
    indent(root)
    ElementTree(root).write(layer_path.with_suffix(".qml"), encoding="utf-8")


def write_point_style(layer: Path, species: str | None) -> None:
    """Write the .qml beside `layer`. Detections in the column `species` are drawn on top."""
    rules = [StyleRule("survey", "TRUE", BLUE, 1.4)]
    if species is not None:
        column = '"' + species.replace('"', '""') + '"'
        rules = [
            StyleRule(f"{species}: not detected", f"{column} = 0", GREY, 1.1),
            StyleRule(f"{species}: detected", f"{column} > 0", VERMILION, 1.8),
        ]
    write_rule_style(layer, "marker", rules)
