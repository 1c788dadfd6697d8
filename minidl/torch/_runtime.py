"""Devices, precision, seeds and compilers: `torch.cuda`, `torch.amp`, `torch.backends`, `torch.jit` and their like."""

import contextlib
import typing
from types import SimpleNamespace
from typing import Any

import minidl as md
from minidl.autograd.modes import modes, setting
from minidl.backend.core import dtypes
from minidl.backend.devices import cpu
from minidl.torch._creation import tensor_types
from minidl.torch._spelling import COLLECTIVE, alias, publish, refused
from minidl.torch._types import DefaultGenerator, as_device, as_dtype, device


def _has_gpu() -> bool:
    return md.get_device() != "cpu"


def _current_gpu() -> int:
    return device(md.get_device()).index or 0


def _named(name: Any) -> str | None:
    return None if name is None else as_device(name)


def _unchanged(value: Any = None, *args: Any, **named: Any) -> Any:
    """For decorators and compilers that change no result: what they are given, with or without parentheses."""
    return value if callable(value) else _unchanged


def _nothing(*args: Any, **named: Any) -> None:
    """For settings of speed that minidl chooses itself."""


def autocast(device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None) -> setting:
    """`md.autocast`, by default in float16 on a GPU and bfloat16 on the CPU. One for a missing GPU does nothing."""
    on_gpu = device(device_type).type == "cuda"
    if on_gpu and not _has_gpu():
        return setting()
    dtype = ("float16" if on_gpu else "bfloat16") if dtype is None else dtype
    return md.autocast(dtype if enabled else None)


class GradScaler(md.optim.LossScaler):
    """`LossScaler`, which may be given a kind of device first."""

    def __init__(self, *args: Any, device: str = "cuda", **named: Any) -> None:
        if args and isinstance(args[0], str):
            device, args = args[0], args[1:]
        super().__init__(*args, **named)
        self.enabled = self.enabled and (device == "cpu" or _has_gpu())

    unscale_ = md.optim.LossScaler.unscale

    def is_enabled(self) -> bool:
        """Whether it scales."""
        return self.enabled


def manual_seed(seed: int) -> DefaultGenerator:
    """Restart minidl's random stream."""
    return DefaultGenerator().manual_seed(seed)


def _set_default_dtype(dtype: Any) -> None:
    if as_dtype(dtype) != dtypes.float32:
        raise NotImplementedError(f"The default dtype is always float32. Pass dtype={dtype}, or call model.to(dtype).")


def _assert(condition: Any, message: str) -> None:
    assert condition, message


def download(url: str, *args: Any, **named: Any) -> Any:
    """Model files import this whether or not they call it."""
    raise NotImplementedError(f"minidl downloads nothing. Fetch {url}, convert it to safetensors, and use torch.load.")


class _Products:
    @property
    def allow_tf32(self) -> bool:
        return md.allow_tf32.enabled

    @allow_tf32.setter
    def allow_tf32(self, enabled: bool) -> None:
        md.allow_tf32(enabled)


SETTINGS: dict[str, Any] = {
    "autocast": autocast,
    "is_autocast_enabled": lambda device_type="cuda": modes.autocast is not None,
    "manual_seed": manual_seed,
    "initial_seed": lambda: md.random_state.state_dict()["seed"],
    "get_rng_state": lambda: md.tensor([*md.random_state.state_dict().values()], device="cpu"),
    "set_rng_state": lambda state: md.random_state.load_state_dict(dict(zip(("seed", "draws"), state.tolist()))),
    "get_default_dtype": lambda: dtypes.float32,
    "set_default_dtype": _set_default_dtype,
    "get_default_device": lambda: device(md.get_device()),
    "set_default_device": lambda name: md.set_device(as_device(name)),
    "set_float32_matmul_precision": lambda precision: md.allow_tf32(precision != "highest"),
    "compile": _unchanged,  # md.compile wraps a whole step, and its results have no gradients.
    "_assert": _assert,
    "set_num_threads": cpu.limit_threads,
    **dict.fromkeys(("use_deterministic_algorithms", "set_printoptions"), _nothing),
}
_MIXED = {"GradScaler": GradScaler, "custom_fwd": _unchanged, "custom_bwd": _unchanged}
_ABSENT = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)

publish("minidl.torch.amp", autocast=autocast, **_MIXED)
publish("minidl.torch.random", **{name: one for name, one in SETTINGS.items() if "seed" in name or "rng" in name})
publish(
    "minidl.torch.cuda",
    **tensor_types("cuda"),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: manual_seed(seed) if _has_gpu() else None),
    is_available=_has_gpu,
    is_bf16_supported=_has_gpu,
    device_count=lambda: int(_has_gpu()),  # A process uses one GPU. minidl.distributed starts one for each.
    current_device=_current_gpu,
    set_device=lambda name: md.set_device(as_device(name)),
    synchronize=lambda device=None: md.synchronize(_named(device)),
    empty_cache=md.empty_cache,
    memory_allocated=lambda device=None: md.memory_stats(_named(device))["allocated"],
    memory_reserved=lambda device=None: md.memory_stats(_named(device))["reserved"],
    max_memory_allocated=lambda device=None: md.memory_stats(_named(device))["peak"],
)
publish("minidl.torch.cuda.amp", autocast=lambda enabled=True, dtype=None: autocast("cuda", dtype, enabled), **_MIXED)
publish(
    "minidl.torch.accelerator",
    is_available=_has_gpu,
    current_accelerator=lambda check_available=False: device("cuda") if _has_gpu() else None,
)
publish("minidl.torch.backends", mps=_ABSENT)
publish("minidl.torch.backends.cuda", matmul=_Products(), sdp_kernel=lambda **kernels: contextlib.nullcontext())
publish("minidl.torch.backends.cudnn", is_available=_has_gpu, enabled=True, benchmark=True, deterministic=True)
publish(
    "minidl.torch.jit",
    **dict.fromkeys(("script", "ignore", "unused", "export", "_script_if_tracing", "_overload_method"), _unchanged),
    **dict.fromkeys(("is_scripting", "is_tracing"), lambda: False),
    annotate=lambda kind, value: value,
    Final=typing.Final,
)
publish(
    "minidl.torch.jit.annotations", **{name: getattr(typing, name) for name in ("Dict", "List", "Optional", "Tuple")}
)
publish("minidl.torch.hub", load_state_dict_from_url=download)
publish("minidl.torch.compiler", disable=_unchanged, is_compiling=lambda: False, is_exporting=lambda: False)
publish("minidl.torch.fx", wrap=lambda function: function)
# Model files ask whether they run in many processes. Those that do start them need minidl.distributed.
publish("minidl.torch.distributed", is_available=lambda: False, is_initialized=lambda: False)
publish("minidl.torch.onnx", is_in_onnx_export=lambda: False)
for _name, _lacking in {"distributed": COLLECTIVE, "multiprocessing": "spawn Process Pool", "onnx": "export"}.items():
    publish(f"minidl.torch.{_name}", **refused(f"minidl.torch.{_name}", _lacking))
alias("minidl.torch.amp", "autocast_mode grad_scaler")
alias("minidl.torch.cuda.amp", "autocast_mode grad_scaler")
