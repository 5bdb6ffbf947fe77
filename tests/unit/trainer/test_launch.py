import logging

import pytest

from torchtitan.stagewise import launch
from torchtitan.stagewise.launch import agent, console, preflight
from torchtitan.stagewise.patches import device

STAGES = "--parallelism.module_fqns_per_model_part"


@pytest.fixture(autouse=True)
def no_rank_starts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(agent, "join", lambda *arguments: pytest.fail("ranks were started"))
    monkeypatch.setattr(console, "set_up_logging", lambda *arguments, **options: None)
    monkeypatch.setattr(preflight, "gpu_count", lambda: 0)
    monkeypatch.setattr(device, "gpu_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("NGPU", "LOG_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        (
            {},
            "--parallelism.pipeline_parallel_degree 9 --training.local_batch_size 18",
            "more than the model's 6 layers",
        ),
        ({"NGPU": "3"}, "", "needs 2 ranks or a multiple of that"),
        ({"NGPU": "two"}, "", "NGPU is 'two'"),
        ({"PET_NNODES": "4:3"}, "", "PET_NNODES is '4:3'"),
        ({"PET_NNODES": "2", "PET_RDZV_BACKEND": "etcd"}, "", "Set PET_RDZV_BACKEND=c10d"),
        ({"LOG_RANK": "all"}, "", "LOG_RANK is 'all'"),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "", "CUDA_VISIBLE_DEVICES is '0,1', but torch"),
        ({}, "--compile.enable --compile.backend inducter", "Did you mean 'inductor'?"),
        ({}, "--compile.components model,los", "Did you mean 'loss'?"),
        ({}, "--model.hf_assets_path ./absent/tokenizer.model", "absent/tokenizer.model"),
        ({}, "--training.dataset ./absent.txt", "absent.txt"),
        ({}, "--job.config_file absent.toml", "absent.toml"),
        ({}, "--model.name lama3", "Did you mean 'llama3'?"),
        ({}, "--model.flavor 8", "Did you mean '8B'?"),
        ({}, "--model.flavor pretrained", "needs model.hf_assets_path"),
        ({}, "--parallelism.tensor_parallel_degree 3 --training.seq_len 48", "the model's 16 key-value heads"),
        ({}, "--parallelism.pipeline_parallel_split_points layer.3", "Did you mean 'layers.3'?"),
        ({}, "--parallelism.pipeline_parallel_split_points layers.2,layers.4", "makes 3 stages"),
        ({}, f"{STAGES} tok_embeddings,norm layers,output", "norm is on stage 0, ahead of layers.5 on stage 1"),
        ({}, f"{STAGES} layers,norm,output tok_embeddings", "layers.0 is on stage 0, ahead of tok_embeddings"),
        ({}, "--model.name deepseek_v3 --validation.enable", "deepseek_v3 has no validator"),
        ({}, "--parallelism.context_parallel_degree 2", "context_parallel_degree above 1 has no CPU kernel"),
        ({}, "--model.flavor debugmodel_flex_attn", "with its flex attention, has no CPU kernel"),
        ({}, "--model.name gpt_oss --parallelism.pipeline_parallel_degree 1", "has no CPU kernel"),
        ({}, "--model.converters quantize.linear.float8", "float8"),
        ({}, "--comm.mode fake_backend", "use `stagewise plan`"),
        ({}, "--experimental.custom_import no_such_module", "cannot be imported"),
    ],
)
def test_bad_input_ends_with_one_message_before_any_rank_starts(
    variables, flags, expected, monkeypatch, capsys, tmp_path
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launch.main(flags.split()) == 2
    message = capsys.readouterr().err
    assert expected in message and message.count("Error: ") == 1 and "Traceback" not in message
    assert not list(tmp_path.iterdir())
    assert logging.getLogger().manager.disable == logging.NOTSET


def test_gpus_that_torch_cannot_use_stop_the_job_unless_they_are_hidden(monkeypatch, capsys, tmp_path):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nPlease update it.")

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr("torch.cuda.init", old_driver)
    device.check_enough_gpus(2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert launch.main([]) == 2
    message = capsys.readouterr().err
    assert "nvidia0" in message and "too old (found version 11040)" in message and "CUDA_VISIBLE_DEVICES=''" in message
