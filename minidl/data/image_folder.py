"""A folder of images that is decoded as it is used, so that its size does not matter."""

from __future__ import annotations

import array
import collections
import copy
import hashlib
import itertools
import math
import operator
import os
import statistics
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import images
from minidl.data.decoders import Decoders
from minidl.data.folders import only_part

_MEASURED = 64  # Images, spread over the folder, that give the default size.
_CHUNK = 32  # Images in one job of a worker.


class ImageFolder:
    """`folder/<class>/<image>` as a data set for `Trainer`. Sample i is (uint8 pixels (C, H, W), label).

    It finds and converts images as `read_images` does, which also explains `size` and `classes`.

    Args:
        channels: 3 for RGB, or 1 for grey.
        cache: A folder that keeps decoded pixels for later epochs and runs. Changing any image starts a new file.
        workers: How many processes decode; by default one for each core, up to 16. With 0 the caller does.
        skip_unreadable: Whether to decode every image now and leave out those that fail, in place of raising later.

    Attributes:
        classes: The class names, in label order.
        labels: Each sample's label.
        shape_of_sample: (channels, height, width).
        skipped: The files that were left out.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        size: int | tuple[int, int] | None = None,
        channels: int = 3,
        classes: Sequence[str] | None = None,
        *,
        cache: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        images.check_format(size, channels)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._workers = min(cores, 16) if workers is None else operator.index(workers)
        self._decoders = Decoders(self._workers) if self._workers else None
        root = Path(folder).expanduser().absolute()
        self._root = only_part(root) if classes is None else root
        listing, self.classes = images.list_images(self._root, classes)
        # One string of bytes, since an object for each path would take ten times the memory.
        names, labels, digest = bytearray(), array.array("q"), hashlib.sha256()
        for path, label in listing:
            names += os.fsencode(path.relative_to(self._root)) + b"\0"
            labels.append(label)
            if cache is not None:
                with suppress(FileNotFoundError):  # A broken link is reported when it is read.
                    digest.update(repr(((found := path.stat()).st_size, found.st_mtime_ns)).encode())
        self._names, self._ends = names, np.flatnonzero(np.frombuffer(names, np.uint8) == 0)
        self.labels = np.asarray(labels)
        self._files = np.arange(len(self.labels))  # Each sample's number among the files.
        size = self._usual_size() if size is None else size
        self.shape_of_sample: tuple[int, ...] = (channels or 3, *np.broadcast_to(size, 2).tolist())
        self._white = [0]  # It takes a look at every file, so it waits until one needs it. Subsets share the list.
        self._cache = None
        if cache is not None:
            digest.update(repr((self._root, self.shape_of_sample)).encode() + names)
            self._cache = Path(cache).expanduser().absolute() / f"{digest.hexdigest()[:24]}.pixels"
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            self._cache.touch()
        self.skipped: list[Path] = []
        if skip_unreadable:
            self._skip_unreadable()

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        file = self._files[operator.index(index)]
        return self._checked(file, *self._read([file], None)), int(self.labels[index])

    def subset(self, samples: Any) -> ImageFolder:
        """The samples with these numbers, or under this mask. They keep their labels, and share workers and cache."""
        part = copy.copy(self)
        part._files, part.labels = self._files[samples], self.labels[samples]
        return part

    def path(self, index: int) -> Path:
        """The file of a sample."""
        return self._path(self._files[index])

    def _path(self, file: int) -> Path:
        return self._root / os.fsdecode(bytes(self._names[self._ends[file - 1] + 1 if file else 0 : self._ends[file]]))

    def _usual_size(self) -> tuple[int, int]:
        sizes = []
        for path in map(self._path, self._files[:: -(-len(self) // _MEASURED)]):
            with suppress(ValueError):
                sizes.append(images.measure(path))
        heights, widths, _ = zip(*sizes or [images.measure(self.path(0))])
        return statistics.median_low(heights), statistics.median_low(widths)

    def _job(self, file: int) -> tuple[Any, ...]:
        return self._path(file), *self.shape_of_sample, self._white[0]

    def _checked(self, file: int, pixels: np.ndarray | None) -> np.ndarray:
        """What a worker could not read is tried here, where the program's Pillow plug-ins are, and errors are seen."""
        if pixels is None:
            path, channels, height, width, white = self._job(file)
            pixels, largest = images.decode(path, channels, height, width, white or 65535)
            if 0 < largest <= 255 and not white:
                self._white[0] = images.white_of(map(self._path, range(len(self._ends))))
                return self._checked(file, None)
        return pixels

    def _read(self, files: Any, decoders: Decoders | None) -> list[Any]:
        """Each file's pixels, or None. A record in the cache counts only if its checksum is right."""
        found: list[Any] = [None] * len(files)
        length = math.prod(self.shape_of_sample) + 4
        with open(self._cache or os.devnull, "r+b", buffering=0) as cache:
            for place, file in enumerate(files if self._cache else ()):
                record = os.pread(cache.fileno(), length, int(file) * length)
                if record[-4:] == _checksum(record[:-4]) and len(record) == length:
                    found[place] = np.frombuffer(record, np.uint8)[:-4].reshape(self.shape_of_sample).copy()
            missing = [place for place, pixels in enumerate(found) if pixels is None]
            jobs = [self._job(files[place]) for place in missing]
            for place, pixels in zip(
                missing, decoders.decode(jobs) if decoders and jobs else map(images.attempt, jobs)
            ):
                found[place] = pixels
                if self._cache and pixels is not None:
                    os.pwrite(cache.fileno(), (raw := pixels.tobytes()) + _checksum(raw), int(files[place]) * length)
        return found

    def _stream(self, files: np.ndarray, ahead: int) -> Iterator[tuple[int, Any]]:
        """Each file with its pixels, in order, while the workers decode at least `ahead` more."""
        chunks = (files[start : start + _CHUNK] for start in range(0, len(files), _CHUNK))
        if (decoders := self._decoders) is None:
            yield from (pair for chunk in chunks for pair in zip(chunk, self._read(chunk, None)))
            return
        jobs = ((chunk, decoders.pool.submit(self._read, chunk, decoders)) for chunk in chunks)
        waiting = collections.deque(itertools.islice(jobs, ahead // _CHUNK + 2 * self._workers))
        while waiting:
            chunk, job = waiting.popleft()
            waiting.extend(itertools.islice(jobs, 1))
            yield from zip(chunk, job.result())

    def _batches(self, batches: list[np.ndarray]) -> Iterator[dict[str, Any]]:
        stream = self._stream(self._files[np.concatenate(batches)], len(batches[0])) if batches else iter(())
        for rows in batches:
            pixels = [self._checked(*pair) for pair in itertools.islice(stream, len(rows))]
            yield {"x": np.stack(pixels), "y": self.labels[rows]}

    def _skip_unreadable(self) -> None:
        kept = np.zeros(len(self), bool)
        for file, pixels in self._stream(self._files, 0):
            with suppress(ValueError):
                kept[file] = self._checked(file, pixels) is not None
        self.skipped = [*map(self._path, self._files[~kept])]
        self._files, self.labels = self._files[kept], self.labels[kept]
        if self.skipped:
            listed = ", ".join(map(str, self.skipped[:5]))
            warnings.warn(f"Skipped {len(self.skipped)} unreadable images (see .skipped): {listed}", stacklevel=3)


def _checksum(raw: bytes) -> bytes:
    return (zlib.crc32(raw) | 1).to_bytes(4)  # Never zeros, which is how a part that was not written reads.
