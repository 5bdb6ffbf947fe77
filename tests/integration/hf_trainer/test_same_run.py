"""A script that changes its trainer's name logs the same figures and ends with the same weights."""

from dataclasses import replace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import stagewise
from stagewise.huggingface import build_on_meta
from stagewise.integrations.transformers import PipelineTrainer
from tests.integration.hf_trainer import jobs
from tests.integration.hf_trainer.jobs import Job, assert_same_run, run


def squared_loss(outputs, labels, num_items_in_batch):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return losses.square().sum() / (num_items_in_batch or (labels[:, 1:] != -100).sum())


def own_optimizer(model):
    head, *others = model.parameters()
    optimizer = torch.optim.SGD([{"params": [head], "lr": 0.3}, {"params": others}], lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)


def token_sum(evaluation):
    return {"tokens": evaluation.predictions.sum()}


ASSISTANT = {"assistant_only_loss": True}
PACKING = {"packing": True, "max_length": 48}
ONE_REPLICA = {
    "causal LM": Job(jobs.causal_lm, "llama"),
    "by name, with a random collator": Job(jobs.random_collator, "llama", {"max_grad_norm": 0}, by_name=True),
    "label smoothing": Job(jobs.causal_lm, "llama", {"label_smoothing_factor": 0.2, "optim": "adafactor"}),
    "own loss and optimizer": Job(
        jobs.causal_lm,
        "llama",
        {"activation_checkpointing": True},
        {"compute_loss_func": squared_loss, "optimizers": own_optimizer},
    ),
    "classifier": Job(jobs.classifier, "bert", {"lr_scheduler_type": "cosine"}, predicts=True),
    "encoder-decoder": Job(
        jobs.encoder_decoder,
        "t5",
        {"predict_with_generate": True, "generation_max_length": 4},
        {"compute_metrics": token_sum},
    ),
    "chats and LoRA": Job(jobs.chats, "llama", ASSISTANT, jobs.lora(), by_name=True),
    "packed chats and LoRA": Job(jobs.chats, "llama", ASSISTANT | PACKING, jobs.lora()),
    "chats with their own loss": Job(jobs.chats, "llama", {}, {"compute_loss_func": squared_loss}, predicts=True),
    "an adapter on the last stage only": Job(
        jobs.chats,
        "llama",
        {"label_smoothing_factor": 0.1, "max_steps": 3},
        {"peft_config": peft.LoraConfig(layers_to_transform=[3], target_modules=["v_proj"], use_dora=True)},
        by_name=True,
    ),
    "experts": Job(jobs.chats, "mixtral", {"loss_type": "dft"}, by_name=True),
}
TWO_REPLICAS = {
    "causal LM": Job(jobs.causal_lm, "llama", {"train_sampling_strategy": "batch_rebalance"}),
    "stream": Job(jobs.streaming, "llama", {"max_steps": 3}, {"optimizers": own_optimizer}, predicts=True),
    "classifier": ONE_REPLICA["classifier"],
    "chats and LoRA": ONE_REPLICA["chats and LoRA"],
}


def cases(by_name, on_each_change):
    for name, job in by_name.items():
        yield pytest.param(job, id=name, marks=() if name in on_each_change else pytest.mark.nightly)


MAIN_CASES = ("causal LM", "classifier", "encoder-decoder", "chats and LoRA", "packed chats and LoRA")


def evaluation_steps(result):
    """The steps that each evaluation's and prediction's speed stands for."""
    reports = [("eval", log) for log in result.logs if "eval_runtime" in log]
    reports += [("test", result.predictions.metrics)] if result.predictions else []
    return [round(log[f"{prefix}_steps_per_second"] * log[f"{prefix}_runtime"]) for prefix, log in reports]


def compare(ranks, job, folder, replicas, **bounds):
    stock = ranks(replicas).run(run, job, folder / "stock")[0]
    ours = ranks(2 * replicas).run(run, job, folder / "ours", 2)
    assert_same_run(ours[0], stock, **bounds)
    assert evaluation_steps(ours[0]) == evaluation_steps(stock) != []
    for result in ours if job.predicts else ():
        assert len(result.predictions.predictions) == 7
        np.testing.assert_allclose(result.predictions.predictions, stock.predictions.predictions, atol=1e-4)
        np.testing.assert_array_equal(result.predictions.label_ids, stock.predictions.label_ids)


