"""Recipes for torchtitan 0.4 on the CPU. `JOB`, a JSON object, says which; each step's loss is printed in full."""

import dataclasses
import json
import os
import signal
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.base.module import ModuleList
from torchtitan.models.common.attention.attention import VarlenInnerAttention
from torchtitan.models.common.param_init import skip_param_init
from torchtitan.models.llama3.model import Llama3Model
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.training_engine import TrainingEngine
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from stagewise.integrations.torchtitan import with_stagewise

JOB = json.loads(os.environ["JOB"])


class Cpu:
    def __getattr__(self, name):
        answers = {"get_device_name": "CPU", "memory_stats": {}, "device_count": 1, "current_device": 0}
        return lambda *_: (answers | {"get_device_properties": SimpleNamespace(total_memory=1 << 34)}).get(name)


def attend(self, q_THK, k_THK, v_THV, *, scale=None, **kwargs):
    heads_first = (tensor.transpose(0, 1) for tensor in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=scale).transpose(0, 1)


def use_cpu():
    for name, module in list(sys.modules.items()):
        for attribute, value in (("device_type", "cpu"), ("device_module", Cpu())):
            if name.startswith("torchtitan.") and attribute in vars(module):
                setattr(module, attribute, value)
    VarlenInnerAttention.forward = attend
    divide = FSDPModule.set_gradient_divide_factor
    FSDPModule.set_gradient_divide_factor = lambda m, by: (divide(m, by), m.set_force_sum_reduction_for_comms(True))


class LayerList(ModuleList):
    """Upstream's decoder and its FSDP policy take the layers for a dict."""

    def values(self):
        return list(self)

    def items(self):
        return list(self.named_children())

    def register_module(self, name, module):
        self.add_module(name, module)


class ListLlama(Llama3Model):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        pass

    def __init__(self, config):
        super().__init__(config)
        self.layers = LayerList(self.layers.values())


def log(_, step, loss, highest, grad_norm, **__):
    if dist.get_rank() == dist.get_world_size() - 1:
        print(f"RESULT {step} {loss!r} {grad_norm!r}", flush=True)
        print(f"RANDOM {step} {torch.rand(()).item()!r}", flush=True)
        if step == JOB.get("signal_at"):
            os.kill(os.getpid(), signal.SIGTERM)


def spoil_a_weight_at(spoilt_step):
    """After the update, where upstream's own check of the loss and the gradients has passed."""
    update = TrainingEngine.optim_step

    def update_and_spoil(engine):
        norm = update(engine)
        if engine.num_completed_steps == spoilt_step and dist.get_rank() == 0:
            next(engine.model_parts[0].parameters()).detach().fill_(torch.nan)
        return norm

    TrainingEngine.optim_step = update_and_spoil


def job():
    spoil_a_weight_at(JOB.get("spoil_at"))
    use_cpu()
    MetricsProcessor.log = log
    parallelism = ParallelismConfig(
        pipeline_parallel_degree=JOB["pp"], pipeline_parallel_schedule="1F1B", num_pp_microbatches=2
    )
    config = llama3_debugmodel(seq_len=16, parallelism=parallelism)
    config.hf_assets_path, config.dump_folder = "assets", JOB["folder"]
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    config.training.steps, config.training.mixed_precision_param = JOB["steps"], "float32"
    config.training.num_tokens_per_train_step = 2 * config.training.num_tokens_per_microbatch_per_dp_rank
    config.training.disable_cuda_graphs = True
    config.model.local_compile_regions = []
    config.optim.lr_scheduler.total_steps = 10
    config.checkpointer = CheckpointManager.Config(
        interval=2, last_save_model_only=False, **JOB.get("checkpointer", {})
    )
    config.checkpointer.exclude_from_loading = JOB.get("exclude", [])
    if JOB.get("tied_list"):
        settings = {field.name: getattr(config.model, field.name) for field in dataclasses.fields(config.model)}
        config.model = ListLlama.Config(**settings | {"enable_weight_tying": True})
        config.model.tok_embeddings.param_init = {"weight": skip_param_init}
    return config if JOB.get("stock") else with_stagewise(config)
