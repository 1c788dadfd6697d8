"""Keeps the ranks' compiled steps together: either all record, or all replay what they once recorded together.

A rank whose own arguments are unchanged cannot see that another's shard has a new size, and NCCL wants graphs that were
captured together. So the ranks vote on each recording that one of them could use.
"""

from __future__ import annotations

import itertools
from typing import Any

from minidl.backend.core import recording
from minidl.distributed.ranks import Ranks

_RECORD = -1  # The vote of a rank that has no recording left to offer.

_turns = itertools.count()


class _Ballot:
    """Stands for one recording, by the number of its latest use, which is the same on all ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._used = ranks, next(_turns)

    def __call__(self) -> bool:
        chosen = _vote(self._ranks, self._used)
        if chosen:
            self._used = next(_turns)
        return chosen

    def common(self, offers: list[int]) -> set[int]:
        return set(offers).intersection(*self._ranks.exchange("the choice of a compiled plan", offers))


def _vote(ranks: Ranks, used: int) -> bool:
    """Whether all ranks offer this recording. Each offers its latest first, so one that any has passed is out."""
    while True:
        votes = ranks.exchange("the start of a compiled step", used)
        if used > min(votes) or used == max(votes):
            return used == min(votes)


def agree(ranks: Ranks, doing: str, value: Any = None) -> list[Any]:
    """Every rank's `value`, a fact such as a shape. In a recording the answer holds for every replay."""
    recorder = recording.current.recorder
    if recorder is not None and recorder.vote is None:
        _vote(ranks, _RECORD)
        recorder.vote = _Ballot(ranks)
    return ranks.exchange(doing, value)
