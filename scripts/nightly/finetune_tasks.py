"""Fine-tune pretrained models of four tasks on two stages, resume on three, and compare the export with one process.

    python -m scripts.nightly.finetune_tasks [NAME ...]

It exits 1 if an exported tensor is not where the same steps of transformers' own model take it.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from scripts.nightly.model_sweep.batches import IGNORED, mask_of
from stagewise import Checkpointer, Pipeline
from tests.ranks import RankPool

STEPS_ON_TWO, STEPS = 2, 4
BOUND = 1e-3
"""Of the distance that the steps move a tensor, beside the rounding of its own values at each step."""


class Job(NamedTuple):
    source: str
    auto_class: str
    settings: dict[str, Any]


JOBS = {
    "t5-small": Job("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"dropout_rate": 0.0}),
    "distilbert": Job(
        "distilbert/distilbert-base-uncased",
        "AutoModelForSequenceClassification",
        {"num_labels": 3, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "dinov2-small": Job("facebook/dinov2-small", "AutoModelForImageClassification", {"num_labels": 3}),
    "whisper-tiny": Job("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", {}),
}


def batch_of(name: str, step: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(step)

    def words(lengths: list[int], padding: int) -> torch.Tensor:
        mask = mask_of(lengths)
        return torch.randint(1000, 5000, mask.shape, generator=generator).masked_fill(~mask, padding)

    tokens = words([9 + step, 4, 7], 0)
    text = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    classes = torch.randint(3, (3,), generator=generator)
    if name == "t5-small":
        return text | {"labels": words([2, 6, 3 + step], IGNORED)}
    if name == "distilbert":
        return text | {"labels": classes}
    if name == "dinov2-small":
        return {"pixel_values": torch.randn(3, 3, 56, 56, generator=generator), "labels": classes}
    return {"input_features": torch.randn(2, 80, 3000, generator=generator), "labels": words([2, 5 + step], IGNORED)}


def optimizer_of(model: Any) -> torch.optim.Optimizer:
    """Its state must resume too. Adam would blow up the rounding in gradients that are zero, such as a key's bias."""
    return torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)


def train_in_stages(name: str, folder: Path, steps: range) -> list[float]:
    job, losses = JOBS[name], []
    pipe = Pipeline.from_pretrained(job.source, model_class=getattr(transformers, job.auto_class), **job.settings)
    optimizer = optimizer_of(pipe)
    with Checkpointer(folder / "run", model=pipe, optimizer=optimizer) as checkpoints:
        checkpoints.resume()
        if steps.start == 0:
            pipe.save_pretrained(folder / "first")
        for step in steps:
            losses.append(float(pipe.forward_backward(**batch_of(name, step))))
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
        checkpoints.save(steps.stop)
    if steps.stop == STEPS:
        pipe.save_pretrained(folder / "last")
    return losses


def check(name: str, folder: Path, two: RankPool, three: RankPool) -> bool:
    job = JOBS[name]
    auto_class = getattr(transformers, job.auto_class)
    whole, loading = auto_class.from_pretrained(job.source, output_loading_info=True, **job.settings)
    losses = two.run(train_in_stages, name, folder, range(STEPS_ON_TWO), timeout=600)[0]
    losses += three.run(train_in_stages, name, folder, range(STEPS_ON_TWO, STEPS), timeout=600)[0]

    first = auto_class.from_pretrained(folder / "first").state_dict()
    whole.load_state_dict({key: first[key] for key in loading["missing_keys"]}, strict=False)  # The new head.
    with torch.device("meta"):  # from_pretrained thaws what a constructor freezes, such as Whisper's sinusoids.
        constructed = auto_class.from_config(whole.config)
    for key, weight in constructed.named_parameters():
        whole.get_parameter(key).requires_grad_(weight.requires_grad)
    optimizer, loss_error = optimizer_of(whole.train()), 0.0
    for step, staged in enumerate(losses):
        loss = whole(**batch_of(name, step)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss_error = max(loss_error, abs(staged / loss.item() - 1))

    exported, loading = auto_class.from_pretrained(folder / "last", output_loading_info=True)
    last, wrong, errors, distances = exported.state_dict(), list(loading["missing_keys"]), [], []
    for key, expected in whole.state_dict().items():
        errors.append((last[key] - expected).abs().max())
        distances.append((expected - first[key]).abs().max())
        rounding = STEPS * torch.finfo(expected.dtype).eps * expected.abs().max()
        if not errors[-1] <= BOUND * distances[-1] + rounding + 1e-9:
            wrong.append(key)
    print(
        f"{name}: {len(wrong)} of {len(last)} tensors differ {wrong[:3] or ''}; the largest error is {max(errors):.1e} "
        f"and the largest move {max(distances):.1e}; the losses differ by {loss_error:.1e} of their size",
        flush=True,
    )
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(JOBS)}; by default all")
    names = parser.parse_args().names or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    two, three, outcomes = RankPool(2), RankPool(3), []
    try:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                outcomes.append(check(name, Path(folder), two, three))
    finally:
        two.close()
        three.close()
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
