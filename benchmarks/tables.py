"""The tables of docs/performance.md. Each function fills the marked place of its name."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.cases import CONTENDERS, CPU_CORES, EAGER, GROWTH, KERNELS, SMALL
from benchmarks.sheet import MISSING, PEERS, Sheet, cell, mebibytes, plain, ratio, table
from benchmarks.workloads import HELD_OUT, ON_THE_CPU, WORKLOADS

STEPS = (*WORKLOADS, *HELD_OUT)
_AGREEMENT = 0.02  # bfloat16 keeps 8 bits, and the two libraries round in different places.
_GOAL = 0.94


def speed_ups(sheet: Sheet) -> dict[str, float]:
    """Each measured workload's speed-up over its fastest peer."""
    return {name: figure for name in STEPS if (figure := sheet.speed_up(name))}


def means(sheet: Sheet) -> str:
    """Sentences with the mean speed-ups, the workloads on which minidl is slower, and what the means lack."""
    found, parts = speed_ups(sheet), []
    for kind, names in (("tuned-on", WORKLOADS), ("held-out", HELD_OUT)):
        if figures := [found[name] for name in names if name in found]:
            parts.append(f"{statistics.geometric_mean(figures):.2f}× over {len(figures)} {kind} workloads")
    slower = ", ".join(f"{name} ({figure:.2f}×)" for name, figure in found.items() if figure < 1)
    text = f"The geometric mean of the speed-ups is {' and '.join(parts)}." if parts else ""
    text += f" minidl is slower on {slower}." * bool(slower)
    timed = [entry for entry in sheet.entries if entry["suite"] == "steps" and "us" in entry]
    if len({(entry["name"], entry["run"]) for entry in timed if entry["name"] in found}) > len(found):
        text += " The two libraries were timed in separate runs."
    if alone := {entry["name"] for entry in timed if entry["contender"] == "minidl"} - found.keys():
        text += f" PyTorch has not been timed on {len(alone)} of the workloads."
    return text.strip()


def _label(name: str) -> str:
    return f"{name} (held out)" if name in HELD_OUT else name


def steps(sheet: Sheet) -> str:
    def row(name: str) -> list[str]:
        times = [sheet.get("us", "steps", name, contender) for contender in ("minidl", *PEERS)]
        others = ("" if us is None else cell(us) for us in times[2:])
        return [_label(name), *map(cell, times[:2]), *others, cell(sheet.speed_up(name), "×", 2)]

    text = table(["µs per step", "minidl", *map(CONTENDERS.get, PEERS), "Speed-up"], map(row, STEPS))
    timed = [entry for entry in sheet.entries if entry["suite"] == "steps" and "us" in entry]
    if timed:
        spreads = {(one["us_max"] - one["us_min"]) / one["us"]: one for one in timed}
        widest = spreads[max(spreads)]
        text += f"\n\n{means(sheet)}\nThe widest spread between a case's runs was {max(spreads):.0%} of its median "
        text += f"({widest['name']}, {CONTENDERS[widest['contender']]})."
    return text


def losses(sheet: Sheet) -> str:
    def row(name: str) -> list[str]:
        ours, theirs = (sheet.get("losses", "steps", name, contender) for contender in ("minidl", "torch-compile"))
        falls = [f"{one[0]:.4f} → {one[-1]:.4f}" if one else MISSING for one in (ours, theirs)]
        if not (ours and theirs):
            return [name, *falls, MISSING]
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / max(theirs)
        return [name, *falls, f"{gap:.1e}" if gap <= _AGREEMENT else f"**{gap:.1e}: they disagree**"]

    return table(["Workload", "minidl's loss", "PyTorch's loss", "Largest relative difference"], map(row, STEPS))


def memory(sheet: Sheet) -> str:
    def row(name: str) -> list[str]:
        peaks = [sheet.get("peak_bytes", "steps", name, contender) for contender in ("minidl", "torch-compile")]
        return [_label(name), *map(mebibytes, peaks), cell(ratio(*peaks), "×", 2)]

    return table(["MiB", "minidl", CONTENDERS["torch-compile"], "minidl / torch.compile"], map(row, STEPS))


def kernels(sheet: Sheet) -> str:
    def row(name: str) -> list[str]:
        ours, *theirs = (sheet.get("us", "kernels", name, one) for one in ("minidl", "torch-eager", "torch-compile"))
        floor = sheet.get("floor_us", "kernels", name)
        return [name, *map(cell, (ours, *theirs, floor)), cell(ratio(ours, floor), "×", 2)]

    rate = ratio(sheet.get("least_bytes", "kernels", "copy"), sheet.get("us", "kernels", "copy"), 1e-6)
    header = ["µs", "minidl", "PyTorch eager", "torch.compile", "Floor", "minidl / floor"]
    return f"{table(header, map(row, KERNELS[1:]))}\n\nCopy rate: {cell(rate, ' TB/s', 2)}."


def sweep(found: dict[str, Any]) -> str:
    """The sweep's file, by family."""
    families: dict[str, list[tuple[float, float]]] = {}
    for one in found["shapes"]:
        if "error" not in one:
            ratios = one["us"] / one["torch_us"], one["us"] * found["bytes_per_us"] / one["bytes"]
            families.setdefault(one["family"], []).append(ratios)
    rows = []
    for family, measured in families.items():
        times, floors = zip(*measured)
        figures = statistics.geometric_mean(times), max(times), statistics.median(floors)
        counts = len(times), sum(time > 1 for time in times)
        rows.append([family, *map(str, counts), *(cell(figure, "×", 2) for figure in figures)])
    header = ["Family", "Shapes", "Slower", "minidl / PyTorch: mean", "worst", "minidl / floor: median"]
    failed = sum("error" in one for one in found["shapes"])
    origin = f"Measured on {plain(found['card'])} at commit {plain(found['commit'])}."
    return f"{table(header, rows)}\n\n{origin}" + f" {failed} shapes failed." * bool(failed)


