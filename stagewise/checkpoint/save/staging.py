"""A background save's private copy of the tensors, in host buffers that are kept between saves."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from stagewise.checkpoint.state.items import Item, changes_only_in_step
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo
from stagewise.errors import StagewiseError
from stagewise.names import summarize_names


class StagingRequest:
    """The instant of a save, taken on the training thread so that another thread can copy the state as it was."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._versions = [(item, _version(item.value)) for item in items if _tracks_changes(item)]
        devices = {item.value.device for item in items if isinstance(item.value, torch.Tensor)}
        self._events = {
            device: torch.accelerator.current_stream(device).record_event()
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Run device work after all that was queued up to this moment, and beside all that came later."""
        with contextlib.ExitStack() as streams:
            for device, event in self._events.items():
                torch.accelerator.set_device_index(device)
                stream = torch.Stream(device)
                stream.wait_event(event)
                streams.callback(stream.synchronize)
                streams.enter_context(stream)
            yield

    def check_unchanged(self) -> None:
        """Wait for the queued copies, and refuse them if training changed a tensor meanwhile."""
        for device in self._events:
            torch.accelerator.current_stream(device).synchronize()
        if changed := [item.name for item, version in self._versions if _version(item.value) != version]:
            raise StagewiseError(
                f"{summarize_names(changed)} changed while a background save was copying them, so it was not "
                "committed. Call wait_for_snapshot() before changing weights outside optimizer.step()."
            )


class Snapshot:
    def __init__(self) -> None:
        self._buffers: dict[ShardInfo, torch.Tensor] = {}

    def take(self, shards: Sequence[LocalShard], moment: StagingRequest) -> list[LocalShard]:
        """Copy the shards that are still live, inside ``moment.side_stream()``."""
        live = [shard for shard in shards if changes_only_in_step(shard.item)]
        self._buffers = {info: self._buffers[info] for info, _, _ in live if info in self._buffers}
        for info, value, _ in live:
            if info not in self._buffers:
                pinned = not info.on_host
                self._buffers[info] = torch.empty(info.sizes, dtype=info.dtype, device="cpu", pin_memory=pinned)
            self._buffers[info].copy_(value.detach(), non_blocking=True)
        moment.check_unchanged()
        return [shard._replace(value=self._buffers.get(shard.info, shard.value)) for shard in shards]


def _version(tensor: torch.Tensor) -> int:
    """A DTensor and its shard count their changes apart."""
    return tensor._version + (tensor._local_tensor._version if isinstance(tensor, DTensor) else 0)


def _tracks_changes(item: Item) -> bool:
    return changes_only_in_step(item) and not item.value.is_inference()
