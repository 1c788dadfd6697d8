"""Write docs/api.md and tests/public_names.txt from the package: `python tools/api.py`.

A name is public if one of `MODULES` lists it in `__all__`, and an attribute if its class's docstring ends by listing it
under `Attributes:`. Annotations are left out, since their text depends on the versions of Python and NumPy.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minidl.backend.cuda import source_module
from minidl.tensors.function import Context

ROOT = Path(__file__).parents[1]
MODULES = (
    "minidl",
    "minidl.modules",
    "minidl.modules.init",
    "minidl.functional",
    "minidl.costs",
    "minidl.optim",
    "minidl.optim.lr_scheduler",
    "minidl.training",
    "minidl.data",
    "minidl.models",
    "minidl.distributed",
    "minidl.onnx",
    "minidl.backend",
)
_INTERNAL_BASES = {"View", "Watched"}  # Their members are the backend's own.
_INTERNAL_CONSTRUCTORS = {"GPUArray", "Scalar"}  # They take the backend's own objects.
_ATTRIBUTES = "\n\nAttributes:\n"
_PLUMBING = {
    *("__init__", "__new__", "__init_subclass__", "__repr__", "__get__", "__getattr__", "__setattr__", "__delattr__"),
    *("__deepcopy__", "__getstate__", "__reduce__"),
}
# Objects that users are handed, and whose classes they never name.
_HANDED_OUT = {"minidl": {"Function.ctx": Context}, "minidl.backend": {"SourceModule.kernel": source_module.Function}}


class Entry(NamedTuple):
    """A public name, or a member of one. `doc` is empty if a member only `overrides` one that has a docstring."""

    name: str
    signature: str
    doc: str
    bases: tuple[str, ...] = ()
    members: tuple["Entry", ...] = ()
    overrides: bool = False


def _is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "minidl"


def _doc(value: Any) -> str:
    return inspect.cleandoc(value.__doc__ or "").partition(_ATTRIBUTES)[0]


def _attributes(kind: type) -> Iterator[Entry]:
    listed = inspect.cleandoc(kind.__doc__ or "").partition(_ATTRIBUTES)[2]
    for line in textwrap.dedent(listed).replace("\n    ", " ").splitlines():
        name, _, doc = line.partition(": ")
        yield Entry(name, "", doc)


def _signature(function: Any, bound: bool = False) -> str:
    listed = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in listed]))


def _members(kind: type, bases: list[type]) -> Iterator[Entry]:
    """The methods, properties and attributes of `kind` that it does not simply take from a public base."""
    seen = set(_PLUMBING)
    for owner in filter(_is_ours, kind.__mro__):
        inherited = owner.__name__ in _INTERNAL_BASES or any(issubclass(base, owner) for base in bases)
        if not inherited:
            yield from _attributes(owner)
        for name, member in vars(owner).get("_own_members", vars(owner)).items():  # Less what minidl.torch adds.
            private = name.startswith("_") and not name.endswith("__")
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if not (inherited or private or name in seen) and inspect.isfunction(function) and _is_ours(function):
                text = "" if isinstance(member, property) else _signature(function, type(member) is not staticmethod)
                yield Entry(name, text, _doc(function), overrides=any(hasattr(base, name) for base in bases))
            seen.add(name)


def _entry(name: str, value: Any, classes: set[type]) -> Entry:
    if inspect.isfunction(inspect.unwrap(value)):
        # A primitive takes *operands, so its docstring starts with the call.
        if spelled := re.fullmatch(rf"{name}\((.*?)\): (.*)", _doc(value)):
            return Entry(name, f"({spelled[1]}, /)", f"Gives {spelled[2]}")
        return Entry(name, _signature(value), _doc(value))
    kind = value if isinstance(value, type) else type(value)
    bases = [base for base in kind.__mro__[1:] if base in classes]
    if kind is not value or "." in name or name in _INTERNAL_CONSTRUCTORS:
        text = ""
    elif issubclass(kind, tuple):
        text = _signature(kind)
    else:
        text = _signature(kind.__init__, bound=True) if _is_ours(kind.__init__) else "()"
    members = tuple(sorted(_members(kind, bases)))
    return Entry(name, text, _doc(kind), tuple(base.__name__ for base in bases[:1]), members)


def entries() -> dict[str, list[Entry]]:
    """Every public name, by module."""
    named = {}
    for module in map(importlib.import_module, MODULES):
        names = {name: getattr(module, name) for name in module.__all__} | _HANDED_OUT.get(module.__name__, {})
        named[module.__name__] = {name: names[name] for name in sorted(sorted(names), key=str.lower)}
    values = [value for names in named.values() for value in names.values()]
    if missing := {value.__name__ for value in values if inspect.ismodule(value)} - set(MODULES):
        raise ValueError(f"The modules {sorted(missing)} are public. Add them to MODULES in {__file__}.")
    classes = {value for value in values if isinstance(value, type)}
    return {
        module: [_entry(name, value, classes) for name, value in names.items() if not inspect.ismodule(value)]
        for module, names in named.items()
    }


def public_names() -> str:
    """A line for each name and member, with its signature."""
    lines = []
    for module, found in entries().items():
        for one in found:
            lines.append(f"{module}.{one.name}{one.signature}" + "".join(f" < {base}" for base in one.bases))
            lines += [f"{module}.{one.name}.{member.name}{member.signature}" for member in one.members]
    return "\n".join(lines) + "\n"


def _markdown(doc: str) -> str:
    """A docstring with its `Args:` and `Raises:` as lists, and with stars in formulas kept as stars."""
    paragraphs = []
    for paragraph in doc.split("\n\n"):
        if paragraph.startswith(">>> "):
            paragraphs.append(f"```pycon\n{paragraph}\n```")
            continue
        title, _, rest = paragraph.partition("\n")
        if title in ("Args:", "Raises:"):
            item = r"- `\1`: " if title == "Args:" else r"- Raises `\1`: "
            paragraph = re.sub(r"^ {4}([\w*, ]+): ", item, rest, flags=re.MULTILINE).replace("\n" + " " * 8, "\n  ")
        if not paragraph.startswith("    "):
            paragraph = re.sub(r"`[^`]*`|([*<\[])", lambda match: f"\\{match[1]}" if match[1] else match[0], paragraph)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _section(one: Entry) -> list[str]:
    call = textwrap.fill(one.name + one.signature, 110, subsequent_indent="    ", break_on_hyphens=False)
    parts = [f"### {one.name}", *[f"```text\n{call}\n```"] * bool(one.signature), _markdown(one.doc)]
    parts += [f"A subclass of `{base}`." for base in one.bases]
    parts += ["Members:"] * any(member.doc for member in one.members)
    for member in one.members:
        if member.doc:
            text = textwrap.indent(_markdown(member.doc), "  ")
            parts.append(f"- `{member.name}{member.signature}`: {text.lstrip()}")
    return parts


def reference() -> str:
    """The text of docs/api.md."""
    parts = [
        "# API reference",
        "`python tools/api.py` writes this page from the docstrings. What it does not list is private, and may change.",
        "\n".join(f"- [{module}](#{module.replace('.', '')})" for module in MODULES),
    ]
    shown: dict[Entry, str] = {}
    for module, found in entries().items():
        parts += [f"## {module}", _markdown(_doc(importlib.import_module(module)))]
        for one in found:
            first = shown.setdefault(one, module)
            parts += _section(one) if first == module else [f"### {one.name}", f"The same as `{first}.{one.name}`."]
    return "\n\n".join(parts) + "\n"


FILES = {"docs/api.md": reference, "tests/public_names.txt": public_names}

if __name__ == "__main__":
    for path, make in FILES.items():
        (ROOT / path).write_text(make(), encoding="utf-8", newline="\n")
