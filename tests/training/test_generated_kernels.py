"""Without a GPU: the CUDA of a whole run compiles, and as host C++ it gives what NumPy gives."""

import shutil

import numpy as np
import pytest
from backend.codegen.host import Host, one_source, programs_for
from backend.codegen.trials import capture
from jobs import mlp, trainer_of

import minidl as md
from minidl import costs, data
from minidl.backend.cuda.compiler import compile_source


def whole_run():
    images, labels = np.random.default_rng(0).integers(256, size=(32, 3, 6, 6), dtype="uint8"), np.arange(32) % 3
    trainer = trainer_of(mlp(features=108), costs.CrossEntropy([1, 2, 3]), metrics=["accuracy"], accumulate=2)
    augment = data.Augment(1 / 255, [0.4, 0.5, 0.6], 0.3, flip=True, shift=1, cutout=2)
    trainer.fit(images, labels, batch_size=16, augment=augment, validation=(images[:16], labels[:16]))
    data.Augment(crop=(0.5, 1), rotate=9, contrast=0.2, hue=0.1, mixup=1, cutmix=1).mix(md.tensor(images))


@pytest.mark.skipif(not shutil.which("g++"), reason="no g++")
def test_the_kernels_of_a_run_compile_and_agree_with_numpy(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path))
    trials = capture(whole_run)
    programs = [program for trial in trials for program in programs_for(trial, True)]
    assert compile_source(one_source(programs)[0], "sm_90").startswith(b"\x7fELF")
    Host(programs, tmp_path).run(trials, planned=True)
