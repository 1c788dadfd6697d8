"""`torch.utils.data`: data sets, samplers and the loader. Batches are made in this process, on the default device."""

import bisect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

import minidl as md
from minidl.tensors import Tensor
from minidl.torch._spelling import adapted, alias, publish, refused

Item = TypeVar("Item")


class Dataset(Generic[Item]):
    """Samples by number. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Item:
        raise NotImplementedError(f"{type(self).__name__} has no samples. Define __getitem__ and __len__.")

    def __add__(self, other: "Dataset[Item]") -> "ConcatDataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Item]):
    """A stream of samples. A subclass defines `__iter__`."""


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of tensors of one length."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(one) for one in tensors}) != 1:
            raise ValueError(f"TensorDataset needs tensors of one length but got {[one.shape for one in tensors]}.")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(one[index] for one in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Any]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[[self.indices[one] for one in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Any]):
    """Data sets end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        number = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[number][index - (self.cumulative_sizes[number - 1] if number else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def _permutation(count: int, generator: Any) -> list[int]:
    return adapted(md.randperm)(count, device="cpu", generator=generator).tolist()


def random_split(dataset: Any, lengths: Sequence[float], generator: Any = None) -> list[Subset]:
    """Random parts with no sample in common, of the given lengths or fractions."""
    total, sizes = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1):
        sizes = [math.floor(total * share) for share in lengths]
        sizes = [size + (number < total - sum(sizes)) for number, size in enumerate(sizes)]
    if sum(sizes) != total:
        raise ValueError(f"random_split needs lengths that add up to {total}, or to 1, but got {lengths}.")
    order = _permutation(total, generator)
    return [Subset(dataset, order[end - size : end]) for size, end in zip(sizes, itertools.accumulate(sizes))]


class Sampler(Generic[Item]):
    """An order of samples. A subclass defines `__iter__`."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source


class SequentialSampler(Sampler[int]):
    """0, 1, 2 and so on."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """A new random order for each pass."""

    def __init__(
        self, data_source: Any, replacement: bool = False, num_samples: int | None = None, generator: Any = None
    ) -> None:
        super().__init__(data_source)
        self.replacement, self.num_samples, self.generator = replacement, num_samples, generator

    def __iter__(self) -> Iterator[int]:
        count = len(self.data_source)
        if self.replacement:
            return iter(adapted(md.randint)(0, count, len(self), device="cpu", generator=self.generator).tolist())
        passes = (_permutation(count, self.generator) for _ in range(-(-len(self) // max(count, 1))))
        return itertools.islice(itertools.chain.from_iterable(passes), len(self))

    def __len__(self) -> int:
        return len(self.data_source) if self.num_samples is None else self.num_samples


class SubsetRandomSampler(RandomSampler):
    """`indices`, in a new random order for each pass."""

    def __init__(self, indices: Sequence[int], generator: Any = None) -> None:
        super().__init__(indices, generator=generator)
        self.indices = indices

    def __iter__(self) -> Iterator[int]:
        return (self.indices[place] for place in super().__iter__())


class WeightedRandomSampler(RandomSampler):
    """`num_samples` indices, drawn in proportion to `weights`."""

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True, generator: Any = None) -> None:
        super().__init__(weights, replacement, num_samples, generator)
        self.weights = md.tensor(weights, "float64", "cpu")

    def __iter__(self) -> Iterator[int]:
        drawn = adapted(md.multinomial)(self.weights, len(self), self.replacement, generator=self.generator)
        return iter(drawn.tolist())


class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` of what `sampler` gives."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number above 0 but is {batch_size!r}.")
        self.sampler, self.batch_size, self.drop_last = sampler, int(batch_size), drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        stream, least = iter(self.sampler), self.batch_size if self.drop_last else 1
        while len(batch := list(itertools.islice(stream, self.batch_size))) >= least:
            yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size


def default_collate(batch: Sequence[Any]) -> Any:
    """Samples as one of their kind whose tensors have a new first axis. Strings stay a sequence."""
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor):
        return md.stack(batch)
    if isinstance(first, np.ndarray | np.generic | numbers.Real):
        return md.tensor(np.stack(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"DataLoader cannot put a {type(first).__name__} in a batch. Convert it, or pass collate_fn.")
    columns = [default_collate(column) for column in zip(*batch, strict=True)]
    return getattr(first, "_make", list)(columns)


def _has_only_rows(dataset: Any) -> bool:
    read = getattr(type(dataset), "__getitem__", None)
    return read is TensorDataset.__getitem__ or (read is Subset.__getitem__ and _has_only_rows(dataset.dataset))


class DataLoader(Generic[Item]):
    """Batches of a data set. There are no worker processes, so the arguments about them have no effect."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self._streams = isinstance(dataset, IterableDataset)
        if self._streams + bool(shuffle) + (sampler is not None) + (batch_sampler is not None) > 1:
            raise ValueError("DataLoader takes only one of shuffle, sampler, batch_sampler and an IterableDataset.")
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.sampler = dataset if self._streams else sampler
        if batch_sampler is None and batch_size is not None:
            batch_sampler = BatchSampler(self.sampler, batch_size, drop_last)
        self.dataset, self.batch_size, self.drop_last, self.num_workers = dataset, batch_size, drop_last, num_workers
        self.batch_sampler, self.collate_fn = batch_sampler, collate_fn or default_collate

    def __iter__(self) -> Iterator[Any]:
        read = (lambda sample: sample) if self._streams else self.dataset.__getitem__
        if self.batch_sampler is None:
            samples = map(read, self.sampler)
            return samples if self.collate_fn is default_collate else map(self.collate_fn, samples)
        if self.collate_fn is default_collate and _has_only_rows(self.dataset):
            return (list(read([*map(int, indices)])) for indices in self.batch_sampler)  # One gather for each tensor.
        return (self.collate_fn([*map(read, indices)]) for indices in self.batch_sampler)

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)


_NAMES = {name: one for name, one in globals().items() if getattr(one, "__module__", "") == __name__ and name != "Item"}
publish(__name__, **_NAMES, **refused(__name__, "DistributedSampler"), get_worker_info=lambda: None)
alias(__name__, "dataset sampler dataloader distributed")
