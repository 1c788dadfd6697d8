"""Looking figures up in the results, and writing them as table cells."""

import re
from collections.abc import Iterable
from typing import Any

from benchmarks import results

MISSING = "not measured"
PEERS = ("torch-compile", "torch-autotune", "torch-graph")


class Sheet:
    """The results. It notes the entries that are looked up, so that each table can say where its own came from."""

    def __init__(self, entries: list[results.Entry]) -> None:
        self.entries = entries
        self._by_key = {results.key(entry): entry for entry in entries}
        self._used: list[results.Entry] = []

    def entry(self, suite: str, name: str, contender: str = "minidl", variant: str = "") -> results.Entry:
        """A case's entry, which is empty if the case never ran."""
        self._used.append(self._by_key.get((suite, name, contender, variant), {}))
        return self._used[-1]

    def get(self, field: str, suite: str, name: str, contender: str = "minidl", variant: str = "") -> Any:
        """One figure of a case, or None."""
        return self.entry(suite, name, contender, variant).get(field)

    def speed_up(self, name: str) -> float | None:
        """The fastest peer's time for a step over minidl's."""
        theirs = min(filter(None, (self.get("us", "steps", name, peer) for peer in PEERS)), default=None)
        return ratio(theirs, self.get("us", "steps", name))

    def origin(self) -> str:
        """The machines and commits of the entries that were looked up since the last call."""
        used, self._used = [entry for entry in self._used if "card" in entry], []
        commits: dict[str, dict[str, None]] = {}
        for entry in sorted(used, key=lambda entry: entry["run"]):
            commits.setdefault(plain(entry["card"]), {})[plain(entry["commit"])] = None
        places = [f"{card} at commit{'s' * (len(own) > 1)} {' and '.join(own)}" for card, own in commits.items()]
        tiny = ", AT TINY SIZES THAT ONLY TEST THE BENCHMARK" * any(entry["small"] for entry in used)
        return " and on ".join(places) + tiny


def ratio(numerator: float | None, denominator: float | None, scale: float = 1) -> float | None:
    """`scale` times the quotient, if both were measured."""
    return None if numerator is None or not denominator else scale * numerator / denominator


def cell(figure: float | None, unit: str = "", digits: int = 0) -> str:
    """A figure with its unit."""
    return MISSING if figure is None else f"{figure:,.{digits}f}{unit}"


def mebibytes(count: int | None) -> str:
    """Bytes as a number of MiB."""
    return cell(ratio(count, 2**20), digits=1 if count and count < 2**27 else 0)


def plain(text: str) -> str:
    """Text from a machine or an exception, on one line and with no meaning in Markdown."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
