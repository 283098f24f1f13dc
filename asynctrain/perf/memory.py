"""Estimating the memory that a measurement needs, and measuring what it used."""

import re
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from ..torch_compat import base_of
from .workload import Settings, make_batch, make_recipe

_META = torch.device("meta")


def too_large(settings: Settings, why: str, fits: float) -> MemoryError:
    """Return an error that suggests a batch size of at most `fits`."""
    size = int(fits // settings.replicas * settings.replicas)
    fix = f"Lower the batch size, as in --batchSize {size}"
    if size < 1:
        fix = "No lower batch size would fit: use a smaller model, float, or fewer replicas"
    return MemoryError(f"a batch of {settings.batch_size} is too large for memory: {why}. {fix}")


def is_exhausted(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("allocate memory", "bad_alloc", "not enough mem"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def check_room(settings: Settings, where: torch.device) -> None:
    """Raise MemoryError if a CPU run is not expected to fit.

    Linux overcommits memory, so the process would otherwise be killed later with no message.
    """
    if where.type == "cpu":
        (fixed, per_row), room = estimate(settings), _available()
        if (needed := fixed + per_row * settings.batch_size) > room:
            why = f"it needs about {needed / 1e9:,.1f} GB, and {room / 1e9:,.1f} GB are free"
            raise too_large(settings, why, (0.7 * room - fixed) / per_row)


def estimate(settings: Settings) -> tuple[int, int]:
    """Estimate the CPU bytes for the weights and for each row of a batch.

    It runs a forward pass on the meta device, which computes and allocates nothing.
    """
    kept: dict[int, Tensor] = {}
    scratch = [0]

    def keep(tensor: Tensor) -> None:
        whole = tensor if (base := base_of(tensor)) is None else base
        if not isinstance(whole, nn.Parameter):
            kept[id(whole)] = whole

    def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        scratch.append(3 * output.nbytes)  # The output's gradient, and the kernel's own copies.
        if isinstance(layer, nn.Conv2d) and output.dtype is torch.float64:
            scratch[-1] += output[:, 0].nbytes * layer.weight[0].numel()  # The unrolled input.

    with _META:
        model = make_recipe(settings).model()
    for layer in model.modules():
        layer.register_forward_hook(note)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
        model(make_batch(settings, 2, _META)[0])
    per_row = (sum(tensor.nbytes for tensor in kept.values()) + max(scratch)) // 2
    weights = sum(parameter.nbytes for parameter in model.parameters())
    copies = 3 if settings.sync else 2
    return copies * weights * settings.replicas, per_row


def reset_peak(where: torch.device) -> None:
    if _counts_its_memory(where):
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(where)
    elif sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak(where: torch.device) -> int:
    """Return the peak bytes of a GPU's tensors, or else the whole process's, or 0 if unknown."""
    if _counts_its_memory(where):
        return torch.accelerator.max_memory_allocated(where)
    if sys.platform == "linux":  # Unlike getrusage, this can be reset, and is not inherited.
        return _kilobytes("/proc/self/status", "VmHWM")
    try:
        import resource
    except ImportError:  # On Windows.
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _counts_its_memory(where: torch.device) -> bool:
    return hasattr(torch.get_device_module(where), "max_memory_allocated")


def _available() -> float:
    room = float("inf")
    with suppress(OSError):
        room = _kilobytes("/proc/meminfo", "MemAvailable")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's cgroup limit.
        with suppress(OSError, ValueError):
            ceiling = int(Path("/sys/fs/cgroup", limit).read_text())
            room = min(room, ceiling - _kilobytes("/proc/self/status", "VmRSS"))
    return room


def _kilobytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())[0])
