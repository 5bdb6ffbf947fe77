"""What a job reports at each step, on rank 0's console and in one unbroken TensorBoard run."""

import dataclasses
import logging
import os
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter
from torchtitan.components.metrics import BaseLogger, LoggerContainer, MetricsProcessor, WandBLogger
from torchtitan.distributed import ParallelDims

from stagewise import SaveReport
from stagewise.errors import ConfigError
from torchtitan.stagewise.config import JobConfig

logger = logging.getLogger("stagewise")

BUSY = "pipeline/busy(%)/stage_"
_GPU_ONLY = ("memory/", "mfu", "validation_metrics/memory/")


class Metrics(MetricsProcessor):
    """Upstream computes the figures. This shows them on rank 0, and drops what a CPU does not have."""

    def __init__(self, job_config: JobConfig, parallel_dims: ParallelDims) -> None:
        unlogged = dataclasses.replace(job_config.metrics, enable_tensorboard=False, enable_wandb=False)
        super().__init__(dataclasses.replace(job_config, metrics=unlogged), parallel_dims)
        self._config = job_config
        self._device = torch.device("cpu")
        self._sinks = LoggerContainer()
        self.logger = _CallbackLogger(self._record)
        self.last_validation: tuple[int, float] | None = None
        """Its step and its loss."""
        self.tokens_seen = 0
        """Over all ranks, since the run's first step."""

    def start(self, step: int, device: torch.device) -> None:
        """Open the logs of a run that goes on from ``step``."""
        self._device = device
        self.time_last_log = time.perf_counter()
        settings = self._config.metrics
        if dist.get_rank() and not settings.save_for_all_ranks:
            return
        folder = os.path.join(self._config.job.dump_folder, settings.save_tb_folder)
        folder = os.path.join(folder, f"rank_{dist.get_rank()}") if settings.save_for_all_ranks else folder
        if settings.enable_tensorboard:
            self._sinks.add_logger(_TensorBoard(folder, step))
        if settings.enable_wandb:
            try:
                self._sinks.add_logger(WandBLogger(folder, self._config))
            except ImportError:
                raise ConfigError(
                    "metrics.enable_wandb needs the wandb package. Install it, or turn that off."
                ) from None

    def log(
        self,
        step: int,
        global_avg_loss: float,
        global_max_loss: float,
        grad_norm: float,
        extra_metrics: dict[str, Any] | None = None,
    ) -> None:
        extra = {**(extra_metrics or {}), "n_tokens_seen": self.tokens_seen}
        super().log(step, global_avg_loss, global_max_loss, grad_norm, extra)

    def log_validation(self, loss: float, step: int, extra_metrics: dict[str, Any] | None = None) -> None:
        self.last_validation = step, loss
        super().log_validation(loss, step, extra_metrics)

    def log_save(self, step: int, report: SaveReport) -> None:
        self._sinks.log({"checkpoint/save(s)": report.seconds, "checkpoint/bytes": sum(report.bytes_per_rank)}, step)

    def log_blocked(self, step: int, seconds: float) -> None:
        self._sinks.log({"checkpoint/blocked(s)": seconds}, step)

    def close(self) -> None:
        self._sinks.close()

    def _record(self, metrics: dict[str, Any], step: int) -> None:
        if self._device.type == "cpu":
            metrics = {name: value for name, value in metrics.items() if not name.startswith(_GPU_ONLY)}
        self._sinks.log(metrics, step)
        logger.info("%s", self._console_line(metrics, step))

    def _console_line(self, metrics: dict[str, Any], step: int) -> str:
        color = self.color
        if "validation_metrics/loss" in metrics:
            return (
                f"{color.yellow}validate step: {step:2}  loss: {metrics['validation_metrics/loss']:8.5f}{color.reset}"
            )
        line = (
            f"{color.red}step: {step:2}  {color.green}loss: {metrics['loss_metrics/global_avg_loss']:8.5f}  "
            f"{color.orange}grad_norm: {metrics['grad_norm']:7.4f}  {color.yellow}lr: {metrics['lr']:.2e}  "
            f"{color.blue}tps: {round(metrics['throughput(tps)']):,}"
        )
        if busy := [f"{share:.0f}%" for name, share in metrics.items() if name.startswith(BUSY)]:
            line += f"  busy: {' '.join(busy)}"
        if "mfu(%)" in metrics:
            line += f"  {color.turquoise}memory: {metrics['memory/max_reserved(GiB)']:5.2f}GiB"
            line += f"  {color.cyan}tflops: {metrics['tflops']:,.2f}  {color.magenta}mfu: {metrics['mfu(%)']:.2f}%"
        return line + color.reset


class _CallbackLogger(BaseLogger):
    def __init__(self, log: Any) -> None:
        self.log = log  # type: ignore[method-assign]


class _TensorBoard(BaseLogger):
    """Every launch writes to the same run, and hides what an earlier one logged after the step that it resumed."""

    def __init__(self, folder: str, resumed_step: int) -> None:
        self._writer = SummaryWriter(folder, purge_step=resumed_step + 1)

    def log(self, metrics: dict[str, Any], step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if any(name.startswith("checkpoint/") for name in metrics):
            self._writer.flush()  # A crash then leaves no gap in the curves before the step that is resumed.

    def close(self) -> None:
        self._writer.close()
