"""The style, panels and text handling that all plots share."""

import functools
import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl.errors import BadInput, warn
from jaxrl.runs.store.folder import write_whole

_FONT = "DejaVu Sans"  # comes with matplotlib


def blank(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def grid(count: int) -> tuple[int, int]:
    """Returns the numbers of rows and columns for `count` panels."""
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    return math.ceil(count / columns), columns


def panels(figure: Any, count: int, **sharing: Any) -> list[Any]:
    found = list(figure.subplots(*grid(count), squeeze=False, **sharing).flat)
    for axes in found[count:]:
        axes.remove()
    for axes in found[:count]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return found[:count]


def new_figure() -> tuple[Any, Any]:
    """Returns a figure with one panel, and that panel."""
    figure = blank(7, 4.2)
    return figure, panels(figure, 1)[0]


def colours(count: int) -> list[Any]:
    from matplotlib import colormaps

    palette = colormaps["tab10" if count <= 10 else "tab20"].colors  # type: ignore[attr-defined]
    return list(itertools.islice(itertools.cycle(palette), count))


def inches_of(labels: Sequence[str]) -> float:
    """Returns the approximate width of the widest label, in inches."""
    return 0.085 * max((len(line) for label in labels for line in label.split("\n")), default=0)


@functools.cache
def literal(text: str, width: int = 40) -> str:
    """Wraps and escapes a user's text, so that matplotlib does not read it as a formula."""
    drawable = "".join(x if _font_with(x) else x.encode("unicode_escape").decode() for x in text)
    if drawable != text and text.isprintable():
        warn(
            f"No font here can draw {text!r}, so the picture shows its character codes. Install "
            "one, such as Noto Sans CJK, and remove matplotlib's cached fontlist."
        )
    return textwrap.fill(drawable, width, break_on_hyphens=False).replace("$", r"\$")


def picture_format(out: Path) -> str:
    if (kind := out.suffix.lower().lstrip(".")) not in ("png", "svg", "pdf", "jpg"):
        raise BadInput(f"Cannot tell the format of {out}. End it in .png, .svg, .pdf or .jpg.")
    return kind


def save_figure(figure: Any, *out: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        if fonts := {_font_with(x) for x in text.get_text() if not x.isascii()}:
            text.set_fontfamily([*text.get_fontfamily(), *sorted(filter(None, fonts))])
    for path in out:
        with rc_context({"pdf.fonttype": 42}):  # TrueType: conferences refuse the default, Type 3
            figure.savefig(data := io.BytesIO(), format=picture_format(path))
        write_whole(path.expanduser(), data.getvalue())


@functools.cache
def _font_with(character: str) -> str | None:
    """Returns the family of an installed font that can draw this character, or None."""
    if character.isascii():
        return _FONT if character.isprintable() else None
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

    upright = [x for x in fontManager.ttflist if x.style == "normal" and x.weight == 400]
    # "Last Resort" has a box for every character.
    families = sorted(
        {x.name for x in upright if not x.name.replace(" ", "").startswith("LastResort")}
    )
    for family in (_FONT, *families):
        if get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(character)):
            return family
    return None
