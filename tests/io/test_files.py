"""Files keep what was saved, and a load changes everything or nothing."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

from minidl.io import load, save
from minidl.io.checkpoint import read_state

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", BFLOAT16, "float32", "float64"]
ODD_NAMES = [
    "a/b",
    "a",
    "a/b/c",
    "/",
    ".",
    "..",
    "",
    "%",
    "%2F",
    "%2E",
    "%25",
    " ",
    "wéight",
    "重み🙂",
    "a\0b",
    "x" * 999,
]
SUFFIXES = pytest.mark.parametrize("suffix", [".h5", ".safetensors"])


class Weights:
    """The least that counts as a model."""

    def __init__(self, **arrays):
        self.arrays = arrays

    def state_dict(self):
        return dict(self.arrays)

    def load_state_dict(self, mapping, strict=True):
        assert not strict or set(mapping) == set(self.arrays)
        for name, array in mapping.items():
            self.arrays[name][...] = array


class State:
    """Holds any tree, and raises `refusal` after taking a new one."""

    def __init__(self, tree=None, refusal=None):
        self.tree, self.refusal = tree, refusal

    def state_dict(self):
        return self.tree

    def load_state_dict(self, tree):
        self.tree = tree
        if self.refusal:
            raise self.refusal


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, float):
        assert repr(found) == repr(expected)
    else:
        assert found == expected


def assert_same_weights(found, expected):
    assert_same(sorted(found.items()), sorted(expected.items()))


@SUFFIXES
def test_every_dtype_and_shape_comes_back_bit_for_bit(tmp_path, suffix):
    random = np.random.default_rng(0)
    arrays = {
        f"{np.dtype(dtype)} {shape}": np.asarray(random.uniform(0, 100, shape)).astype(dtype)
        for dtype in DTYPES
        for shape in [(), (1,), (0,), (3, 0, 2), (2, 3, 4)]
    }
    arrays["special"] = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45], np.float32)
    save(tmp_path / f"m{suffix}", arrays)
    found = load(tmp_path / f"m{suffix}")
    assert_same_weights(found, arrays)
    assert all(array.flags.writeable for array in found.values())


@SUFFIXES
def test_strided_and_big_endian_arrays_keep_their_values(tmp_path, suffix):
    base = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"t": base.T, "r": base[::-1, ::2], "b": base.astype(">f4"), "s": np.broadcast_to(base[0, 0], (5, 4))}
    save(tmp_path / f"m{suffix}", arrays)
    assert_same_weights(load(tmp_path / f"m{suffix}"), {name: x.astype(np.float32) for name, x in arrays.items()})


@pytest.mark.parametrize("shape", [(1_100_003,), (1, 2, 1_100_003), (1031, 1033)])
def test_a_large_array_takes_little_more_than_its_own_size(tmp_path, shape):
    array = np.random.default_rng(0).random(shape, np.float32)
    save(tmp_path / "m.h5", {"w": array})
    assert_same(load(tmp_path / "m.h5")["w"], array)
    assert (tmp_path / "m.h5").stat().st_size < 1.01 * array.nbytes


@SUFFIXES
def test_odd_names_stay_distinct(tmp_path, suffix):
    arrays = {name: np.full(2, index) for index, name in enumerate(ODD_NAMES)}
    save(tmp_path / f"modèle 1{suffix}", arrays)
    assert_same_weights(load(tmp_path / f"modèle 1{suffix}"), arrays)


def test_odd_state_names_stay_distinct(tmp_path):
    names = [*ODD_NAMES, "\udcff", "tree"]
    save(tmp_path / "m.h5", {}, state={name: State({name: name}) for name in names})
    state = {name: State() for name in names}
    load(tmp_path / "m.h5", state=state)
    assert [owner.tree for owner in state.values()] == [{name: name} for name in names]


def test_five_thousand_tensors_keep_their_order(tmp_path):
    arrays = {f"layers.{index}.weight": np.full(2, index) for index in range(5000)}
    save(tmp_path / "m.h5", arrays)
    assert_same(load(tmp_path / "m.h5"), arrays)


def test_state_trees_come_back_exactly(tmp_path):
    tree = {
        "state": {0: {"step": np.array(3), "average": np.ones((2, 2), BFLOAT16)}, "0": np.zeros((0, 3)), -1: {}},
        "numbers": [0, -1, 2**53 + 1, -(2**128), 10**5000, 1.0, -0.0, 0.1, 5e-324, math.inf, -math.inf, math.nan],
        "scalars": (np.float64(0.5), np.float32(0.1), np.uint64(2**64 - 1), np.True_, BFLOAT16.type(3)),
        "other": [None, True, False, "", "é\0\ud83d\ude42🙂", (), [], ((),), {"array": "0"}, {"dict": []}, {2**70: 1}],
    }
    save(tmp_path / "m.h5", {}, State(tree), {"bare": State(7), "nothing": State(None)})
    optimizer, bare, nothing = State(), State(), State(1)
    load(tmp_path / "m.h5", Weights(), optimizer, {"bare": bare, "nothing": nothing})
    assert_same([optimizer.tree, bare.tree, nothing.tree], [tree, 7, None])


@pytest.mark.parametrize("leaf", [object(), {1, 2}, np.array(["text"]), np.array([None]), {1.5: 0}])
def test_what_would_need_pickle_is_named_and_not_saved(tmp_path, leaf):
    with pytest.raises(TypeError, match=r"state\['log'\]\['items'\]\[1\]"):
        save(tmp_path / "m.h5", {}, state={"log": State({"items": [0, leaf]})})
    assert not list(tmp_path.iterdir())


def test_h5py_alone_reads_the_documented_layout(tmp_path):
    weights = {"0.weight": np.eye(2, dtype=np.float32), "a/b%": np.array([1.5], BFLOAT16), ".": np.array(7)}
    save(tmp_path / "m.h5", weights, State({"lr": 0.5, "moments": (np.arange(3),)}))
    with h5py.File(tmp_path / "m.h5") as file:
        assert dict(file.attrs) == {"format": b"minidl", "format_version": 1}
        assert list(file["model"]) == ["0.weight", "a%2Fb%25", "%2E"]
        assert all(dataset.fletcher32 for dataset in [*file["model"].values(), *file["optimizer"].values()])
        assert file["model/0.weight"][...].tolist() == [[1, 0], [0, 1]]
        assert (file["model/a%2Fb%25"][0], file["model/a%2Fb%25"].attrs["dtype"]) == (0x3FC0, b"bfloat16")
        assert (file["model/%2E"][...].tolist(), file["model/%2E"].attrs["scalar"]) == ([7], 1)
        tree = json.loads(file["optimizer/tree"][...].tobytes())
        assert tree == {"dict": [["lr", 0.5], ["moments", {"tuple": [{"array": "0"}]}]]}
        assert file["optimizer/0"][...].tolist() == [0, 1, 2]


def test_a_stored_version_1_checkpoint_still_loads():
    optimizer, schedule = State(), State()
    weights = load(Path(__file__).with_name("version1.h5"), optimizer=optimizer, state={"a/schedule": schedule})
    assert_same(
        weights,
        {
            "0.weight": np.array([[0, 0.5, 1], [1.5, 2, 2.5]], np.float32),
            "0.bias": np.array([1.5, -2], BFLOAT16),
            "1.num_batches_tracked": np.array(7, np.int64),
            "masks/100%": np.array([True, False]),
        },
    )
    assert_same(optimizer.tree, {"state": {0: {"average": np.array([0.25, 4], np.float32)}}, "betas": (0.9, 0.999)})
    assert_same(schedule.tree, {"best": math.inf, "seed": 2**64 - 1, "mode": "min", "last": [None, np.float32(0.5)]})


def test_safetensors_files_pass_both_ways_with_pytorch(tmp_path):
    values = torch.tensor([[1.5, -2.0, 3.0], [0.0, 64.0, 0.125]])
    tensors = {
        str(dtype): values.to(dtype, copy=True) for dtype in (torch.bfloat16, torch.half, torch.float, torch.long)
    }
    safetensors.torch.save_file(tensors, tmp_path / "theirs.SafeTensors")
    arrays = load(tmp_path / "theirs.SafeTensors")
    assert arrays["torch.bfloat16"].dtype == BFLOAT16
    assert all(arrays[name].astype(float).tolist() == tensor.tolist() for name, tensor in tensors.items())
    save(tmp_path / "ours.safetensors", arrays)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours.safetensors"), tensors, rtol=0, atol=0)


def test_safetensors_refuses_what_it_cannot_hold(tmp_path):
    path = tmp_path / "m.safetensors"
    with pytest.raises(ValueError, match="only a model"):
        save(path, {}, State(1))
    with pytest.raises(ValueError, match="__metadata__"):
        save(path, {"__metadata__": np.ones(1)})
    safetensors.torch.save_file({"w": torch.zeros(2, dtype=torch.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match="F8_E4M3"):
        load(path)


@SUFFIXES
def test_missing_extra_and_misshapen_tensors_are_listed_together(tmp_path, suffix):
    save(tmp_path / f"m{suffix}", {"fits": np.ones(2), "wide": np.ones((2, 3)), "spare": np.ones(1)})
    model = Weights(fits=np.zeros(2), wide=np.zeros((3, 2)), needed=np.zeros(1))
    with pytest.raises(ValueError, match=r"(?s)'wide' is \(2, 3\).*\(3, 2\).*missing.*'needed'.*extra.*'spare'"):
        load(tmp_path / f"m{suffix}", model)
    with pytest.raises(ValueError, match="'wide'"):
        load(tmp_path / f"m{suffix}", model, strict=False)
    assert not any(array.any() for array in model.arrays.values())


def test_a_lenient_load_takes_the_shared_tensors_but_needs_one(tmp_path):
    save(tmp_path / "m.h5", {"fits": np.ones(2), "spare": np.ones(1)})
    model = Weights(fits=np.zeros(2), needed=np.zeros(1))
    load(tmp_path / "m.h5", model, strict=False)
    assert_same(model.arrays, {"fits": np.ones(2), "needed": np.zeros(1)})
    with pytest.raises(ValueError, match="'prefixed'"):
        load(tmp_path / "m.h5", Weights(prefixed=np.zeros(2)), strict=False)


@pytest.mark.parametrize("refusal", [ValueError, KeyboardInterrupt])
def test_a_refusal_rolls_every_object_back(tmp_path, refusal):
    save(tmp_path / "m.h5", {"w": np.ones(2)}, State("saved"), {name: State("saved") for name in "abc"})
    model, optimizer = Weights(w=np.zeros(2)), State({"moments": [np.arange(2)]})
    state = {"a": State("a"), "b": State("b", refusal("does not fit")), "c": State("c")}
    with pytest.raises(refusal, match="does not fit"):
        load(tmp_path / "m.h5", model, optimizer, state)
    assert_same([model.arrays, optimizer.tree], [{"w": np.zeros(2)}, {"moments": [np.arange(2)]}])
    assert [owner.tree for owner in state.values()] == ["a", "b", "c"]


@SUFFIXES
def test_asking_for_state_that_was_not_saved_loads_nothing(tmp_path, suffix):
    save(tmp_path / f"m{suffix}", {"w": np.ones(2)})
    model = Weights(w=np.zeros(2))
    with pytest.raises(ValueError, match=r"no optimizer and no state\['schedule'\]"):
        load(tmp_path / f"m{suffix}", model, State(), {"schedule": State()})
    assert not model.arrays["w"].any()


def test_one_state_is_read_without_the_rest(tmp_path):
    path, weight = tmp_path / "m.h5", np.arange(100.0)
    save(path, {"w": weight}, state={"run": State({"epoch": 3})})
    path.write_bytes(path.read_bytes().replace(weight.tobytes(), weight[::-1].tobytes()))
    assert read_state(path, "run") == {"epoch": 3}
    assert read_state(path, "other") is None
    with pytest.raises(ValueError, match="damaged.*/model/w"):
        load(path)


@SUFFIXES
def test_the_size_limit_holds_only_without_a_model(tmp_path, suffix):
    path = tmp_path / f"m{suffix}"
    save(path, {"a": np.ones(100), "b": np.ones(100)})
    with pytest.raises(ValueError, match="max_bytes=1600"):
        load(path, max_bytes=1599)
    assert len(load(path, max_bytes=1600)) == 2
    model = Weights(a=np.zeros(100), b=np.zeros(100))
    load(path, model, max_bytes=1)
    assert model.arrays["b"].all()


def test_a_namespace_carries_plain_values_and_loads_all_or_nothing(tmp_path):
    path, run = tmp_path / "m.h5", SimpleNamespace(epoch=0, stale=True)
    save(path, Weights(), state={"run": SimpleNamespace(epoch=3, losses=[0.5]), "list": State([1])})
    with pytest.raises(ValueError, match="cannot take a saved list"):
        load(path, Weights(), state={"run": run, "list": SimpleNamespace()})
    assert run == SimpleNamespace(epoch=0, stale=True)
    load(path, Weights(), state={"run": run})
    assert run == SimpleNamespace(epoch=3, losses=[0.5])
    with pytest.raises(TypeError, match="not its state"):
        load(path, Weights(), state={"run": {"epoch": 0}})


def test_mistaken_arguments_show_the_right_call(tmp_path):
    with pytest.raises(TypeError, match="path first"):
        save(Weights(), tmp_path / "m.h5")
    with pytest.raises(TypeError, match=r"state\['epoch'\] needs the methods"):
        save(tmp_path / "m.h5", Weights(), state={"epoch": 3})
    with pytest.raises(TypeError, match="must map names"):
        save(tmp_path / "m.h5", Weights(), state=State())
    for name in ("absent.h5", "absent.safetensors"):
        with pytest.raises(FileNotFoundError, match=name):
            load(tmp_path / name)


def test_importing_loads_no_file_or_image_library():
    code = "import sys, minidl.io, minidl.data; print(sorted({'h5py', 'safetensors', 'PIL'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True) == "[]\n"


def test_the_suffix_of_another_format_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="m.npz as HDF5"):
        save(tmp_path / "m.npz", {"a": np.ones(1)})
