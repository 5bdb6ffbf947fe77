"""What the nightly sweep of transformers' models has shown of each class, as ``swept_models.txt`` lists it."""

from functools import cache
from importlib.resources import files

from torch import nn

from stagewise.pipeline.wrappers import without_peft

_LIBRARIES = ("torch.", "transformers.", "peft.")


def is_swept(model: nn.Module) -> bool:
    """Whether it is a model of transformers, unchanged, that the sweep has compared with its stages."""
    for module in model.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        code = [type(module), *hooks, *filter(None, [vars(module).get("forward")])]
        if not all(str(getattr(each, "__module__", "")).startswith(_LIBRARIES) for each in code):
            return False
    return type(without_peft(model)).__name__ in swept_classes()


@cache
def swept_classes() -> dict[str, frozenset[str]]:
    """For each, the sides on which its padding can be trimmed with no change to a gradient."""
    lines = files(__package__).joinpath("swept_models.txt").read_text().splitlines()
    return {name: frozenset(sides) for name, *sides in map(str.split, lines)}
