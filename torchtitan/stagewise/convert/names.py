"""Upstream's state-dict adapters, asked about one weight at a time so that no whole model is in memory."""

import copy
from collections.abc import Mapping
from functools import cached_property

import torch
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import ConfigError, plan_stages
from stagewise.names import summarize_names
from torchtitan.stagewise.models.registry import build_on_meta


class NameMapping:
    """The unsplit model's weights under torchtitan's names and under Hugging Face's."""

    def __init__(self, spec: TrainSpec, model_args: BaseModelArgs) -> None:
        if spec.state_dict_adapter is None:
            raise ConfigError("this model's TrainSpec has no state_dict_adapter, so it has no Hugging Face names.")
        model = build_on_meta(spec, model_args)
        self.layout = plan_stages(model, 1)
        self._parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        self.first_of_tie = {name: tie[0] for tie in self.layout.ties for name in tie[1:]}
        # Told of a tie, an adapter expects the whole state dict. Ties are handled here, for every model alike.
        untied = copy.deepcopy(model_args)
        if hasattr(untied, "enable_weight_tying"):
            untied.enable_weight_tying = False
        self._adapter = spec.state_dict_adapter(untied, None)

    @cached_property
    def pieces(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """For each of our names, Hugging Face's tensors with their shapes: one, or one for each expert."""
        pieces: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in self.layout.shapes.items():
            try:
                converted = self.to_hf(name, torch.empty(shape, device="meta")) if shape is not None else {}
            except KeyError:
                converted = {}
            pieces[name] = {theirs: tuple(tensor.shape) for theirs, tensor in converted.items()}
        if unknown := [name for name, own in pieces.items() if not own and name in self._parameters]:
            raise ConfigError(
                f"{type(self._adapter).__name__} cannot convert {summarize_names(unknown)} one weight at a time. "
                "Use the scripts in torchtitan's scripts/checkpoint_conversion for this model."
            )
        return pieces

    def to_hf(self, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        return self._adapter.to_hf({name: tensor.contiguous()})

    def from_hf(self, name: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._adapter.from_hf(dict(tensors))[name]
