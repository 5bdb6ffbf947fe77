"""Keys whose choices a user's module can add to, and which can therefore be checked only once it has been imported."""

from collections.abc import Iterator

import torch
from torchtitan.components.optimizer import build_optimizers, build_optimizers_with_moe_load_balancing
from torchtitan.protocols import model_converter
from torchtitan.protocols.train_spec import TrainSpec

from stagewise.errors import ConfigError
from stagewise.names import printable, suggest
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.config.settings import Problem, as_toml

OPTIMIZERS = ("Adam", "AdamW")
COMPILED_COMPONENTS = ("model", "loss")

_UPSTREAM_OPTIMIZER_BUILDERS = (build_optimizers, build_optimizers_with_moe_load_balancing)


def check_registered_names(config: JobConfig, spec: TrainSpec) -> None:
    """Raise `ConfigError` for a name that nothing has registered. Call it after ``experimental.custom_import`` ran."""
    for problem in registered_name_problems(config, spec):
        raise ConfigError(printable(problem.text))


def registered_name_problems(config: JobConfig, spec: TrainSpec | None) -> Iterator[Problem]:
    """``spec`` is the train spec of the job's model, or ``None`` where that can only be one of upstream's."""
    optimizer = config.optimizer.name
    if optimizer not in OPTIMIZERS and (spec is None or spec.build_optimizers_fn in _UPSTREAM_OPTIMIZER_BUILDERS):
        yield _unknown(
            "optimizer.name",
            optimizer,
            OPTIMIZERS,
            f" For another, give {config.model.name}'s TrainSpec a build_optimizers_fn in experimental.custom_import.",
        )

    converters = tuple(sorted(model_converter._registry_model_converter_cls))
    for name in config.model.converters:
        if name not in converters:
            hint = suggest(f"quantize.linear.{name.rpartition('.')[2]}", converters)
            yield _unknown("model.converters", name, converters, hint)

    if config.compile.enable:
        backends = torch.compiler.list_backends(exclude_tags=())
        if config.compile.backend not in backends:
            yield _unknown("compile.backend", config.compile.backend, tuple(backends))
    if spec is None or _is_upstreams(spec):  # Code of the user's own may compile parts that it names itself.
        for name in config.compile.components:
            if name not in COMPILED_COMPONENTS:
                yield _unknown("compile.components", name, COMPILED_COMPONENTS)


def _is_upstreams(spec: TrainSpec) -> bool:
    parts = (spec.model_cls, spec.parallelize_fn, spec.build_loss_fn, spec.build_optimizers_fn)
    return all(getattr(part, "__module__", "").startswith("torchtitan.") for part in parts)


def _unknown(key: str, name: str, known: tuple[str, ...], advice: str = "") -> Problem:
    advice = suggest(name, known) or advice
    return Problem((key,), f"{key}: {as_toml(name)} is not one of {', '.join(known)}.{advice}")
