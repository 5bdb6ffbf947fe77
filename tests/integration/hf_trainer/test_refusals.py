"""What would lose its meaning in a pipeline is refused on every rank, with the remedy."""

import os
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
import transformers
import trl
from torch.utils.data import DataLoader, DistributedSampler

import stagewise
from stagewise.integrations.transformers import PipelineMixin, PipelineTrainer
from stagewise.integrations.trl import PipelineSFTTrainer
from tests.integration.hf_trainer import jobs
from tests.integration.hf_trainer.jobs import Job


def assert_refused(outcomes, text):
    for error in outcomes:
        assert isinstance(error, stagewise.StagewiseError) and text in str(error), error


ARGUMENTS = {
    "auto_find_batch_size": ({"auto_find_batch_size": True}, 2, "raise gradient_accumulation_steps"),
    "fp16": ({"fp16": True}, 2, "Use bf16"),
    "push_to_hub": ({"push_to_hub": True}, 2, "hub_strategy='end'"),
    "lomo": ({"optim": "lomo"}, 2, "needs the whole model"),
    "adafactor with replicas": ({"optim": "adafactor"}, 1, "sharded over replicas"),
    "too many stages": ({}, 3, "must divide the job's number of ranks, 2"),
}


@pytest.mark.parametrize(("arguments", "pp_degree", "text"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_an_argument_that_would_lose_its_meaning_is_refused(ranks, models, tmp_path, arguments, pp_degree, text):
    job = Job(jobs.causal_lm, models / "llama", arguments)
    assert_refused(ranks(2).outcomes(jobs.run, job, tmp_path, pp_degree), text)


def with_deepspeed(folder, from_launcher):
    """It is set afterwards, since the arguments would import DeepSpeed."""
    with jobs.as_under_torchrun():
        arguments = transformers.TrainingArguments(str(folder))
        arguments.deepspeed = None if from_launcher else {"zero_optimization": {"stage": 2}}
        with mock.patch.dict(os.environ, {"ACCELERATE_USE_DEEPSPEED": str(from_launcher).lower()}):
            PipelineTrainer(folder, arguments)


@pytest.mark.parametrize("from_launcher", [False, True])
def test_deepspeed_is_refused(ranks, models, from_launcher):
    assert_refused(ranks(2).outcomes(with_deepspeed, models / "llama", from_launcher), "replicas already")


def construct_subclass(folder, bases, method, is_in_front):
    methods = {method: lambda *args: None} if method else {}
    if is_in_front:
        trainer = type("Mine", bases, methods)
    else:
        trainer = type("Both", (PipelineMixin, type("Mine", bases, methods)), {})
    with jobs.as_under_torchrun():
        trainer(folder, transformers.TrainingArguments(str(folder)))


CLASSES = {
    "compute_loss": ((transformers.Trainer,), "compute_loss", False, "Mine overrides compute_loss"),
    "training_step": ((PipelineSFTTrainer,), "training_step", True, "Mine overrides training_step"),
    "save_model": ((transformers.Trainer,), "save_model", False, "have that method call super()"),
    "DPO": ((trl.DPOTrainer,), None, False, "DPOTrainer computes its loss"),
    "SFT": ((trl.SFTTrainer,), None, False, "PipelineSFTTrainer"),
}


@pytest.mark.parametrize(("bases", "method", "is_in_front", "text"), CLASSES.values(), ids=CLASSES)
def test_a_method_that_would_be_bypassed_is_refused(ranks, models, bases, method, is_in_front, text):
    assert_refused(ranks(1).outcomes(construct_subclass, models / "llama", bases, method, is_in_front), text)


class ShardingByRank(PipelineTrainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, sampler=DistributedSampler(self.train_dataset))


def sharded_by_rank(folder):
    stock, _, *others = jobs.causal_lm(folder)
    return stock, ShardingByRank, *others


def test_a_loader_that_is_sharded_by_rank_is_refused(ranks, models, tmp_path):
    outcomes = ranks(2).outcomes(jobs.run, Job(sharded_by_rank, models / "llama"), tmp_path, 2)
    assert_refused(outcomes, "num_replicas=trainer.pipeline.dp_degree")


def give_to_stock_trainer(job, folder, as_pipeline):
    with jobs.as_under_torchrun():
        stock, _, arguments_class, _, keywords = job.task(job.model)
        pipeline = stagewise.Pipeline.from_pretrained(job.model, **job.keywords)
        arguments = arguments_class(str(folder), use_cpu=True)
        stock(pipeline if as_pipeline else pipeline.parts[0], arguments, **keywords)


@pytest.mark.parametrize(
    ("task", "keywords", "as_pipeline"),
    [(jobs.causal_lm, {}, False), (jobs.causal_lm, {}, True), (jobs.chats, jobs.lora(), False)],
)
def test_the_stock_trainer_refuses_a_stage_and_names_ours(ranks, models, tmp_path, task, keywords, as_pipeline):
    job = Job(task, models / "llama", keywords=keywords)
    assert_refused(ranks(2).outcomes(give_to_stock_trainer, job, tmp_path, as_pipeline), "PipelineTrainer")


def use_the_model_afterwards(source, folder):
    with jobs.as_under_torchrun():
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        arguments = transformers.TrainingArguments(str(folder))
        trainer = PipelineTrainer(model, arguments, pp_degree=2)
        assert all(weight.is_meta for weight in model.parameters())
        assert trainer.get_num_trainable_parameters() == model.num_parameters() > trainer.model.num_parameters()
        with pytest.raises(stagewise.LayoutError, match=r"call trainer\.save_model"):
            model.save_pretrained(folder)
        with pytest.raises(stagewise.ConfigError, match="An earlier trainer has split this model"):
            PipelineTrainer(model, arguments, pp_degree=2)


def test_the_scripts_own_model_cannot_be_saved_half_trained(ranks, models, tmp_path):
    ranks(2).run(use_the_model_afterwards, models / "llama", tmp_path)


class DrawingOnOneRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if dist.get_rank() == 1:
            random.random()


def test_stages_whose_generators_differ_still_get_the_same_batches(ranks, models, tmp_path):
    job = Job(jobs.random_collator, models / "llama", {"max_steps": 3})
    stock = ranks(1).run(jobs.run, job, tmp_path / "stock")[0]
    job = replace(job, keywords={"callbacks": [DrawingOnOneRank()]})
    jobs.assert_same_run(ranks(2).run(jobs.run, job, tmp_path / "ours", 2)[0], stock)