def startup(sheet: Sheet) -> str:
    columns, rows = [(one, caches) for one in ("minidl", "torch-compile") for caches in ("empty", "warm")], []
    for name in WORKLOADS:
        seconds = [cell(sheet.get("seconds", "startup", name, *column), digits=2) for column in columns]
        rows.append([name, *(seconds if name in SMALL else [*seconds[:2], "", ""])])
    return table(["Seconds", "minidl, empty caches", "warm", "torch.compile, empty caches", "warm"], rows)


def _beside(sheet: Sheet, suite: str, names: Iterable[str], contenders: list[str], variants: Iterable[str]) -> str:
    """Milliseconds of each contender, and the first one's over the last one's. Rows that never ran are left out."""
    rows = []
    for variant in variants:
        for name in names:
            times = [sheet.get("us", suite, name, contender, variant) for contender in contenders]
            cells = [*(cell(ratio(us, 1000), digits=2) for us in times), cell(ratio(times[0], times[-1]), "×", 2)]
            if any(times):
                rows.append([f"{name} on {variant}" if variant else name, *cells])
    titles = [CONTENDERS[contender] for contender in contenders]
    return table(["ms", *titles, f"minidl / {titles[-1]}"], rows) if rows else "Not measured."


def eager(sheet: Sheet) -> str:
    return _beside(sheet, "eager", EAGER, ["minidl-eager", "torch-eager"], [""])


def cpu(sheet: Sheet) -> str:
    return _beside(sheet, "cpu", ON_THE_CPU, ["minidl", "torch-eager"], CPU_CORES)


def inference(sheet: Sheet) -> str:
    return _beside(sheet, "inference", ["resnet18", "mobilenet"], ["minidl", "torch-eager", "torch-onnx"], CPU_CORES)


def building(sheet: Sheet) -> str:
    return _beside(sheet, "building", ["gpt2"], ["minidl", "torch-eager"], CPU_CORES)


def growth(sheet: Sheet) -> str:
    measures = {
        "step": ("us", lambda us: cell(us, " µs")),
        "compilation": ("first_step_seconds", lambda seconds: cell(seconds, " s", 2)),
        "memory": ("peak_bytes", lambda count: cell(ratio(count, 2**20), " MiB")),
    }
    rows = []
    for name, (workload, _, size) in GROWTH.items():
        for measure, (field, written) in measures.items():
            small, large = (sheet.get(field, "growth", name, variant=variant) for variant in ("1x", "10x"))
            what = f"{workload}, {name} {size:,} → {10 * size:,}"
            rows.append([what, measure, written(small), written(large), cell(ratio(large, small), "×", 2)])
    return table(["What grows", "Measure", "Before", "After", "Growth"], rows)


def sampled(sheet: Sheet) -> str:
    rows = []
    for name, title in (("sampled", "500,000"), ("sampled-10m", "10,000,000")):
        entry = sheet.entry("sampled", name)
        rows.append([title, cell(entry.get("us")), mebibytes(entry.get("lifetime_peak_bytes"))])
    return table(["Classes", "µs per step", "Peak MiB"], rows)


def fit(sheet: Sheet) -> str:
    rows = []
    for name in SMALL:
        times = [sheet.get(field, "training", name, variant="fit") for field in ("bare_us", "us", "call_us")]
        rows.append([name, *map(cell, times), cell(ratio(*times[:2], 100), "%", 1)])
    return table(["µs per 256 images", "Bare step", "`fit`", "`fit` with its set-up", "`fit`'s rate"], rows)


def accuracy(sheet: Sheet) -> str:
    rows = []
    for name, script, variant in (("mlp", "mlp", "example"), ("cnn", "cnn", "example"), ("resnet9", "resnet", "race")):
        figure = ratio(sheet.get("accuracy", "training", name, variant=variant), 1, 100)
        rows.append([f"`examples/{script}.py`", cell(figure, "%", 2)])
    return table(["Recipe", "Test accuracy"], rows)


def race(sheet: Sheet) -> str:
    rows = []
    for contender in ("minidl", "torch-compile"):
        entry = sheet.entry("training", "resnet9", contender, "race")
        if "accuracies" not in entry:
            rows.append([CONTENDERS[contender], *[MISSING] * 4])
            continue
        seconds, reached = entry["epoch_ends"], [place for place, one in enumerate(entry["accuracies"]) if one >= _GOAL]
        cells = (
            [f"{seconds[reached[0]]:.2f}", f"{reached[0] + 1} of {len(seconds)}"] if reached else ["not reached", ""]
        )
        rows.append([CONTENDERS[contender], *cells, f"{seconds[-1]:.2f}", f"{entry['accuracy']:.2%}"])
    return table(["", "Seconds to 94%", "In epoch", "Seconds to the end", "Final accuracy"], rows)


def flat(sheet: Sheet) -> str:
    rows = []
    for variant, title in (("long", "Step 1,000 → step 100,000"), ("stream", "Streaming 1× → 10× the data")):
        for place in ("host", "device"):
            before, after = sheet.get(f"{place}_bytes", "training", "mlp", variant=variant) or (None, None)
            rows.append([title, place, mebibytes(before), mebibytes(after), cell(ratio(after, before), "×", 2)])
    return table(["Run", "Memory", "Before, MiB", "After, MiB", "Growth"], rows)


TABLES: tuple[Callable[[Sheet], str], ...] = (
    *(steps, losses, memory, eager, startup, kernels, cpu, inference, building, growth, sampled),
    *(fit, accuracy, race, flat),
)
