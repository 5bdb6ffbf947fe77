"""The values of the tensors that no checkpoint holds, such as ``inv_freq``, from the model's own code.

That code runs on a scratch copy whose parameters are on the meta device, so it costs no memory and touches no weight.
It runs twice, from different contents, and a value counts only if both runs give it. That rules out a buffer which
the code leaves alone, fills in part, or draws at random.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from stagewise.pipeline.structure import MODULE_INTERNALS, Copier, like
from stagewise.pipeline.units import parents_of
from stagewise.pipeline.wrappers import RESERVED

Values = dict[str, torch.Tensor]

_INITIALIZERS = ("reset_parameters", "init_weights")


def computed_buffers(model: nn.Module) -> Values:
    """The non-persistent buffers, and the tensors kept as plain attributes, under each of their names."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, buffer in module._buffers.items():
            if buffer is not None and name in module._non_persistent_buffers_set:
                found[prefix + name] = buffer
        for name, value in vars(module).items():
            # One that requires a gradient is derived from a weight, anew at each call, as by weight_norm.
            if isinstance(value, torch.Tensor) and not value.requires_grad and id(value) not in registered:
                found[prefix + name] = value
    return found


def compute_values(model: nn.Module, names: Collection[str]) -> Values:
    """The value of each of ``names`` that the model's initializers, or else its constructors, determine."""
    values = from_initializers(model, names)
    for path in sorted(parents_of(names), key=len, reverse=True):
        prefix = f"{path}." if path else ""
        wanted = [name for name in names if name.startswith(prefix) and name not in values]
        wanted = [name for name in wanted if not _is_named_above(model, path, name.rpartition(".")[2])]
        if wanted:
            values |= _reproducible(model, partial(_construct, model.get_submodule(path), prefix, wanted))
    return values


def from_initializers(model: nn.Module, names: Collection[str]) -> Values:
    """What transformers' ``_init_weights``, ``reset_parameters()`` and ``init_weights()`` give ``names``."""
    return _reproducible(model, partial(_initialize, model, names)) if names else {}


def tensor_at(model: nn.Module, name: str) -> Any:
    path, _, leaf = name.rpartition(".")
    return getattr(model.get_submodule(path), leaf, None)


def laid_out_as(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
    return value.clone()  # Two buffers may have been computed as one.


def is_transformers_model(module: nn.Module) -> bool:
    """Whether it is one, or peft's wrapper of one. Importing transformers to tell would take seconds."""
    return any(base.__name__ in ("PreTrainedModel", "PeftModel") for base in type(module).__mro__)


def _reproducible(model: nn.Module, run: Callable[[int], Values]) -> Values:
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        first, second = run(0), run(1)
    values = {}
    for name in first.keys() & second.keys():
        one, two, target = first[name], second[name], tensor_at(model, name)
        if not all(isinstance(t, torch.Tensor) and not t.is_meta and t.shape == target.shape for t in (one, two)):
            continue
        if ((one == two) | (one.isnan() & two.isnan())).all():
            values[name] = one.detach().to(target.dtype)
    return values


def _initialize(model: nn.Module, names: Collection[str], fill: int) -> Values:
    wanted = {id(tensor_at(model, name)) for name in names}

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in wanted:
            return torch.full(tensor.shape, fill, dtype=tensor.dtype)
        return like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    failed: set[int] = set()
    while True:
        scratch = Copier(stand_in).whole(model)
        for position, initializer in enumerate(_initializers(scratch, "", parents_of(names), None)):
            try:
                if position not in failed:
                    initializer()
            except Exception:  # It may need another stage's modules. What it did so far must not count.
                failed.add(position)
                break
        else:
            return {name: tensor_at(scratch, name) for name in names}


def _initializers(
    module: nn.Module, prefix: str, paths: Collection[str], pretrained: Any
) -> Iterator[Callable[[], object]]:
    """Those of the modules on ``paths``, children first: a parent has the last word, as in a constructor."""
    pretrained = module if is_transformers_model(module) else pretrained
    for name, child in module._modules.items():
        if child is not None and prefix + name in paths:
            yield from _initializers(child, f"{prefix}{name}.", paths, pretrained)
    if module is not pretrained:
        for name in _INITIALIZERS:
            # Looked up on the class, since wrappers pass unknown attributes on to what they wrap.
            if hasattr(type(module), name) and _takes_no_arguments(method := getattr(module, name)):
                yield method
    if pretrained is not None:
        yield partial(pretrained._init_weights, module)


def _takes_no_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True


def _construct(module: nn.Module, prefix: str, names: Collection[str], _: int) -> Values:
    """Build ``module`` again, if it keeps every argument of its constructor under the argument's name."""
    arguments = _constructor_arguments(module)
    if arguments is None:
        return {}
    values = {}
    # The model's own code may fail in any way on arguments that it has changed since.
    with contextlib.suppress(Exception), register_module_parameter_registration_hook(_to_meta):
        rebuilt = type(module)(**copy.deepcopy(arguments))
        for name in names:
            path, _dot, leaf = name.removeprefix(prefix).rpartition(".")
            original, owner = module.get_submodule(path), rebuilt.get_submodule(_unwrapped(path))
            if _is_built_alike(module, rebuilt) and _is_built_alike(original, owner):
                values[name] = getattr(owner, leaf)
    return values


def _unwrapped(path: str) -> str:
    return ".".join(piece for piece in path.split(".") if piece not in RESERVED)


def _constructor_arguments(module: nn.Module) -> dict[str, Any] | None:
    arguments = {}
    for name in list(inspect.signature(type(module).__init__).parameters)[1:]:
        if name == "device":
            arguments[name] = torch.device("cpu")
        elif name in vars(module) and not isinstance(vars(module)[name], torch.Tensor):
            arguments[name] = vars(module)[name]
        else:
            return None
    return arguments


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else like(parameter, parameter.to("meta"))


def _is_built_alike(original: nn.Module, rebuilt: nn.Module) -> bool:
    """An argument that the constructor changed before it kept it, as in ``self.dim = dim // 2``, shows here."""
    settings = {
        name: value
        for name, value in vars(rebuilt).items()
        if isinstance(value, int | float | str | None) and name not in MODULE_INTERNALS and not name.startswith("_")
    }
    return isinstance(original, type(rebuilt)) and all(vars(original).get(k) == v for k, v in settings.items())


def _is_named_above(model: nn.Module, path: str, buffer: str) -> bool:
    """Whether the constructor of a module above ``path`` may have changed what the one at ``path`` computed."""
    for parent in parents_of([path]) if path else ():
        for base in type(model.get_submodule(parent)).__mro__:
            code = getattr(vars(base).get("__init__"), "__code__", None)
            if code is not None and buffer in (*code.co_names, *code.co_consts):
                return True
    return False
