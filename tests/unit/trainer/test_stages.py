import pytest
import torch

from stagewise.names import fold_names
from torchtitan.stagewise.config import load_config
from torchtitan.stagewise.models.llama import LlamaArgs
from torchtitan.stagewise.models.registry import (
    build_on_meta,
    model_from_record,
    model_record,
    resolve_model,
)
from torchtitan.stagewise.parallel.stage_layout import layout_for


def meta_model(flags):
    config = load_config(flags.split())
    return build_on_meta(*resolve_model(config)), config


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ["0: tok_embeddings layers.{0..2}", "1: layers.{3..5} norm output"]),
        ("--model.flavor 8b", ["0: tok_embeddings layers.{0..16}", "1: layers.{17..31} norm output"]),
        (
            "--model.flavor 8b --parallelism.pipeline_parallel_device_memory_gib 71",
            ["0: tok_embeddings layers.{0..15}", "1: layers.{16..31} norm output"],
        ),
        (
            "--parallelism.pipeline_parallel_split_points layers.4",
            ["0: tok_embeddings layers.{0..3}", "1: layers.{4..5} norm output"],
        ),
        (
            "--parallelism.pipeline_parallel_last_stage_less_layers 3",
            ["0: tok_embeddings layers.{0..3}", "1: layers.{4..5} norm output"],
        ),
        (
            "--parallelism.module_fqns_per_model_part tok_embeddings layers,norm,output",
            ["0: tok_embeddings", "1: layers norm output"],
        ),
        (
            "--parallelism.pipeline_parallel_degree 4 --parallelism.pipeline_parallel_schedule Interleaved1F1B",
            ["0: tok_embeddings", *(f"{(layer + 1) % 4}: layers.{layer}" for layer in range(6)), "3: norm output"],
        ),
        (
            "--parallelism.pipeline_parallel_layers_per_stage 2 --parallelism.pipeline_parallel_schedule ZBVZeroBubble",
            ["0: tok_embeddings layers.0", "1: layers.{1..2}", "1: layers.{3..4}", "0: layers.5 norm output"],
        ),
    ],
)
def test_the_parallelism_settings_decide_the_stages(flags, expected):
    layout = layout_for(*meta_model(flags))
    assert [f"{stage.rank}: {' '.join(fold_names(stage.modules))}" for stage in layout.stages] == expected


@pytest.mark.parametrize(("flavor", "count"), [("7B", 6_738_415_616), ("13B", 13_015_864_320), ("70B", 68_976_648_192)])
def test_llama2_has_its_published_size(flavor, count):
    model, _ = meta_model(f"--model.name llama2 --model.flavor {flavor}")
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_checkpoints_model_record_builds_the_same_model_again():
    args = LlamaArgs(dim=32, n_layers=1, n_heads=2, vocab_size=8, hidden_dim=77, enable_weight_tying=True)
    args.rope_scaling_args.scaling_factor = 1.0
    spec, rebuilt = model_from_record(model_record("llama3", "pretrained", args))
    model = build_on_meta(spec, rebuilt)
    assert rebuilt == args and model.output.weight is model.tok_embeddings.weight
    assert model.layers["0"].feed_forward.w1.weight.shape == torch.Size([77, 32])
