"""The chart of speed-ups."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import HELD_OUT


def draw(speed_ups: dict[str, float], title: str, path: Path) -> None:
    """A bar for each workload, on one linear axis from zero. A loss is red, and a held-out workload is paler."""
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(speed_ups)), layout="constrained")
    axes, names = figure.subplots(), sorted(speed_ups, key=speed_ups.__getitem__)
    labels = [f"{name} (held out)" if name in HELD_OUT else name for name in names]
    colours = [("#c9401b" if speed_ups[name] < 1 else "#1b6ac9", 0.6 if name in HELD_OUT else 1) for name in names]
    bars = axes.barh(labels, [speed_ups[name] for name in names], color=colours or None)
    axes.bar_label(bars, fmt="{:.2f}×", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="The fastest PyTorch mode's time over minidl's", xlim=(0, 1.1 * max([1, *speed_ups.values()])))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)
