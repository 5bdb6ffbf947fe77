"""A background save's private copy of the tensors, in one block of host memory that is kept between saves."""

import contextlib
import os
import weakref
from collections.abc import Sequence

import torch

from stagewise.checkpoint.state.shards import LocalShard, ShardInfo
from stagewise.checkpoint.storage.direct_io import huge_pages
from stagewise.errors import StagewiseError
from stagewise.names import format_bytes

_ALIGNMENT = 64


class Stager:
    """Copies everything before training goes on.

    A later copy could not be shown to be of the same step: a write through ``.data``, NumPy or a fused kernel leaves no
    trace. And so all device work is on the training thread, where it cannot block against a pending NCCL receive.
    """

    def __init__(self) -> None:
        self._infos: list[ShardInfo] = []
        self._buffers: list[torch.Tensor] = []
        self._arena: _Arena | None = None

    def stage(self, shards: Sequence[LocalShard]) -> list[LocalShard]:
        """The shards with a copy in place of each tensor. It overwrites the copies of the last call."""
        positions = [position for position, shard in enumerate(shards) if shard.info.dtype]
        infos = [shards[position].info for position in positions]
        staged, devices = list(shards), set()
        with torch.inference_mode(False), torch.no_grad():
            if infos != self._infos:
                self._allocate(infos, {shards[position].value.device for position in positions})
            for position, buffer in zip(positions, self._buffers, strict=True):
                info, tensor, item = shards[position]
                # On the current stream, the copy comes after the kernels that were queued before the save.
                staged[position] = LocalShard(info, buffer.copy_(tensor, non_blocking=not info.on_host), item)
                if not info.on_host:
                    devices.add(tensor.device)
        for device in devices:
            torch.accelerator.current_stream(device).synchronize()
        return staged

    def close(self) -> None:
        self._infos, self._buffers, self._arena = [], [], None

    def _allocate(self, infos: list[ShardInfo], devices: set[torch.device]) -> None:
        self.close()  # First, so that there are never two.
        starts, end = [], 0
        for info in infos:
            starts.append(end)
            end += -(-info.nbytes // _ALIGNMENT) * _ALIGNMENT
        arena = _Arena(max(end, _ALIGNMENT), next((device for device in devices if device.type != "cpu"), None))
        for info, start in zip(infos, starts, strict=True):
            raw = arena.memory[start : start + info.nbytes]
            self._buffers.append(raw.view(info.dtype or torch.uint8).view(info.sizes))
        self._infos, self._arena = infos, arena


class _Arena:
    """Host memory, pinned for ``device``. torch's pinned allocator would round it up to a power of two."""

    def __init__(self, size: int, device: torch.device | None) -> None:
        if device is not None and device.type != "cuda":
            self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            return
        try:
            pages = huge_pages(size)
        except OSError as error:
            raise _no_memory(size, str(error)) from error
        self.memory = torch.frombuffer(pages, dtype=torch.uint8)
        if device is not None:
            with torch.cuda.device(device):
                status = torch.cuda.cudart().cudaHostRegister(self.memory.data_ptr(), size, 1)  # 1: for all devices.
            if int(status):
                # CUDA keeps the error for whoever asks next. A kernel's launch asks, so let that be this one.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)
                raise _no_memory(size, f"cudaHostRegister: {torch.cuda.cudart().cudaGetErrorString(status)}")
            weakref.finalize(self, _unpin, self.memory, os.getpid()).atexit = False


def _unpin(memory: torch.Tensor, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not call CUDA.
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def _no_memory(size: int, reason: str) -> StagewiseError:
    return StagewiseError(
        f"a background save needs {format_bytes(size)} of host memory for its copy of this rank's state ({reason}). "
        "Give the job more memory, or save in the foreground, which needs none."
    )
