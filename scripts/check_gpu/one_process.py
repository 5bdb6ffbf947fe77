"""The checks that take one process: staging, streams, dtypes and memory. Stock DCP is their oracle."""

import copy
import gc
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.overrides import TorchFunctionMode

import stagewise
from scripts.check_gpu.comparing import CheckError, require_same_bits, require_saved

LAYERS = 6
STEPS = 3
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool)
# What the CUDA runtime and Python may allocate beside a save.
SLACK_BYTES = 128e6


class Block(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + nn.functional.dropout(super().forward(x).tanh(), 0.1, self.training)


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(width, width) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class Training:
    """A model and its optimizer, whose state takes about ``megabytes``."""

    def __init__(self, device: torch.device, megabytes: float) -> None:
        self.device, self.width = device, int((megabytes * 1e6 / (12 * LAYERS)) ** 0.5)
        with device:
            self.model = Model(self.width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)

    def step(self) -> None:
        """It never waits for the device, so the update is still queued when it returns."""
        self.model(torch.randn(8, self.width, device=self.device)).square().mean().backward()
        keep_busy(self.device)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, torch.Tensor]:
        state = self.model.state_dict()
        for name, parameter in self.model.named_parameters():
            for slot, value in self.optimizer.state[parameter].items():
                state[f"optimizer.state.{name}.{slot}"] = value
        return state

    def checkpointer(self, folder: Path, keep: int = 0) -> stagewise.Checkpointer:
        return stagewise.Checkpointer(folder, model=self.model, optimizer=self.optimizer, background=True, keep=keep)


