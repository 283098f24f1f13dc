"""Writes docs/reference.md from the code. A test compares the two, to pin the public surface."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
MODULES = [
    *("asynctrain", "asynctrain.testing", "asynctrain.perf"),
    *("asynctrain_plugins", "asynctrain_plugins.stages", "asynctrain_plugins.llm"),
]
OPENING = """# Reference

Every public name and method, with its signature. No other module or name is for importing. The
other pages explain them and their attributes, and `asynctrain COMMAND --help` gives each command's
flags. `python tests/reference.py` writes this page.
"""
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
    about = " ".join(inspect.getdoc(value).partition("\n\n")[0].split())
    about = "" if dataclasses.is_dataclass(value) and about.startswith(f"{name}(") else about
    indents = {"initial_indent": "  ", "subsequent_indent": "  ", "break_on_hyphens": False}
    own = [f"  - `{each}`" for each in members(value)] if isinstance(value, type) else []
    return "\n".join([f"- **`{head}`**", *textwrap.wrap(about, 105, **indents), *own])


def render():
    parts = [OPENING]
    for module in map(importlib.import_module, MODULES):
        entries = [entry(name, getattr(module, name)) for name in module.__all__]
        parts += [f"## {module.__name__}\n", "\n".join(entries) + "\n"]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
