"""The style and the helpers that all plots and pages share."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ccl_dist.metrics.intervals import Estimate

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
MARKERS = "os^Dv*PX"
SIZE = (4.2, 3.4)
"""The width and height of a plot, in inches."""
MAX_GROUPS_SHOWN = 12
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a group's name is a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Apply our matplotlib style. Figures must be both made and saved within the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still spell such names
        yield


def new_axes(x: str, y: str, height: float = SIZE[1]) -> Axes:
    """Return the axes of a new figure, with `x` and `y` as their labels."""
    return Figure(figsize=(SIZE[0], height), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def styles() -> Iterator[dict[str, Any]]:
    """Yield a colour and a marker for each series, without end. Series differ in both."""
    return ({"color": colour, "marker": marker} for colour, marker in zip(cycle(COLOURS), cycle(MARKERS)))


def bars(estimates: Sequence[Estimate], scale: float = 1) -> tuple[Any, Any]:
    """Return what `errorbar` takes: the values [n], and how far their intervals reach below and above them [2, n].

    All are multiplied by `scale`, which is 100 for per cent. An undefined estimate becomes NaN, and so is not drawn.
    """
    table = np.array([[estimate.value, estimate.low, estimate.high] for estimate in estimates], dtype=float)
    value, low, high = scale * table.T
    return value, np.abs([value - low, high - value])


def dodged_heights(rows: int, position: int, series: int) -> Any:
    """Return the y values [rows] of one series, in a plot whose `rows` lie at y = 0, 1, 2 and so on.

    `series` is the number of series that share each row, and `position` says which this is, from 0. They are spread
    over 0.6 of a row's height, so that none overlap.
    """
    from_middle = position - (series - 1) / 2
    return np.arange(rows) + from_middle * 0.6 / series


def with_legend(axes: Axes, series: dict[str, Any]) -> Figure:
    """Put a legend below the axes, from each series' label and artist, and return the figure."""
    figure: Any = axes.figure
    labels = [short(label, 55) for label in series]
    entry_width = max(map(len, labels)) + 6  # in characters, with room for the marker
    columns = max(1, 50 // entry_width)  # about 50 characters fit across a figure
    figure.legend(list(series.values()), labels, loc="outside lower center", ncols=columns)
    return figure


def short(text: str, limit: int = 24) -> str:
    """Cut `text` to `limit` characters, of which the last is then an ellipsis."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return buffer.getvalue()


def inline_png(figure: Figure) -> str:
    """Return the figure as a data URL, for a page that needs no other file."""
    return f"data:image/png;base64,{base64.b64encode(png(figure)).decode()}"


def render_html(template: str, **values: Any) -> str:
    """Render one of this package's templates. Every value is escaped, so that users' text stays text."""
    environment = Environment(loader=PackageLoader("ccl_dist.report", "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(inline_png=inline_png, **values)


def is_our_page(path: Path) -> bool:
    """Whether we wrote this HTML file, which shows in the security policy of page.html.j2."""
    with path.open("rb") as file:
        return b"default-src 'none'; img-src data:; style-src 'unsafe-inline'" in file.read(512)
