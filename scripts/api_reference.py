"""Write docs/reference.md from the docstrings of every name in a public module's ``__all__``.

    python scripts/api_reference.py

The source is parsed and not imported, so signatures read as they were written, under any version of torch.
"""

import ast
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"
WIDTH = 100
INTRODUCTION = """\
# API reference

`scripts/api_reference.py` writes this page from the docstrings. `stagewise` has what a training loop needs, and its
packages add what a framework or a tool needs. A name that is not listed here is internal.
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A class, a function or an assignment, which is documented by a string on the next line."""

    module: str
    name: str
    node: ast.stmt
    docstring: str | None


def source_file(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def parse(module: str) -> ast.Module:
    return ast.parse(source_file(module).read_text())


def definitions(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
    found = {}
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, Function | ast.ClassDef):
            if not any(name.endswith(".setter") for name in decorators(node)):
                found[node.name] = Definition(module, node.name, node, ast.get_docstring(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            has_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            found[name] = Definition(module, name, node, inspect.cleandoc(following.value.value) if has_text else None)
    return found


def decorators(node: Function | ast.ClassDef) -> list[str]:
    return [ast.unparse(decorator) for decorator in node.decorator_list]


def exports(module: str) -> list[str]:
    listed = definitions(module, parse(module).body).get("__all__")
    return ast.literal_eval(listed.node.value) if listed else []


def public_modules() -> list[str]:
    parts = [f"stagewise.{path.stem}" for path in sorted((ROOT / "stagewise").glob("[!_.]*"))]
    parts += [
        f"stagewise.integrations.{path.stem}" for path in sorted((ROOT / "stagewise/integrations").glob("[!_.]*"))
    ]
    return ["stagewise", *(part for part in parts if source_file(part).exists() and exports(part))]


def resolve(module: str, name: str) -> Definition:
    """Follow imports, those under ``TYPE_CHECKING`` too, to where a name is defined."""
    if found := definitions(module, parse(module).body).get(name):
        return found
    for node in ast.walk(parse(module)):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                return resolve(node.module, alias.name)
    raise LookupError(f"{module} exports {name}, and neither defines nor imports it")


def members(owner: Definition) -> dict[str, Definition]:
    return definitions(owner.module, owner.node.body) if isinstance(owner.node, ast.ClassDef) else {}


def public_methods(owner: Definition) -> list[Definition]:
    methods = [member for member in members(owner).values() if isinstance(member.node, Function)]
    return [method for method in methods if not method.name.startswith("_")]


def parameters(function: Function) -> Iterator[str]:
    spec = function.args
    positional = [*spec.posonlyargs, *spec.args]
    defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield parameter(argument, default)
        if argument in spec.posonlyargs[-1:]:
            yield "/"
    if spec.vararg or spec.kwonlyargs:
        yield "*" + (ast.unparse(spec.vararg) if spec.vararg else "")
    yield from map(parameter, spec.kwonlyargs, spec.kw_defaults)
    if spec.kwarg:
        yield f"**{ast.unparse(spec.kwarg)}"


def parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


def signature(name: str, function: Function) -> str:
    listed = list(parameters(function))
    result = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    if any(decorator.endswith("property") for decorator in decorators(function)):
        return name + result.replace(" ->", ":", 1)
    line = f"{name}({', '.join(listed)}){result}"
    if len(line) <= WIDTH:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in listed) + f"){result}"


def declaration(definition: Definition) -> str:
    """A signature, an assignment, or a class's bases, fields, constructor and the methods with no docstring."""
    node = definition.node
    if isinstance(node, Function):
        return signature(definition.name, node)
    if not isinstance(node, ast.ClassDef):
        return ast.get_source_segment(source_file(definition.module).read_text(), node)
    bases = ", ".join(map(ast.unparse, node.bases))
    lines = [f"class {node.name}({bases})" if bases else f"class {node.name}"]
    for member in members(definition).values():
        if not isinstance(member.node, Function | ast.ClassDef) and not member.name.startswith("_"):
            lines.append(f"    {ast.unparse(member.node)}")
            lines += [f"        # {line}".rstrip() for line in (member.docstring or "").replace("``", "`").splitlines()]
    if constructor := members(definition).get("__init__"):
        lines.append(signature(node.name, constructor.node))
    for method in public_methods(definition):
        if not method.docstring:
            lines.append(textwrap.indent(signature(f".{method.name}", method.node), "    "))
    return "\n".join(lines)


def markdown(docstring: str) -> str:
    """Sections such as ``Args:`` become lists. Other indented blocks are code in Markdown as they stand."""
    lines, in_section = [], False
    for line in docstring.replace("``", "`").splitlines():
        if line in ("Args:", "Returns:", "Raises:", "Yields:", "Attributes:"):
            in_section = True
            lines += [f"**{line[:-1]}**", ""]
        elif in_section and line.startswith("        "):
            lines.append(f"  {line.strip()}")
        elif in_section and line.startswith("    "):
            lines.append("- " + re.sub(r"^([\w*]+):", r"`\1`:", line.strip()))
        else:
            in_section = in_section and not line
            lines.append(re.sub("::$", ":", line))
    return "\n".join(lines)


def entry(heading: str, code: str, docstring: str | None) -> str:
    return f"{heading}\n\n```python\n{code}\n```\n" + (f"\n{markdown(docstring)}\n" if docstring else "")


def link(name: str, module: str) -> str:
    return f"[`{name}`](#{module.replace('.', '')}{name.lower()})"


def render() -> str:
    """A name that several modules export is described under the first, and linked from the others."""
    blocks, described_in = [INTRODUCTION], {}
    for module in public_modules():
        links, entries = [], []
        for name in sorted(exports(module), key=str.lower):
            found = resolve(module, name)
            home = described_in.setdefault((found.module, found.name), module)
            links.append(link(name, home))
            if home == module:
                entries.append(entry(f"### `{module}.{name}`", declaration(found), found.docstring))
                for method in public_methods(found):
                    if method.docstring:
                        entries.append(entry(f"#### `{name}.{method.name}`", declaration(method), method.docstring))
        summary = markdown(ast.get_docstring(parse(module)) or "")
        blocks += [f"## `{module}`\n\n{summary}\n\n" + ",\n".join(links) + "\n", *entries]
    return "\n".join(blocks)


def undocumented() -> list[str]:
    missing = set()
    for module in public_modules():
        for name in exports(module):
            if not (found := resolve(module, name)).docstring:
                missing.add(f"{found.module}.{found.name}")
    return sorted(missing)


if __name__ == "__main__":
    PAGE.write_text(render())
    if names := undocumented():
        sys.exit("These public names have no docstring:\n  " + "\n  ".join(names))
