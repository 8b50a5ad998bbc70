"""What autocast does to each op's inputs. It is what it does to those of PyTorch's like op."""

from __future__ import annotations

from typing import Any

import torch

_CAST = torch.float16, torch.bfloat16, torch.float32


def _is_cast(x: Any, devices: tuple[str, ...] = ("cpu", "cuda")) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _CAST:
        return False
    return x.device.type in devices and torch.is_autocast_enabled(x.device.type)


def lowered(*inputs: Any) -> list[Any]:
    return [x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x for x in inputs]


def widened(*inputs: Any) -> list[Any]:
    return [x.float() if _is_cast(x, ("cuda",)) else x for x in inputs]


def like_the_caches(q: Any, k_cache: Any, v_cache: Any) -> list[Any]:
    """A cache of 16 bits keeps its type, since a cast would copy all of it at every step."""
    if _is_cast(q) and _is_cast(k_cache) and k_cache.dtype.itemsize == 2:
        return [q.to(k_cache.dtype), k_cache, v_cache]
    return lowered(q, k_cache, v_cache)