@pytest.mark.parametrize("job", list(cases(ONE_REPLICA, MAIN_CASES)))
def test_two_stages_equal_the_stock_trainer_in_one_process(ranks, models, tmp_path, job):
    compare(ranks, replace(job, model=models / job.model), tmp_path, replicas=1)


@pytest.mark.parametrize("job", list(cases(TWO_REPLICAS, ["causal LM"])))
def test_two_replicas_of_two_stages_equal_the_stock_trainer_under_ddp(ranks, models, tmp_path, job):
    compare(ranks, replace(job, model=models / job.model), tmp_path, replicas=2)


@pytest.mark.nightly
def test_bfloat16_rounds_as_in_the_stock_trainer(ranks, models, tmp_path):
    job = Job(jobs.chats, models / "llama", {"bf16": True, "use_cpu": True}, jobs.lora())
    compare(ranks, job, tmp_path, replicas=1)


def run_and_measure_widths(job, output, pp_degree=None):
    with mock.patch.object(torch.nn.functional, "embedding", wraps=torch.nn.functional.embedding) as embedding:
        result = run(job, output, pp_degree)
    return result, {call.args[0].shape[1] for call in embedding.call_args_list}


def test_a_batch_that_is_padded_to_a_fixed_length_is_trimmed_and_gives_the_stock_weights(ranks, models, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "llama")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False, pad_to_multiple_of=32)
    job = Job(jobs.causal_lm, models / "llama", {"max_steps": 2}, {"data_collator": collator})
    [(stock, stock_widths)] = ranks(1).run(run_and_measure_widths, job, tmp_path / "stock")
    (ours, widths), _ = ranks(2).run(run_and_measure_widths, job, tmp_path / "ours", 2)
    assert stock_widths == {32} and max(widths) < 32
    assert_same_run(ours, stock)


def test_the_saved_model_loads_with_its_tokenizer(ranks, models, tmp_path):
    (result, _) = ranks(2).run(run, Job(jobs.causal_lm, models / "llama", {"max_steps": 2}), tmp_path, 2)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final", output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_array_equal(model.lm_head.weight.detach(), result.weights["model.embed_tokens.weight"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "final").pad_token == "<end>"


def train_a_new_head(source, folder):
    with jobs.as_under_torchrun():
        *_, model_class, keywords = jobs.classifier(source)
        model = build_on_meta(source, model_class=model_class, num_labels=3, pad_token_id=256)
        arguments = transformers.TrainingArguments(str(folder), **jobs.ARGUMENTS, neftune_noise_alpha=5)
        trainer = PipelineTrainer(model, arguments, **keywords)
        before = trainer.evaluate(keywords["train_dataset"])["eval_loss"]
        trainer.train()
        trainer.save_model()
        return before, trainer.evaluate(keywords["train_dataset"])["eval_loss"]


@pytest.mark.nightly
def test_a_model_from_build_on_meta_trains_its_new_head(ranks, models, tmp_path):
    before, after = ranks(2).run(train_a_new_head, models / "llama", tmp_path)[0]
    assert after < before
    assert jobs.read_weights(tmp_path)["score.weight"].shape == (3, 32)


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(4))

    def forward(self, features, labels):
        for layer in self.layers:
            features = layer(features).tanh()
        return {"loss": (features.sum(-1) - labels).square().mean()}


def train_a_plain_module(folder, trainer_class):
    with jobs.as_under_torchrun():
        torch.manual_seed(0)
        samples = [{"features": features, "labels": features.sum()} for features in torch.randn(17, 4)]
        arguments = transformers.TrainingArguments(str(folder), **jobs.ARGUMENTS)
        trainer = trainer_class(Regressor(), arguments, train_dataset=samples, eval_dataset=samples)
        trainer.train()
        trainer.save_model()
        return trainer.state.log_history


@pytest.mark.nightly
def test_a_plain_module_trains_and_is_saved_as_a_checkpoint(ranks, tmp_path):
    stock = ranks(1).run(train_a_plain_module, tmp_path / "stock", transformers.Trainer)[0]
    ours = ranks(2).run(train_a_plain_module, tmp_path / "ours", PipelineTrainer)[0]
    stagewise.load(tmp_path / "ours", model=(model := Regressor()))
    weights = {name: weight.numpy() for name, weight in model.state_dict().items()}
    expected = jobs.Result(stock, jobs.read_weights(tmp_path / "stock"), None, None)
    assert_same_run(jobs.Result(ours, weights, None, None), expected)
