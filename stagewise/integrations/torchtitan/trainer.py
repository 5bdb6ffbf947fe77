"""Upstream's trainer and engine, with our stages, ties and checkpoints in their places."""

import dataclasses
from functools import partial
from typing import Any

import torch
from torch import nn
from torchtitan.trainer import Trainer
from torchtitan.training_engine import TrainingEngine

from stagewise import ConfigError, TiedWeights
from stagewise.integrations.torchtitan.checkpoints import Checkpoints, Options
from stagewise.integrations.torchtitan.stages import NameKeepingSplit


class _Engine(TrainingEngine):
    def _initialize_model(self, **options: Any) -> None:
        if self.config.ties_embeddings:
            self.model_config.enable_weight_tying = True
        split = NameKeepingSplit()
        with split.in_place_of_upstreams():
            super()._initialize_model(**options)
        self._layout, self._ties = split.layout, None
        if split.layout and split.layout.ties:
            if self.config.optim.enable_cuda_graph:
                raise ConfigError("a CUDA graph cannot sum tied weights over stages. Turn optim.enable_cuda_graph off.")
            pipeline = self.parallelism_context.get_mesh("pp").get_group()
            self._ties = TiedWeights(self.model_parts, split.layout, pipeline)
            self._ties.broadcast()

    def _initialize_optim(self) -> None:
        super()._initialize_optim()
        if self._ties:
            self.optim.gradient_clipper = _TiedClipper(self.optim.gradient_clipper, self._ties)

    def _initialize_checkpointer(self, *, extra_states: dict[str, Any] | None, sd_adapter: Any) -> None:
        if self.optim.ema is not None:
            raise ConfigError("the plug-in does not save optim.ema. Turn it off, or use upstream's checkpointer.")
        context = self.parallelism_context
        self.checkpointer = Checkpoints(
            self.config,
            self._layout,
            {name: getattr(context, name) for name in ("pp", "tp", "dp_shard", "dp_replicate", "cp", "ep")},
            self.device,
            model_parts=self.model_parts,
            optimizers=self.optim.optimizers,
            lr_schedulers=self.optim.lr_schedulers,
            ema=None,
            extra_states={"train_state": self, **(extra_states or {})},
            sd_adapter=sd_adapter,
            base_folder=self.output_dir,
        )


@dataclasses.dataclass
class _TiedClipper:
    clipper: Any
    ties: TiedWeights

    def clip_grad_norm_(self, parameters: list[nn.Parameter], max_norm: float, **options: Any) -> torch.Tensor:
        return self.ties.sum_and_clip(parameters, max_norm, partial(self.clipper.clip_grad_norm_, **options))


class _Trainer(Trainer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        stagewise: Options
        ties_embeddings: bool
        """Under a pipeline, upstream's checks refuse the model's own flag, so it waits here until they are done."""

    engine_cls = _Engine

    def should_continue_training(self) -> bool:
        return super().should_continue_training() and not self.engine.checkpointer.told_to_stop


def with_stagewise(
    config: Trainer.Config, *, keep_every: int = 0, local_folder: str | None = None, local_interval: int = 10
) -> Trainer.Config:
    """The same job with Stagewise in it. Call it last in a recipe, and return its result.

    Args:
        config: The job, with a ``checkpointer``, whose settings keep their meaning.
        keep_every: Besides the latest, keep each step that is a multiple of this.
        local_folder: A folder on each node's own disk, for snapshots between the saves.
        local_interval: Take a snapshot every this many steps.
    """
    if type(config) is not Trainer.Config:
        raise ConfigError(f"with_stagewise takes upstream's own Trainer.Config, not a {type(config).__qualname__}.")
    if config.checkpointer is None:
        raise ConfigError("the job saves no checkpoints. Set config.checkpointer = CheckpointManager.Config() first.")
    if config.checkpointer.purge_exempt is not None:
        raise ConfigError("checkpointer.purge_exempt is not supported. Pass keep_every to with_stagewise.")
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    ties = config.parallelism.pipeline_parallel_degree > 1 and getattr(config.model, "enable_weight_tying", False)
    if ties:
        settings["model"] = dataclasses.replace(config.model, enable_weight_tying=False)
    options = Options(keep_every, local_folder, local_interval)
    return _Trainer.Config(**settings, stagewise=options, ties_embeddings=ties)
