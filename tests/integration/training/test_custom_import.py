import pytest
import torch

from tests.integration.training import jobs

IMPORT = "--experimental.custom_import tests.integration.training.registrations"


def test_all_that_a_custom_import_adds_trains_and_resumes(tmp_path):
    flags = (
        f"{IMPORT} --model.name mine --optimizer.name SGD --model.converters freeze_norms --training.seq_len 16 "
        "--compile.enable --compile.components loss --compile.backend as_traced --optimizer.lr 0.5 "
        "--model.flavor narrow --model.hf_assets_path ./not-for-us"
    )
    jobs.train(tmp_path, f"{flags} --training.steps 2")
    assert "Resumed step 2 " in jobs.train(tmp_path, f"{flags} --training.steps 3")
    before, after = (jobs.read_checkpoint(jobs.step_folder(tmp_path, step)) for step in (2, 3))
    for name in ("tok_embeddings.weight", "output.weight"):
        momentum = after[f"optimizer.state.{name}.momentum_buffer"]
        assert momentum.abs().max() > 1e-3
        torch.testing.assert_close(after[name], before[name] - 0.5 * momentum)
    seen = after["optimizer.state.tok_embeddings.weight.momentum_buffer"].any(dim=1)
    assert seen[ord("e")] and not seen[257:].any()
    assert after["norm.weight"].eq(1).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.name SGD", "give llama3's TrainSpec a build_optimizers_fn"),
        ("--model.converters freeze_norm", "Did you mean 'freeze_norms'?"),
    ],
)
def test_a_name_that_the_import_did_not_add_is_refused_before_any_rank_starts(tmp_path, flags, message):
    assert message in jobs.train(tmp_path, f"{IMPORT} {flags}", status=2)
    assert not list(tmp_path.iterdir())
