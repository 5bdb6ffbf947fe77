"""One model on three stages beside the unsplit model: the loss and every gradient."""

import contextlib
import copy
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from scripts.nightly.model_sweep import bare_parts
from scripts.nightly.model_sweep.batches import Batch, arguments_of, padded_on
from scripts.nightly.model_sweep.configs import MOST_PARAMETERS
from scripts.nightly.model_sweep.tasks import BARE_PARTS, TASKS
from stagewise import Pipeline, StagewiseError
from stagewise.pipeline.costs import Workload
from stagewise.pipeline.planning import plan_by_time
from stagewise.training.logits import cross_entropy
from stagewise.training.microbatches import cut

STAGES = MICROBATCHES = 3
Tensors = dict[str, torch.Tensor]


class Result(NamedTuple):
    task: str
    model_type: str
    outcome: str
    """equal; refused; wrong; failed, with an error that is no refusal; or unbuilt, if it does not run unsplit."""
    cause: str = ""
    model_class: str = ""
    microbatches: int = 0
    dtype: str = "float32"
    has_batch_norm: bool = False
    trimmable_sides: Sequence[str] = ()
    has_chunked_loss: bool = False


def check(task: str, model_type: str) -> Result:
    """Batch norm sees one microbatch at a time, so a model that has it is compared twice.

    That is as one microbatch, and then as several with its statistics frozen. A causal language model is also tried
    with its padding trimmed, on either side.
    """
    result = _compare_despite_rounding(task, model_type, freezes_statistics=False)
    if result.outcome == "equal" and result.has_batch_norm:
        return _compare_despite_rounding(task, model_type, freezes_statistics=True)
    if result.outcome == "equal" and task == "causal-lm":
        trials = {side: _compare_despite_rounding(task, model_type, False, side) for side in ("left", "right")}
        return result._replace(trimmable_sides=[side for side in trials if trials[side].outcome == "equal"])
    return result


def _compare_despite_rounding(task: str, model_type: str, freezes_statistics: bool, side: str = "") -> Result:
    """Microbatches are summed in another order, so float32's rounding alone can exceed the bound.

    A model in which it does is compared again in float64, at the same bound. That takes away rounding, and no fault.
    """
    result = _compare(task, model_type, torch.float32, freezes_statistics, side)
    if result.outcome != "wrong":
        return result
    with _in_float64():
        again = _compare(task, model_type, torch.float64, freezes_statistics, side)
    return result if again.outcome == "unbuilt" else again._replace(dtype="float64")


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    """Models make their masks in the default dtype or with ``float()``, where float64's least value is infinite."""
    torch.set_default_dtype(torch.float64)
    try:
        with mock.patch.object(torch.Tensor, "float", lambda tensor: tensor.double()):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def _compare(task: str, model_type: str, dtype: torch.dtype, freezes_statistics: bool, side: str) -> Result:
    result = Result(task, model_type, "unbuilt")
    settings = {"_experts_implementation": "eager"} if dtype == torch.float64 else {}  # The others have no float64.
    try:
        model = TASKS[task].build(model_type, "meta", **settings).to(dtype)
        result = result._replace(model_class=type(model).__name__, has_batch_norm=bool(_batch_norms(model)))
        if (count := sum(weight.numel() for weight in model.parameters())) > MOST_PARAMETERS:
            return result._replace(cause=f"{count:,} parameters at the least")
        whole = TASKS[task].build(model_type, "cpu", **settings).to(dtype)
        for weight in whole.parameters():  # A gate that starts at zero would hide what lies behind it.
            weight.detach().add_(torch.randn_like(weight), alpha=0.02)
        for module in (*model.modules(), *whole.modules()):
            if isinstance(module, nn.Dropout):  # Heads have some that no config sets.
                module.p = 0.0
        for norm in (*_batch_norms(model), *_batch_norms(whole)):
            norm.train(not freezes_statistics)
        batch = padded_on(side) if side else TASKS[task].batch(whole)
        batch = {name: _cast(entry, dtype) for name, entry in batch.items()}
        weights = copy.deepcopy(whole.state_dict())
        expected = bare_parts.run_whole(whole) if task == BARE_PARTS else _run_whole(whole, batch)
        expected |= _gradients([whole])
        if not all(tensor.isfinite().all() for tensor in expected.values()):
            return result._replace(cause="the unsplit model gives NaN")
    except Exception as error:
        return result._replace(cause=summary(error))
    try:
        if task == BARE_PARTS:
            actual, parts = bare_parts.run_stages(model, STAGES, weights)
        elif side:
            actual, parts = _run_trimmed(model, weights, batch, side)
        else:
            most = 1 if result.has_batch_norm and not freezes_statistics else MICROBATCHES
            result = result._replace(microbatches=len(cut(batch, most, whole.main_input_name, whole.config)))
            with mock.patch.object(cross_entropy, "positions_in_a_chunk", return_value=3) as chunking:
                actual, parts = _run_pipeline(model, weights, batch, most)
            result = result._replace(has_chunked_loss=chunking.called)
    except Exception as error:
        outcome = "refused" if isinstance(error, StagewiseError) else "failed"
        return result._replace(outcome=outcome, cause=summary(error))
    difference = _difference(actual | _gradients(parts), expected)
    return result._replace(outcome="wrong" if difference else "equal", cause=difference)


