"""cuDNN's frontend, loaded so that it finds pip's libraries, and what its users share."""

import functools
import os
from typing import Any

from minidl._optional import require
from minidl.backend.core import dtypes
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.discovery import load_library

# The frontend opens these by name alone, which finds pip's copies only once they are loaded.
for _library in ("cudart", "cublasLt", "cudnn"):
    load_library(_library)
os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", "libcudart.so.13")  # PyTorch may have loaded another.
cudnn = require("cudnn", "cuda")

TYPES = {
    dtypes.float16: cudnn.data_type.HALF,
    dtypes.bfloat16: cudnn.data_type.BFLOAT16,
    dtypes.float32: cudnn.data_type.FLOAT,
    dtypes.float64: cudnn.data_type.DOUBLE,
}
REFUSALS = (cudnn.cudnnGraphNotSupportedError, RuntimeError)  # The second comes from a descriptor that is refused.


def version() -> int:
    """cuDNN's version."""
    return cudnn.backend_version()


@functools.cache
def handle_of(context: Context) -> Any:
    """The GPU's one handle. Hold the context's lock while it is used."""
    return cudnn.create_handle()
