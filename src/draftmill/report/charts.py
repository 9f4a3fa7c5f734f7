"""The report's plots, as SVG inside data URIs, which both a page and the Prefect UI can show."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from draftmill.evaluation.comparison import title_of
from draftmill.evaluation.results import Evaluation
from draftmill.evaluation.speeds import Speeds
from draftmill.report.content import Chart

PERCENTILES = {"P10": 10, "median": 50, "P90": 90}

_COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#4b5563")
_CURVE_POINTS = 300
_NAME_LENGTH = 22
_PANEL_INCHES = 3.4
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "draftmill"}


def percentiles(lengths: Sequence[int]) -> list[int]:
    """Takes the `PERCENTILES`. Each is the length of a real sample."""
    return [int(value) for value in np.percentile(lengths, list(PERCENTILES.values()), method="inverted_cdf")]


def lengths_chart(dataset: str, prompts: Sequence[int], outputs: Sequence[int]) -> Chart:
    panels = _panels(2)
    for axes, lengths, name, colour in zip(panels, (prompts, outputs), ("Prompt", "Output"), _COLOURS[:2], strict=True):
        width = max(1, (max(lengths) - min(lengths) + 40) // 40)
        counts, edges = np.histogram(lengths, np.arange(min(lengths), max(lengths) + width + 1, width) - 0.5)
        axes.stairs(counts, edges, fill=True, color=colour, alpha=0.75)
        marks = percentiles(lengths)
        for mark, style in zip(marks, (":", "-", ":"), strict=True):
            axes.axvline(mark, color="#111827", linestyle=style, linewidth=1)
        listed = ", ".join(f"{label} {mark:,}" for label, mark in zip(PERCENTILES, marks, strict=True))
        _label(axes, f"{name}: {listed}", "tokens", "samples")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _chart(f"lengths-{dataset}", f"Lengths in {dataset}", panels)


def training_chart(history: Mapping[str, Sequence[float]]) -> Chart:
    titles = {
        "loss": "Loss",
        "accuracy": "Accuracy",
        "gradient_norm": "Gradient norm",
        "learning_rate": "Learning rate",
    }
    panels = _panels(len(titles))
    for axes, (series, title) in zip(panels, titles.items(), strict=True):
        values = np.asarray(history[series])
        taken = np.flatnonzero(np.isfinite(values))  # A skipped step has no figures.
        windows = np.array_split(taken, min(len(taken), _CURVE_POINTS))
        axes.plot([w.mean() + 1 for w in windows], [values[w].mean() for w in windows], color=_COLOURS[0], linewidth=1)
        _label(axes, title, "step")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    return _chart("training", "Training curves", panels)


def epochs_chart(taus: Mapping[int, float], best_epoch: int) -> Chart:
    (axes,) = _panels(1)
    axes.plot(list(taus), list(taus.values()), marker="o", color=_COLOURS[0])
    axes.axvline(best_epoch, color="#111827", linestyle=":", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label(axes, "On the validation samples", "epoch", "τ")
    return _chart("tau-by-epoch", "τ against the epochs", [axes])


def data_chart(taus: Mapping[int, float]) -> Chart:
    """Draws τ by the number of training samples, on a logarithmic axis, since that is how it tends to grow."""
    (axes,) = _panels(1)
    places = np.log2(list(taus))
    axes.plot(places, list(taus.values()), marker="o", color=_COLOURS[0])
    axes.set_xticks(places, [f"{samples:,}" for samples in taus])
    _label(axes, "On the held-out prompts", "training samples", "τ")
    return _chart("tau-by-data", "τ against the data", [axes])


def speed_chart(speeds: Speeds) -> Chart:
    """Draws each drafter in its fastest shape at each load."""
    (axes,) = _panels(1)
    places = range(len(speeds.loads))
    for index, name in enumerate(dict.fromkeys(each.drafter for each in speeds.served if not each.fault)):
        gains = [
            next(each.at(load).speed_up for each in speeds.ranked(load) if each.drafter == name)
            for load in speeds.loads
        ]
        axes.plot(places, gains, marker="o", color=_COLOURS[index % len(_COLOURS)], label=title_of(name))
    axes.axhline(1, color="#111827", linestyle=":", linewidth=1, label="no drafter")
    axes.set_xticks(places, [str(load) for load in speeds.loads])
    axes.legend(frameon=False, fontsize=8)
    _label(axes, "Over plain decoding", "requests in flight", "speed-up")
    return _chart("speed-by-load", "Speed against the load", [axes])


def acceptance_chart(evaluation: Evaluation) -> Chart:
    longest = max(len(name[:_NAME_LENGTH]) for results in evaluation.values() for name in results["by_dataset"])
    datasets, positions, contexts = *_panels(1, 2.8, left=0.08 + 0.021 * longest), *_panels(2, 2.8)
    width = 0.8 / max(2, len(evaluation))
    for index, (drafter, results) in enumerate(evaluation.items()):
        style = {"color": _COLOURS[index % len(_COLOURS)], "label": title_of(drafter)}
        taus = [counts["tau"] or np.nan for counts in results["by_dataset"].values()]
        datasets.barh(np.arange(len(taus)) + width * (index + 0.5) - 0.4, np.subtract(taus, 1), width, left=1, **style)
        datasets.set_yticks(range(len(taus)), [name[:_NAME_LENGTH] for name in results["by_dataset"]])
        rates = [np.nan if rate is None else 100 * rate for rate in results["by_position"]]
        positions.bar(np.arange(1, len(rates) + 1) + width * (index + 0.5) - 0.4, rates, width, **style)
        bounds = [bucket["up_to"] for bucket in results["by_context"]]
        contexts.plot(np.log2(bounds), [bucket["tau"] for bucket in results["by_context"]], marker="o", **style)
        contexts.set_xticks(np.log2(bounds), [f"{bound // 1024}k" if bound > 1000 else str(bound) for bound in bounds])
    _label(datasets, "By dataset", "τ")
    datasets.invert_yaxis()
    _label(positions, "By draft position", "position", "% accepted")
    positions.xaxis.set_major_locator(MaxNLocator(integer=True))
    _label(contexts, "By context length", "up to this many tokens", "τ")
    contexts.set_ylim(1, contexts.get_ylim()[1] + 0.05)
    contexts.legend(frameon=False, fontsize=8)
    datasets.set_xlim(right=1 + 1.45 * (datasets.get_xlim()[1] - 1))  # Stacked, it is far from the other legend.
    datasets.legend(frameon=False, fontsize=8, loc="lower right", handlelength=0.8)
    return _chart("acceptance", "Held-out acceptance", [datasets, positions, contexts])


def _panels(count: int, height: float = 2.2, left: float = 0.17) -> list[Any]:
    """Each is a figure of a phone's width. The margins are fixed, since measuring the labels would double the time."""
    margins = {"left": left, "right": 0.97, "bottom": 0.46 / height, "top": 1 - 0.28 / height}
    return [Figure(figsize=(_PANEL_INCHES, height)).subplots(gridspec_kw=margins) for _ in range(count)]


def _label(axes: Any, title: str, x: str, y: str = "") -> None:
    axes.set_title(title, loc="left", fontsize=9, y=1)
    axes.set_xlabel(x, fontsize=8)
    axes.set_ylabel(y, fontsize=8)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def _chart(key: str, title: str, panels: Sequence[Any]) -> Chart:
    images = tuple(_draw(axes.figure) for axes in panels)
    width, height = (100 * inches for inches in panels[0].figure.get_size_inches())
    row = "".join(
        f'<image x="{index * width:.0f}" width="{width:.0f}" height="{height:.0f}" href="{image}"/>'
        for index, image in enumerate(images)
    )
    whole = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{len(images) * width:.0f}" height="{height:.0f}">{row}</svg>'
    )
    return Chart(key, title, _data_uri(whole.encode()), images)


def _draw(figure: Figure) -> str:
    svg = io.BytesIO()
    # A dataset's name may have letters that matplotlib's font lacks. The browser draws the text, with its own.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return _data_uri(svg.getvalue())


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
