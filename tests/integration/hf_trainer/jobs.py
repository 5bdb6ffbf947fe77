"""Fine-tuning scripts that run under the stock trainers or under ours, and differ in nothing else."""

import contextlib
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.state import AcceleratorState, GradientState

from stagewise.integrations.transformers import PipelineMixin, PipelineTrainer
from stagewise.integrations.trl import PipelineSFTTrainer

ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 3,
    "num_train_epochs": 2,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-5,  # A gradient that is zero but for rounding, as of BERT's key bias, must not become a step.
    "weight_decay": 0.1,
    "warmup_steps": 1,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "include_num_input_tokens_seen": "non_padding",
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "bf16": False,
}
TIMES = ("runtime", "per_second", "preparation_time")


class PipelineSeq2SeqTrainer(PipelineMixin, transformers.Seq2SeqTrainer):
    pass


@dataclass(frozen=True)
class Job:
    """`task` is one of the functions below. `keywords` go to the trainer, and `arguments` to its arguments."""

    task: object
    model: Path
    arguments: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)
    by_name: bool = False
    resume: object = None
    predicts: bool = False

    def but(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)


@dataclass
class Result:
    logs: list
    weights: dict
    predictions: object
    state: transformers.TrainerState


@contextlib.contextmanager
def as_under_torchrun():
    rank, size = (str(dist.get_rank()), str(dist.get_world_size())) if dist.is_initialized() else ("0", "1")
    variables = {"CI": "1", "OMP_NUM_THREADS": "1"}  # Under CI, TRL sends no telemetry.
    if size != "1":
        variables |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    datasets.disable_progress_bars()
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def build(job, output, pp_degree):
    """The stock trainer if `pp_degree` is None."""
    stock, ours, arguments_class, model_class, keywords = job.task(job.model)
    is_stock = pp_degree is None
    arguments = arguments_class(str(output), **(ARGUMENTS | {"use_cpu": is_stock} | job.arguments))
    takes_name = job.by_name and (stock is trl.SFTTrainer or not is_stock)
    model = str(job.model) if takes_name else model_class.from_pretrained(job.model)
    keywords |= job.keywords
    if "optimizers" in keywords:
        keywords["optimizers"] = keywords["optimizers"](model)
    if is_stock:
        return stock(model=model, args=arguments, **keywords)
    return ours(model=model, args=arguments, pp_degree=pp_degree, **keywords)


def run(job, output, pp_degree=None):
    with as_under_torchrun():
        trainer = build(job, output, pp_degree)
        trainer.train(resume_from_checkpoint=job.resume)
        predictions = trainer.predict(trainer.eval_dataset) if job.predicts else None
        trainer.save_model(str(output / "final"))
        trainer.accelerator.wait_for_everyone()
        return Result(trainer.state.log_history, read_weights(output / "final"), predictions, trainer.state)


def read_weights(folder):
    weights = {}
    for file in folder.glob("*.safetensors"):
        weights |= safetensors.torch.load_file(file)
    return {name: tensor.float().numpy().copy() for name, tensor in weights.items()}


def assert_same_run(ours, stock, tolerance=1e-4, but=()):
    assert len(ours.logs) == len(stock.logs) > 2
    for actual, expected in zip(ours.logs, stock.logs, strict=True):
        assert figures(actual, but) == pytest.approx(figures(expected, but), rel=tolerance, abs=0)
    assert ours.weights.keys() == stock.weights.keys() and stock.weights
    for name, expected in stock.weights.items():
        assert norm(ours.weights[name] - expected) <= tolerance * norm(expected), name


def norm(array):
    return float(torch.tensor(array).norm())


def figures(log, but=()):
    return {key: value for key, value in log.items() if not key.endswith((*TIMES, *but))}


def texts(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcde fgh", k=draw.randint(4, 24))) for _ in range(count)]


def tokenized(folder, label):
    """17 samples to train on and 7 to evaluate, so that the last batch and the last step are short."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    keywords = {"processing_class": tokenizer}
    for name, count in (("train_dataset", 17), ("eval_dataset", 7)):
        rows = []
        for text in texts(count, seed=count):
            encoded = tokenizer(text, return_token_type_ids=False)
            rows.append({"text": text, **encoded, **label(encoded["input_ids"])})
        keywords[name] = datasets.Dataset.from_list(rows)
    return tokenizer, keywords


def causal_lm(folder):
    tokenizer, keywords = tokenized(folder, lambda ids: {})
    keywords["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    classes = transformers.TrainingArguments, transformers.AutoModelForCausalLM
    return transformers.Trainer, PipelineTrainer, *classes, keywords


class DroppingLabels(transformers.DataCollatorForLanguageModeling):
    def __call__(self, samples):
        batch = super().__call__(samples)
        batch["labels"][:, 2:][torch.rand(batch["labels"][:, 2:].shape) < random.random()] = -100
        return batch


def random_collator(folder):
    *classes, keywords = causal_lm(folder)
    return *classes, keywords | {"data_collator": DroppingLabels(keywords["processing_class"], mlm=False)}


def streaming(folder):
    """Of one length, as the stock trainer needs to deal a stream out to several processes."""
    *classes, keywords = causal_lm(folder)
    for name in ("train_dataset", "eval_dataset"):
        keywords[name] = keywords[name].to_iterable_dataset(num_shards=3)
    collator = transformers.DataCollatorForLanguageModeling(keywords["processing_class"], False, pad_to_multiple_of=32)
    return *classes, keywords | {"data_collator": collator}


def accuracy(evaluation):
    predicted = evaluation.predictions.argmax(-1)
    return {"accuracy": (predicted == evaluation.label_ids).mean(), "samples": len(predicted)}


def classifier(folder):
    _, keywords = tokenized(folder, lambda ids: {"label": len(ids) % 3})
    classes = transformers.TrainingArguments, transformers.AutoModelForSequenceClassification
    return transformers.Trainer, PipelineTrainer, *classes, keywords | {"compute_metrics": accuracy}


def encoder_decoder(folder):
    tokenizer, keywords = tokenized(folder, lambda ids: {"labels": ids[::-2]})
    keywords["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
    classes = transformers.Seq2SeqTrainingArguments, transformers.AutoModelForSeq2SeqLM
    return transformers.Seq2SeqTrainer, PipelineSeq2SeqTrainer, *classes, keywords


def chats(folder):
    keywords = {}
    for name, count in (("train_dataset", 17), ("eval_dataset", 7)):
        rows = []
        for text in texts(count, seed=count):
            turns = [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-2]}]
            rows.append({"messages": turns})
        keywords[name] = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer, PipelineSFTTrainer, trl.SFTConfig, transformers.AutoModelForCausalLM, keywords


def lora(**options):
    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)}
