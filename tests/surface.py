"""Writes surface.txt from the code. A test compares the two, to pin the public surface."""

import importlib
import inspect
import re
from pathlib import Path

PIN = Path(__file__).with_suffix(".txt")
MODULES = [
    *("asynctrain", "asynctrain.testing", "asynctrain.perf"),
    *("asynctrain_plugins", "asynctrain_plugins.stages", "asynctrain_plugins.llm"),
]
MADE_FOR_YOU = {
    "Run",
    "Context",
    "DeltaGroup",
    "Update",
    "Predictor",
    "Ticket",
    "Follower",
    "Episode",
}


def signature(function):
    parameters = [
        each.replace(annotation=each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    text = re.sub(
        r"<function .*? at 0x\w+>|<factory>|Ellipsis", "...", str(inspect.Signature(parameters))
    )
    return text.replace("(/, ", "(").replace("(/)", "()")


def call(name, function):
    return "await " * inspect.iscoroutinefunction(function) + name + signature(function)


def members(kind):
    """Those of its own and of its private bases, less a plugin's handlers and overrides."""
    public = [getattr(m, n) for m in map(importlib.import_module, MODULES) for n in m.__all__]
    bases = [base for base in kind.__mro__[1:] if base in public or "asynctrain" not in str(base)]
    for name in sorted(set(dir(kind)) - {name for base in bases for name in dir(base)}):
        value = inspect.getattr_static(kind, name)
        is_field = name in getattr(kind, "__dataclass_fields__", ())
        if not (name.startswith("_") or is_field or hasattr(value, "interests")):
            yield call(name, value) if inspect.isfunction(value) else name


def entry(name, value):
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    is_protocol = getattr(value, "_is_protocol", False)
    head = name if is_error or is_protocol or name in MADE_FOR_YOU else call(name, value)
    own = members(value) if isinstance(value, type) else []
    return "\n    ".join([head, *own]) + "\n"


def render():
    return "".join(
        f"{module.__name__}.{entry(name, getattr(module, name))}"
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    )


if __name__ == "__main__":
    PIN.write_text(render())
