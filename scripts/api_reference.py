"""Write docs/reference.md from the docstrings of the names in ``CONTENTS``, which are the public interface.

    python scripts/api_reference.py

The source is parsed and not imported, so signatures read as they were written, under any version of torch.
"""

import ast
import fnmatch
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

This page lists every name that a program may rely on, with the most used first. The packages export further names
for Stagewise's own trainer and commands, and those may change in any release. `scripts/api_reference.py` writes the
page from the docstrings.
"""

# Each name is under `stagewise.`.
CONTENTS = {
    "Training in your own loop": ["Pipeline", "Watchdog"],
    "Training with another trainer": [
        "integrations.transformers.PipelineTrainer",
        "integrations.transformers.PipelineMixin",
        "integrations.trl.PipelineSFTTrainer",
        "integrations.torchtitan.with_stagewise",
    ],
    "A run's checkpoints": [
        "Checkpointer",
        "KeepBest",
        "SaveSchedule",
        "checkpoint.Decision",
        "checkpoint.PREEMPTION_SIGNALS",
    ],
    "One checkpoint": ["save", "SaveReport", "load", "LoadReport"],
    "Reading checkpoints": ["open_checkpoint", "follow", "Checkpoint"],
    "Hugging Face models": [
        "load_pretrained",
        "PretrainedReport",
        "save_pretrained",
        "huggingface.Written",
        "huggingface.SHARD_BYTES",
        "huggingface.build_on_meta",
    ],
    "Splitting a model yourself": [
        "plan_stages",
        "Layout",
        "Stage",
        "split_model",
        "materialize",
        "TiedWeights",
        "pipeline.stage_units",
        "pipeline.stage_layers",
        "pipeline.stage_sizes",
        "pipeline.StageSize",
        "pipeline.restore_computed_buffers",
    ],
    "Code that calls DCP itself": ["AtomicStorageWriter", "AuditedSavePlanner", "VerifiedStorageReader"],
    "Errors": [
        "StagewiseError",
        "ConfigError",
        "LayoutError",
        "NonFiniteError",
        "KeyCollisionError",
        "IncompleteCheckpointError",
        "CheckpointNotFoundError",
        "CheckpointRemovedError",
        "CorruptCheckpointError",
        "UnsupportedCheckpointError",
        "FolderInUseError",
        "StorageError",
        "OutageError",
        "LostRankError",
    ],
}

# Methods that only Stagewise, DCP or another trainer calls.
INTERNAL_METHODS = (
    "AtomicStorageWriter.*",
    "AuditedSavePlanner.*",
    "VerifiedStorageReader.*",
    "PipelineMixin.*",
    "Checkpointer.has_failed",
    "Checkpointer.newest_snapshot",
    "Checkpointer.process_group",
    "Checkpointer.save_items",
    "KeepBest.best",
    "TiedWeights.sum_and_clip",
)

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


def public_names() -> list[str]:
    return [f"stagewise.{name}" for names in CONTENTS.values() for name in names]


def is_public_method(owner: str, name: str) -> bool:
    is_internal = any(fnmatch.fnmatchcase(f"{owner}.{name}", pattern) for pattern in INTERNAL_METHODS)
    return not name.startswith("_") and not is_internal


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
    return [method for method in methods if is_public_method(owner.name, method.name)]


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


def link(path: str) -> str:
    return f"[`{path.rpartition('.')[2]}`](#{path.replace('.', '').lower()})"


def render() -> str:
    overview, sections = ["| For | Names |", "|---|---|"], []
    for title, names in CONTENTS.items():
        paths = [f"stagewise.{name}" for name in names]
        overview.append(f"| {title} | {', '.join(map(link, paths))} |")
        sections.append(f"## {title}\n")
        for path in paths:
            found = resolve(*path.rsplit(".", 1))
            sections.append(entry(f"### `{path}`", declaration(found), found.docstring))
            for method in public_methods(found):
                if method.docstring:
                    sections.append(entry(f"#### `{found.name}.{method.name}`", declaration(method), method.docstring))
    return "\n".join([INTRODUCTION, "\n".join(overview) + "\n", *sections])


def undocumented() -> list[str]:
    return [path for path in public_names() if not resolve(*path.rsplit(".", 1)).docstring]


if __name__ == "__main__":
    PAGE.write_text(render())
    if names := undocumented():
        sys.exit("These public names have no docstring:\n  " + "\n  ".join(names))
