"""Three maps and the verdict on one 16:9 picture."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from isdm_gis.report.maps import MapImage, interpolate_colours
from isdm_gis.report.verdict import Finding, Level

WIDTH, HEIGHT, MARGIN = 1920, 1080, 60
# Left, top, width and height, each with its title above the map and its legend below.
PANELS = (MARGIN, 185, 1150, 790), (1290, 185, 570, 385), (1290, 590, 570, 385)
TITLE_HEIGHT, LEGEND_HEIGHT = 48, 66
INK, GREY = "#1c2733", "#5a6673"
LEVEL_COLOURS = ("#00664a", GREY, "#9a5b00", "#b2182b")


def draw_slide(
    title: str, headline: str, findings: Sequence[Finding], maps: Sequence[MapImage]
) -> Image.Image:
    slide = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw, width_limit = ImageDraw.Draw(slide), WIDTH - 2 * MARGIN
    _draw_text(draw, (MARGIN, 40), title, 56, width_limit, INK, bold=True)
    _draw_text(
        draw,
        (MARGIN, 114),
        headline,
        32,
        width_limit,
        LEVEL_COLOURS[max(f.level for f in findings)],
    )
    for panel, image in zip(PANELS, maps, strict=True):
        _draw_panel(slide, draw, image, *panel)
    worst_first = sorted(findings, key=lambda finding: -finding.level)
    answers = [("! " if f.level >= Level.CAUTION else "") + f.answer for f in worst_first]
    _draw_text(draw, (MARGIN, 1010), "   ·   ".join(answers), 26, width_limit, GREY)
    return slide


def _draw_panel(
    slide: Image.Image,
    draw: ImageDraw.ImageDraw,
    image: MapImage,
    left: int,
    top: int,
    width_limit: int,
    height: int,
) -> None:
    _draw_text(draw, (left, top), image.title, 30, width_limit, INK, bold=True)
    width = max(min(width_limit, round((height - TITLE_HEIGHT - LEGEND_HEIGHT) * image.aspect)), 1)
    size = width, max(round(width / image.aspect), 1)
    shrinking = width < image.image.width
    picture = image.image.convert("RGBA").resize(
        size, Image.Resampling.BOX if shrinking else Image.Resampling.NEAREST
    )
    top += TITLE_HEIGHT
    shape = picture.getchannel("A")
    for right, down in ((-1, 0), (1, 0), (0, -1), (0, 1)):  # an outline, for pale maps
        slide.paste(GREY, (left + right, top + down), shape)
    slide.paste(picture, (left, top), picture)
    top += size[1] + 14
    _draw_legend(slide, draw, image, left, top)
    if width_limit == PANELS[0][2]:
        fraction, label = image.scale_bar
        right = left + max(width, 800)
        draw.rectangle((right - fraction * width, top + 6, right, top + 12), INK)
        draw.text((right, top + 22), label, INK, _load_font(22), "ra")


def _draw_legend(
    slide: Image.Image, draw: ImageDraw.ImageDraw, image: MapImage, x: int, y: int
) -> None:
    length = 440
    if image.marks:
        bar = Image.fromarray(interpolate_colours(image.colours, length)[None]).resize((length, 18))
        slide.paste(bar, (x, y))
    for position, label in image.marks:
        draw.text((x + position * length, y + 22), label, INK, _load_font(22), "ma")
    for colour, label in zip(image.colours, image.classes, strict=False):
        draw.rectangle((x, y + 2, x + 22, y + 24), colour, GREY)
        draw.text((x + 30, y), label, INK, _load_font(22))
        x += 54 + int(draw.textlength(label, _load_font(22)))


def _draw_text(
    draw: ImageDraw.ImageDraw,
    origin: tuple[int, int],
    text: str,
    size: int,
    width_limit: int,
    colour: str,
    bold: bool = False,
) -> None:
    """One line of text, made smaller until it fits."""
    text = " ".join(text.split())[:300]
    fitted_size = int(
        size * width_limit / max(draw.textlength(text, _load_font(size, bold)), width_limit)
    )
    draw.text(origin, text, colour, _load_font(max(fitted_size, 8), bold))


@cache
def _load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Matplotlib's own font, without the half second that importing it takes."""
    spec = find_spec("matplotlib")
    assert spec
    assert spec.origin
    fonts = Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf"
    return ImageFont.truetype(fonts / f"DejaVuSans{'-Bold' * bold}.ttf", size)
