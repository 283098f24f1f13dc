"""The process-wide settings that a child takes over from its host."""

import copy
import sys
from contextlib import suppress
from functools import reduce
from typing import Any

import torch

# The older names for precision come first, since setting one of them also sets the newer ones.
_FLAGS = [
    *(f"cudnn.{flag}" for flag in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *(f"mkldnn.{flag}" for flag in ("enabled", "deterministic")),
    *(f"cuda.matmul.allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
    "cuda.matmul.allow_fp16_accumulation",
    "quantized.engine",
    "fp32_precision",
    *(f"{owner}.fp32_precision" for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul")),
    *(f"mkldnn{part}.fp32_precision" for part in ("", ".matmul", ".conv", ".rnn")),
]
_ATTENTIONS = ("flash", "mem_efficient", "math", "cudnn")


def read_settings() -> dict[str, Any]:
    settings: dict[str, Any] = {
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "attentions": [getattr(torch.backends.cuda, f"{k}_sdp_enabled")() for k in _ATTENTIONS],
        "flags": {path: value for path in _FLAGS if (value := _get(path)) is not None},
    }
    with suppress(RuntimeError):  # torch refuses the older question once a newer name has been set.
        settings["matmul"] = torch.get_float32_matmul_precision()
    if "fsspec.config" in sys.modules:
        settings["fsspec"] = copy.deepcopy(sys.modules["fsspec.config"].conf)
    return settings


def apply_settings(settings: dict[str, Any]) -> None:
    torch.set_default_dtype(settings["dtype"])
    torch.set_num_threads(settings["threads"])
    if settings["deterministic"]:
        torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
    for kind, is_enabled in zip(_ATTENTIONS, settings["attentions"], strict=True):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(is_enabled)
    if settings.get("matmul", "highest") != "highest":
        torch.set_float32_matmul_precision(settings["matmul"])
    for path, value in settings["flags"].items():
        if _get(path) != value:
            *owners, name = path.split(".")
            setattr(reduce(getattr, owners, torch.backends), name, value)
    if settings.get("fsspec"):
        from fsspec.config import conf

        conf.update(settings["fsspec"])


def _get(path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), torch.backends)
    except (AttributeError, RuntimeError):
        return None
