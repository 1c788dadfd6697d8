"""Audits: a recording is replayed only once a second run of the Python has agreed with it, and only for so long."""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from minidl.compiler import trees
from minidl.compiler.guards import PLAIN, Guard, same
from minidl.compiler.programs import Signature
from minidl.compiler.reach import Path, Reach
from minidl.compiler.recorder import Recorder
from minidl.compiler.watcher import Line

_GROWTH = 8  # Each audit allows this many times more replays than the last.
_FOREVER = 2**62

USE_A_TENSOR = "Pass what changes as a float or tensor argument, or keep it in a tensor and write that with copy_()."
_RETURN_IT = "Return the value and store it outside, or write into an existing tensor with copy_()."
_DRAW_HERE = "Use md.rand, md.randn or md.randint, or draw outside and pass the values in."
_READ_OUTSIDE = "Read it outside and pass the value in. Make a large NumPy array a tensor, or read-only."


class Reason(NamedTuple):
    """Why a call runs the Python, and how to avoid it. It gets a warning when it comes `patience` times in a row."""

    text: str
    line: Line | None
    advice: str
    patience: int = 1


class Evidence:
    """What a recording keeps, to compare it with the next run of the same Python.

    Attributes:
        interval: How many replays it allows. It is 0 until a second run has agreed with it.
        unexplained: Whether it differs from an earlier run for no reason that a guard can see.
    """

    def __init__(
        self, recorder: Recorder, reach: Reach, signature: Signature, values: list[Any], stored: Path | None
    ) -> None:
        self.watcher, self._signature, self._lines = recorder.watcher, signature, recorder.lines
        self._plain = tuple(leaf if isinstance(leaf, PLAIN) else type(leaf) for leaf in trees.leaves(values))
        self._copies = recorder.copies  # They change a trace, but not what it computes.
        self._generators = reach.generators
        self.interval, self.unexplained, self._differed = 0, False, False
        self._obstacle = stored and Reason(f"it stores a tensor in `{stored.text}`", stored.line, _RETURN_IT)
        for path in sorted([*reach.unguarded, *reach.lost_closures()], key=lambda one: len(one.text))[:1]:
            self._obstacle = Reason(f"it uses `{path.text}`, which can change unseen", path.line, _READ_OUTSIDE)

    def generator_states(self) -> list[bytes]:
        """The states of the random generators within its reach."""
        return [pickle.dumps(generator) for generator, _ in self._generators]

    def audit(self, old: Evidence, states: list[bytes], broken: Guard | None) -> Reason | None:
        """Compare with a recording whose guards held as this one began. Allow replays, or return what is in the way.

        `states` are those of its generators back then, and `broken` is one of its guards that holds no longer.
        """
        for (_, path), before, now in zip(old._generators, states, old.generator_states(), strict=True):
            if before != now:
                return Reason(f"it draws from `{path.text}`", path.line, _DRAW_HERE)
        if self._obstacle:
            return self._obstacle
        if broken:
            return Reason(f"it changes {broken.what}", broken.line, _RETURN_IT)
        if self._copies != old._copies:
            return None
        mine, theirs = self._signature, old._signature
        if mine.structure != theirs.structure or mine.differences(theirs) or not same(self._plain, old._plain):
            # A first run may differ from the rest for good reason: it fills caches and sets flags.
            self._differed, self.unexplained = True, bool(old.interval or old._differed)
            place = mine.first_difference(theirs)
            line = self.watcher.line if place is None else self._lines[place]
            text = "it did something else although no value that can be watched had changed"
            text += f", so up to {old.interval} calls before this one may have used old values" * bool(old.interval)
            return Reason(text, line, _READ_OUTSIDE) if self.unexplained else None
        if self.watcher.ran_only_what(old.watcher):
            self.interval = _GROWTH * (old.interval or 1) if self.watcher.ran else _FOREVER
        return None
