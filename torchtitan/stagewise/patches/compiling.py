"""``torch.compile`` under tensor parallelism."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._functorch import partitioners
from torch.fx import GraphModule
from torchtitan.distributed import ParallelDims


def cache_compiled_graphs_by_rank(dims: ParallelDims) -> None:
    """A compiled graph holds its rank's offsets and process groups, and torch's cache key has neither.

    So at the next launch, as for a resume, all ranks would run one rank's graph and compute a wrong loss.
    """
    degrees = dims.pp, dims.dp_replicate, dims.dp_shard, dims.cp, dims.tp, dims.ep, dims.etp
    torch.compiler.config.cache_key_tag += f" rank {dist.get_rank()} of {degrees}"


def finish_embedding_before_compiled_layers(part: nn.Module) -> None:
    """Under TP its output is a collective in flight, for which a compiled layer gives a gradient of the wrong type."""
    if isinstance(embedding := getattr(part, "tok_embeddings", None), nn.Module):
        embedding.register_forward_hook(lambda module, inputs, output: output.clone())


@contextlib.contextmanager
def compiling_with_meshes_last() -> Iterator[None]:
    """A compiled forward hands its backward tensors, then objects such as TP's mesh, then sizes.

    For recomputation, torch adds random states, which are tensors, behind the objects.
    """
    add_random_states = partitioners.functionalize_rng_ops

    def in_order(joint: GraphModule, forward: GraphModule, backward: GraphModule, sizes: int) -> Any:
        forward, backward = add_random_states(joint, forward, backward, sizes)
        output = forward.graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        inputs = backward.graph.find_nodes(op="placeholder")
        saved = [node for node in inputs if "tangent" not in node.name]  # A DTensor's gradient brings its own mesh.
        if meshes := list(filter(partitioners.is_opaque_node, saved)):
            first_gradient = next(node for node in inputs if "tangent" in node.name)
            for mesh in meshes:
                first_gradient.prepend(mesh)
            end = len(results) - sizes
            start = [n for n, node in enumerate(results) if partitioners.is_opaque_node(node)][-len(meshes)]
            results[start:end] = sorted(results[start:end], key=partitioners.is_opaque_node)
            output.args = (tuple(results),)
            forward.recompile()
            backward.recompile()
        return forward, backward

    with mock.patch.object(partitioners, "functionalize_rng_ops", in_order):
        yield
