"""What autocast does to each op's inputs. It is what it does to those of PyTorch's like op."""

from __future__ import annotations

from typing import Any

import torch

_CAST = torch.float16, torch.bfloat16, torch.float32


def _is_cast(x: Any, devices: tuple[str, ...]) -> bool:
    if not isinstance(x, torch.Tensor) or x.dtype not in _CAST:
        return False
    return x.device.type in devices and torch.is_autocast_enabled(x.device.type)


def lowered(x: Any) -> Any:
    return x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x, ("cpu", "cuda")) else x


def widened(x: Any) -> Any:
    return x.float() if _is_cast(x, ("cuda",)) else x
