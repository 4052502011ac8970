"""Full-precision float32 arithmetic, whatever the caller has configured torch to do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_FULL_PRECISION = ("ieee", "none")


def _get_backends() -> list[Any]:
    """Return the backends whose float32 operators can run in TF32 or bfloat16."""
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]


def is_tf32_enabled() -> bool:
    """Return whether any backend now runs float32 matmuls or convolutions at reduced precision."""
    return any(backend.fp32_precision not in _FULL_PRECISION for backend in _get_backends())


def _restore_precision(backend: Any, precision: str) -> None:
    # The getter resolves "none" to the global setting. Keep that inheritance if it was in effect.
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


@contextmanager
def enforce_float32() -> Iterator[None]:
    """Disable TF32 and autocast, and restore the caller's settings on exit.

    TF32 keeps 10 bits of each input. It would affect both sides of the self-check equally, so the
    self-check cannot detect it.
    """
    with ExitStack() as stack:
        for backend in _get_backends():
            if backend.fp32_precision not in _FULL_PRECISION:
                stack.callback(_restore_precision, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
