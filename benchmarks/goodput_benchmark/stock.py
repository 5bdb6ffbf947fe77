"""The same trainer and slow folder, with torchtitan's own checkpoint manager, and so with stock DCP."""

from torchtitan.components.checkpoint import CheckpointManager

import goodput_benchmark.slow_store  # noqa: F401
from torchtitan.stagewise import trainer as our_trainer


class StockCheckpoints(CheckpointManager):
    told_to_stop = False

    def __init__(self, trainer: our_trainer.StagewiseTrainer) -> None:
        config = trainer.job_config
        state = trainer.dataloader, trainer.model_parts, trainer.optimizers, trainer.lr_schedulers
        super().__init__(*state, {"train_state": trainer}, config.checkpoint, None, config.job.dump_folder)
        self._trainer = trainer

    def load(self, step: int = -1) -> bool:
        loaded, trainer = super().load(step), self._trainer
        trainer.metrics_processor.start(trainer.step, trainer.device, trainer.layout.stages[-1].rank)
        return loaded


our_trainer.JobCheckpoints = StockCheckpoints
