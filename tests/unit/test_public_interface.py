"""What the user docs offer stays: the names of the API reference, the TOML keys and the commands' flags.

`python -m tests.unit.test_public_interface` adds the lines for what is new. Take a released line out of
`public_interface.txt` only where users gain by the break, and give the upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import pkgutil
from pathlib import Path

import typer

from scripts.api_reference import is_public_method
from stagewise.cli import app
from tests.unit.test_api_reference import IMPORTABLE
from torchtitan.stagewise.config import JobConfig

PINNED = Path(__file__).with_name("public_interface.txt")

# What the manual, the launcher and the installed command name by a path that the reference does not list.
DOCUMENTED_PATHS = (
    "stagewise.pipeline.planning:stage_units",
    "stagewise.pipeline.planning:stage_layers",
    "stagewise.pipeline.planning:stage_sizes",
    "stagewise.cli:main",
    "torchtitan.stagewise.train:main",
    "torchtitan.stagewise.launch:run",
    "torchtitan.stagewise.models.registry:transformers_spec",
    "torchtitan.stagewise.data:TrainingLoader.skip_to",
)


def arguments(owner, function):
    """A new argument that has no default shows as a changed count of required ones."""
    parameters = list(inspect.signature(function).parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{owner} requires ({', '.join(p.name for p in required)})"
    for position, parameter in enumerate(parameters):
        where = f"at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{owner} takes {parameter.name}{default}, {where}"


def library():
    for path in IMPORTABLE:
        name, found = path.removeprefix("stagewise."), pkgutil.resolve_name(path)
        if inspect.isclass(found) and issubclass(found, Exception):
            yield from (f"{name} is a {base.__name__}" for base in found.__mro__[1:-2])
        elif dataclasses.is_dataclass(found):
            yield from (f"{name} has {field.name}" for field in dataclasses.fields(found))
        elif callable(found):
            yield from arguments(name, found)
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            if inspect.isfunction(value) and is_public_method(found.__name__, member):
                yield from arguments(f"{name}.{member}", value)


def documented_paths():
    for path in DOCUMENTED_PATHS:
        yield from arguments(path, pkgutil.resolve_name(path))


def keys(section, prefix):
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        yield from keys(value, f"{prefix}{field.name}.") if dataclasses.is_dataclass(value) else [prefix + field.name]


def interface():
    commands = typer.main.get_command(app).commands
    flags = [
        f"stagewise {name} {flag}" for name, command in commands.items() for p in command.params for flag in p.opts
    ]
    return {*library(), *documented_paths(), *keys(JobConfig(), "key "), *flags}


def test_nothing_that_was_released_is_gone_or_changed():
    assert set(PINNED.read_text().splitlines()) - interface() == set()


def test_all_that_is_public_is_pinned():
    assert interface() - set(PINNED.read_text().splitlines()) == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *interface()})))