def summary(error: Exception) -> str:
    message = " ".join(str(error).partition("Move the boundary")[0].split())[:300]
    if isinstance(error, StagewiseError):
        return f"{type(error).__name__}: {message}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "modeling_" in frame.filename), frames[-1])
    return f"{type(error).__name__}: {message} ({frame.filename.rpartition('/')[2]}:{frame.lineno})"


def _run_whole(model: nn.Module, batch: Batch) -> Tensors:
    has_cache = not arguments_of(model).isdisjoint({"use_cache", "cache", "past_key_values"})
    loss = model(**copy.deepcopy(batch), **({"use_cache": False} if has_cache else {})).loss
    loss.backward()
    return {"the loss": loss.detach().reshape(())}


def _run_pipeline(model: nn.Module, weights: Tensors, batch: Batch, most: int) -> tuple[Tensors, list[nn.Module]]:
    layout = plan_by_time(model, 1, [1] * STAGES, "loop", Workload())
    options: dict[str, Any] = {"schedule": "Interleaved1F1B", "prove": True, "trim_padding": False}
    return _step(Pipeline(model, layout=layout, microbatches=most, **options), weights, batch)


def _run_trimmed(model: nn.Module, weights: Tensors, batch: Batch, side: str) -> tuple[Tensors, list[nn.Module]]:
    """Two microbatches lose all their padding, and a third some of it."""
    with mock.patch("stagewise.training.pipeline.trimmable_sides", return_value=frozenset([side])):
        pipe = Pipeline(model)
    with mock.patch("stagewise.training.cutter.group_by_length", return_value=[[0], [1], [2, 3]]):
        return _step(pipe, weights, batch)


def _step(pipe: Pipeline, weights: Tensors, batch: Batch) -> tuple[Tensors, list[nn.Module]]:
    for part in pipe.parts:
        part.load_state_dict({name: weights[name] for name in part.state_dict()})
    return {"the loss": pipe.forward_backward(**batch)}, pipe.parts


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def _cast(entry: Any, dtype: torch.dtype) -> Any:
    return entry.to(dtype) if isinstance(entry, torch.Tensor) and entry.is_floating_point() else entry


def _gradients(parts: list[nn.Module]) -> Tensors:
    gradients = {}
    for part in parts:
        for name, weight in part.named_parameters(remove_duplicate=False):
            gradients[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return gradients


def _difference(actual: Tensors, expected: Tensors) -> str:
    for name, tensor in expected.items():
        if name not in actual or actual[name].shape != tensor.shape:
            return f"{name} is missing or has another shape"
        if tensor.numel():
            error, largest = (actual[name] - tensor).abs().max(), tensor.abs().max()
            if not error <= 1e-5 * largest + 1e-9:
                return f"{name} differs by {error:.1e} of {largest:.1e}"
    return ""
