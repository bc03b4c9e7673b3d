"""What all plots and pages share. Series differ in marker as well as in colour, which are Okabe and Ito's."""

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
MARKERS = "os^Dv*PX"
SIZE = (4.2, 3.4)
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
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables still spell such names
        yield


def new_axes(x: str, y: str, height: float = SIZE[1]) -> Axes:
    return Figure(figsize=(SIZE[0], height), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def styles() -> Iterator[dict[str, Any]]:
    return ({"color": colour, "marker": marker} for colour, marker in zip(cycle(COLOURS), cycle(MARKERS)))


def bars(estimates: Sequence[Estimate], scale: float = 1) -> tuple[Any, Any]:
    """The values [n] and their reach below and above [2, n]. What is undefined is not drawn."""
    value, low, high = scale * np.array([[each.value, each.low, each.high] for each in estimates], dtype=float).T
    return value, np.abs([value - low, high - value])


def with_legend(axes: Axes, series: dict[str, Any]) -> Figure:
    figure: Any = axes.figure
    labels = [short(label, 55) for label in series]
    columns = max(1, 50 // (max(map(len, labels)) + 6))
    figure.legend(list(series.values()), labels, loc="outside lower center", ncols=columns)
    return figure


def short(text: str, limit: int = 24) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=160)
    return buffer.getvalue()


def inline_png(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(png(figure)).decode()}"


def render_html(template: str, **values: Any) -> str:
    """Every value is escaped, so that users' text stays text."""
    environment = Environment(loader=PackageLoader("ccl_dist.report", "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(inline_png=inline_png, **values)


def is_our_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"default-src 'none'; img-src data:; style-src 'unsafe-inline'" in file.read(512)
