"""Tensor subclasses for the tests, and a comparison that uses nothing of Stagewise."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


class Sealed(torch.Tensor):
    """int8 codes and a scale that is a Python float. Nothing tells how to take it apart."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, tensor):
        scale = tensor.abs().max().item() / 127
        return cls((tensor.detach() / scale).round().to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        assert not isinstance(args[0], cls) or not func._schema.is_mutable, "it is read-only"
        args, kwargs = tree_map_only(cls, lambda each: each.codes * each.scale, (args, kwargs or {}))
        return func(*args, **kwargs)


class Scaled(Sealed):
    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, size, stride):
        return cls(inner["codes"], scale)


class Tagged(torch.Tensor):
    """An ordinary tensor with attributes."""


def with_weight(convert, seed, width=128):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
    model[0].weight = nn.Parameter(convert(model[0].weight.detach()), requires_grad=False)
    return model


def contents(tensor):
    """A tensor's class and bytes, down through its inner tensors. Of a DTensor, this rank's."""
    if isinstance(tensor, DTensor):
        return tensor.placements, contents(tensor._local_tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        return type(tensor), tensor.shape, repr(context), {name: contents(getattr(tensor, name)) for name in names}
    return tensor.dtype, tensor.shape, tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def contents_of(model, optimizer=None):
    found = {name: contents(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    for name, parameter in model.named_parameters() if optimizer else ():
        found |= {(name, slot): contents(value) for slot, value in optimizer.state.get(parameter, {}).items()}
    return found
