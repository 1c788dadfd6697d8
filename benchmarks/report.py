"""Write the results file's figures into docs/performance.md, its chart and the README's headline."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

from benchmarks import chart, results, tables
from benchmarks.sheet import Sheet, plain, table

_CHART = "performance.png"


def filled(text: str, places: dict[str, str], path: Path) -> str:
    """`text` with each place's content between its marks, `<!-- name -->` and `<!-- /name -->`."""
    for name, content in places.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        parts = re.split(f"{opening}.*?{closing}", text, flags=re.DOTALL)
        if len(parts) != 2 or text.count(opening) != 1:
            raise ValueError(f"{path} needs one {opening} and one {closing} after it. Put them where that part goes.")
        text = f"{opening}\n\n{content}\n\n{closing}".join(parts)
    return text


def _setup(sheet: Sheet) -> str:
    runs: dict[tuple[str, str, int], list[results.Entry]] = {}
    for entry in sheet.entries:
        runs.setdefault((entry["run"], entry["commit"], entry["cores"]), []).append(entry)
    rows = []
    for (run, commit, cores), entries in sorted(runs.items()):
        suites = Counter(entry["suite"] for entry in entries)
        machines = ", ".join(dict.fromkeys(plain(entry["card"]) for entry in entries if "card" in entry))
        rows.append(
            [run, plain(commit), machines, str(cores), ", ".join(f"{name} {count}" for name, count in suites.items())]
        )
    versions = sorted({pair for entry in sheet.entries for pair in entry.get("versions", {}).items()})
    parts = [
        f"Versions: {plain(', '.join(map(' '.join, versions)))}.",
        table(["Run", "Commit", "Measured on", "CPU cores", "Cases"], rows),
    ]
    failed = [entry for entry in sheet.entries if "error" in entry]
    if failed:
        rows = [[" ".join(filter(None, results.key(entry))), plain(entry["error"][:200])] for entry in failed]
        parts.append(table(["Failed case", "Error"], rows))
    return "\n\n".join(parts)


def _headline(sheet: Sheet) -> str:
    means = tables.means(sheet)
    lines = [f"Whole training steps in bfloat16 beside PyTorch's fastest mode, on {sheet.origin()}.", means]
    for name in ("mlp", "resnet50"):
        ours, theirs = (
            [sheet.get("seconds", "startup", name, contender, caches) for caches in ("empty", "warm")]
            for contender in ("minidl", "torch-compile")
        )
        if None not in ours:
            line = "The {}'s first step ends {:.1f} s after the process starts, and {:.1f} s with warm caches"
            peer = "" if None in theirs else " (`torch.compile`: {:.1f} s and {:.1f} s)".format(*theirs)
            lines.append(f"{line.format(name, *ours)}{peer}.")
    return "\n".join([*lines, "[Performance](docs/performance.md) has the method and every row."])


def write(entries: list[results.Entry], root: Path) -> str:
    """Rewrite the pages under `root`, and return the headline. If a mark is missing, nothing is written."""
    sheet, places = Sheet(entries), {}
    for make in tables.TABLES:
        text, origin = make(sheet), sheet.origin()
        places[make.__name__] = f"{text}\n\nMeasured on {origin}." if origin else text
    speed_ups, title = tables.speed_ups(sheet), f"Training steps on {sheet.origin()}".replace("\\", "")
    places |= {"setup": _setup(sheet), "chart": f"![The speed-up of each workload]({_CHART})"}
    if (sweep := root / "benchmarks" / "sweep.json").exists():
        places["sweep"] = tables.sweep(json.loads(sweep.read_text(encoding="utf-8")))
    pages = {root / "docs" / "performance.md": places, root / "README.md": {"headline": (headline := _headline(sheet))}}
    texts = {path: filled(path.read_text(encoding="utf-8"), own, path) for path, own in pages.items()}
    chart.draw(speed_ups, title, root / "docs" / _CHART)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return headline


def main(arguments: list[str] | None = None) -> int:
    """Write the report and print its headline."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=results.DEFAULT_PATH, help="the JSON file")
    parser.add_argument("--root", type=Path, default=Path(__file__).parent.parent, help="the folder of README.md")
    options = parser.parse_args(arguments)
    try:
        entries = results.read(options.results)
        if not entries:
            raise ValueError(f"{options.results} holds no results. Run python -m benchmarks first.")
        print(write(entries, options.root))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