def keep_busy(device: torch.device) -> None:
    """Queue enough kernels that a copy which does not wait for them reads old values."""
    work = torch.zeros((8192, 8192) if device.type == "cuda" else (8, 8), device=device)
    for _ in range(10):
        work = work @ work


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def cloned(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies in the order of the current stream. They do not wait for the device, which would hide a race."""
    return {name: tensor.clone() for name, tensor in state.items()}


def views_of_every_dtype(device: torch.device) -> dict[str, torch.Tensor]:
    values, tensors = torch.randn(515, 257, device=device) * 3, {}
    for index, dtype in enumerate(DTYPES):
        whole = values.to(dtype, copy=True)
        views = {"whole": whole, "transposed": whole.t(), "strided": whole[1::2, 3:], "scalar": whole[0, 0]}
        for kind, view in (views | {"empty": whole[:0]}).items():
            tensors[f"{kind}_{index}"] = view
    return tensors


def check_dtypes_and_strides(device: torch.device, folder: Path, megabytes: float) -> str:
    model = nn.Module()
    for name, view in views_of_every_dtype(device).items():
        model.register_buffer(name, view)
    expected = cloned(model.state_dict())
    stagewise.save(folder / "foreground", model=model)
    with stagewise.Checkpointer(folder, model=model, background=True) as checkpoints:
        checkpoints.save(1)
    for path in (folder / "foreground", folder / "step-1"):
        require_saved(path, expected)
        for buffer in model.buffers():
            buffer.copy_(torch.zeros(buffer.shape))
        stagewise.load(path, model=model)
        require_same_bits(model.state_dict(), expected, f"{path.name}, loaded onto the device")
    return f"{len(expected)} tensors are saved and loaded bit for bit"


def check_saves_while_kernels_run(device: torch.device, folder: Path, megabytes: float) -> str:
    module = torch.get_device_module(device)
    for name, stream in (("default", nullcontext()), ("side", module.stream(module.Stream()))):
        with stream:
            training, expected = Training(device, megabytes / 10), {}
            with training.checkpointer(folder / name) as checkpoints:
                for step in range(STEPS):
                    training.step()
                    expected[folder / name / f"step-{step}"] = cloned(training.state())
                    checkpoints.save(step)
                    for parameter in training.model.parameters():
                        parameter.data.mul_(0.99)  # At once, and past the optimizer.
                    checkpoints.wait()  # Or the next save would wait instead, until the device is idle.
            training.step()
            expected[folder / f"{name}-foreground"] = cloned(training.state())
            stagewise.save(folder / f"{name}-foreground", model=training.model, optimizer=training.optimizer)
            synchronize(device)
            for path, state in expected.items():
                require_saved(path, state)
    return f"{2 * (STEPS + 1)} saves, on two streams, hold the state of their call"


def check_resume(device: torch.device, folder: Path, megabytes: float) -> str:
    unbroken, resumed = Training(device, megabytes / 10), Training(device, megabytes / 10)
    unbroken.step()
    with unbroken.checkpointer(folder) as checkpoints:
        checkpoints.save(1)
    with resumed.checkpointer(folder) as checkpoints:
        checkpoints.resume()
    for training in (unbroken, resumed):
        torch.manual_seed(1)
        for _ in range(STEPS):
            training.step()
    require_same_bits(resumed.state(), unbroken.state(), "the resumed run")
    return f"{STEPS} steps after a resume equal the uninterrupted run's"


def check_stages(device: torch.device, folder: Path, megabytes: float) -> str:
    whole = Model(64).to(device).eval()
    stagewise.save(folder / "whole", model=whole)
    inputs = output = torch.randn(8, 64, device=device)
    with torch.device("meta"):
        model = Model(64).eval()
    layout = stagewise.plan_stages(model, pp_degree=2)
    parts = []
    for rank in range(2):
        parts += stagewise.split_model(copy.deepcopy(model), layout, rank)
    stagewise.materialize(parts, device)
    stagewise.load(folder / "whole", model=parts)
    for part in parts:
        output = part(output)
    expected = whole(inputs)
    (output.sum() + expected.sum()).backward()
    gradients = {name: weight.grad for part in parts for name, weight in part.named_parameters()}
    require_same_bits({"output": output.detach()}, {"output": expected.detach()}, "the stages' output")
    require_same_bits(gradients, {name: weight.grad for name, weight in whole.named_parameters()}, "the gradients")
    return "two stages, built on the meta device, give the whole model's output and gradients"


def check_dropout(device: torch.device, folder: Path, megabytes: float) -> str:
    """Four stages in this process, with the proof, a tie and dropout. The oracle is the same model in one stage."""
    torch.manual_seed(0)
    model, inputs, gradients = Model(64), torch.randn(5, 64), []
    model.layers[-1].weight = model.layers[0].weight
    for schedule, stages in (("1F1B", 1), ("InterleavedZeroBubble", 4)):
        pipe = stagewise.Pipeline(
            copy.deepcopy(model),
            layout=stagewise.plan_stages(model, 1, num_stages=stages),
            schedule=schedule,
            microbatches=3,
            loss=lambda output, microbatch: output.square().mean(),
        )
        torch.manual_seed(1)
        pipe.forward_backward(x=inputs)
        pipe.clip_grad_norm_(0.1)
        gradients.append({name: weight.grad for name, weight in pipe.named_parameters()})
    for name, expected in gradients[0].items():
        if not torch.allclose(gradients[1][name], expected, rtol=0, atol=1e-5 * float(expected.abs().max())):
            raise CheckError(f"the gradient of {name} differs between one stage and four")
    return f"{len(gradients[0])} gradients on {pipe.device} agree"


class HostCopies(TorchFunctionMode):
    """Counts the bytes that this thread copies to host memory, pinned or not."""

    pinned = pageable = 0

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_ and args[0].is_cpu:
            if args[0].is_pinned():
                self.pinned += args[0].nbytes
            else:
                self.pageable += args[0].nbytes
        return function(*args, **(kwargs or {}))


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def check_memory(device: torch.device, folder: Path, megabytes: float) -> str:
    training = Training(device, megabytes)
    training.step()
    size = sum(tensor.nbytes for tensor in training.state().values())
    synchronize(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    before = resident_bytes()
    with training.checkpointer(folder, keep=1) as checkpoints:
        checkpoints.save(0)
        with HostCopies() as copies:
            checkpoints.save(1)
        checkpoints.wait()
        held = resident_bytes() - before
    left = resident_bytes() - before

    copied = copies.pinned if device.type == "cuda" else copies.pageable
    if copied < size:
        raise CheckError(f"of {size:,} bytes, {copies.pinned:,} went to pinned and {copies.pageable:,} to other memory")
    if held > 1.02 * size + SLACK_BYTES or left > SLACK_BYTES:
        raise CheckError(f"{size:,} bytes of state took {held:,} of host memory, and {left:,} after close()")
    result = (
        f"{size / 1e6:,.0f} MB of state take {held / 1e6:,.0f} MB of host memory, {copies.pinned / 1e6:,.0f} pinned"
    )
    if device.type != "cuda":
        return result
    peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    if peak > size / 2:
        raise CheckError(f"saving {size:,} bytes took {peak:,} more on the GPU")
    return f"{result}, and {peak / 1e6:,.0f} MB more on the GPU"


def median_stall(training: Training, save: Callable[[int], Callable[[], object]]) -> float:
    """``save`` returns a function that waits for the write. The first save allocates, and is not counted."""
    stalls = []
    for step in range(STEPS + 1):
        training.step()
        synchronize(training.device)
        started = time.perf_counter()
        wait = save(step)
        synchronize(training.device)
        stalls.append(time.perf_counter() - started)
        wait()
    return statistics.median(stalls[1:])


def stock_stall(training: Training, folder: Path, stager: DefaultStager | None) -> float:
    group = dist.new_group(backend="gloo")

    def save(step: int) -> Callable[[], object]:
        saving = dcp.async_save(training.state(), checkpoint_id=folder, process_group=group, async_stager=stager)
        assert isinstance(saving, Future)
        return saving.result

    return median_stall(training, save)


def measure_stall(device: torch.device, folder: Path, megabytes: float) -> str:
    training = Training(device, megabytes)
    with training.checkpointer(folder / "ours", keep=1) as checkpoints:

        def save(step: int) -> Callable[[], object]:
            checkpoints.save(step)
            return checkpoints.wait

        ours = median_stall(training, save)
    on_gpu = device.type == "cuda"
    stager = DefaultStager(
        StagingOptions(
            use_pinned_memory=on_gpu, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=on_gpu
        )
    )
    default, pinned = (stock_stall(training, folder / "stock", each) for each in (None, stager))
    stager.close()
    return (
        f"a background save blocks for {ours * 1e3:.0f} ms; dcp.async_save for {default * 1e3:.0f} ms, "
        f"and {pinned * 1e3:.0f} ms with a stager that it keeps (medians of {STEPS})"
    )
