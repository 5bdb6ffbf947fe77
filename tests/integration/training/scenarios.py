"""The table of layouts and scenarios, and what is checked for each."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.integration.training import jobs

GLOBAL_BATCH = 12
LOSS_TOLERANCE = 1e-4
TENSOR_TOLERANCE = 1e-3  # Adam turns rounding noise in a gradient near zero into a step of full size.
COMMON = (
    f"--model.flavor narrow --training.seq_len 32 --training.global_batch_size {GLOBAL_BATCH} --checkpoint.interval 2 "
    "--checkpoint.keep_latest_k 0 --experimental.custom_import tests.integration.training.probe"
)


@dataclass(frozen=True)
class Layout:
    pp: int = 1
    tp: int = 1
    shard: int = 1
    replicate: int = 1
    schedule: str = "1F1B"
    extra: str = ""

    @property
    def ranks(self):
        return self.pp * self.tp * self.shard * self.replicate

    @property
    def flags(self):
        degrees = {
            "pipeline_parallel": self.pp,
            "tensor_parallel": self.tp,
            "data_parallel_shard": self.shard,
            "data_parallel_replicate": self.replicate,
        }
        batch = GLOBAL_BATCH // (self.shard * self.replicate)
        microbatch = max(1, batch // 4)
        return (
            " ".join(f"--parallelism.{name}_degree {degree}" for name, degree in degrees.items())
            + f" --training.local_batch_size {batch} --parallelism.pipeline_parallel_microbatch_size {microbatch}"
            + f" --parallelism.pipeline_parallel_schedule {self.schedule} {self.extra}"
        )


LAYOUTS = {
    "one process": Layout(),
    "PP2": Layout(pp=2),
    "PP3": Layout(pp=3),
    "PP4": Layout(pp=4),
    "PP2 GPipe, uneven": Layout(pp=2, schedule="GPipe", extra="--parallelism.pipeline_parallel_split_points layers.5"),
    "PP2 head alone": Layout(pp=2, extra="--parallelism.pipeline_parallel_split_points output"),
    "PP2 interleaved": Layout(pp=2, schedule="Interleaved1F1B"),
    "PP4, more stages than layers": Layout(pp=4, schedule="Interleaved1F1B"),
    "PP2 looped BFS": Layout(pp=2, schedule="LoopedBFS"),
    "PP2 zero bubble": Layout(pp=2, schedule="InterleavedZeroBubble"),
    "PP2 ZBV": Layout(pp=2, schedule="ZBVZeroBubble"),
    "PP2 DualPipeV": Layout(pp=2, schedule="DualPipeV"),
    "PP2, accumulating": Layout(pp=2, extra="--training.local_batch_size 6"),
    "PP2, recomputing": Layout(pp=2, extra="--activation_checkpoint.mode full"),
    "PP2, compiled": Layout(pp=2, extra="--compile.enable --activation_checkpoint.mode selective"),
    "TP2": Layout(tp=2),
    "TP2, compiled": Layout(tp=2, extra="--compile.enable --activation_checkpoint.mode selective"),
    "PP2 x TP2, compiled": Layout(pp=2, tp=2, extra="--compile.enable --activation_checkpoint.mode full"),
    "FSDP2, compiled": Layout(shard=2, extra="--compile.enable --activation_checkpoint.mode full"),
    "EP2": Layout(shard=2, extra="--parallelism.expert_parallel_degree 2"),
    "PP2 x EP2": Layout(pp=2, shard=2, extra="--parallelism.expert_parallel_degree 2"),
    "PP2 x EP2 DualPipeV": Layout(pp=2, shard=2, schedule="DualPipeV", extra="--parallelism.expert_parallel_degree 2"),
    "FSDP2": Layout(shard=2),
    "FSDP3, uneven": Layout(shard=3),
    "DDP3": Layout(replicate=3),
    "HSDP2x2": Layout(shard=2, replicate=2),
    "TP2 x FSDP3": Layout(tp=2, shard=3),
    "PP2 x TP2": Layout(pp=2, tp=2),
    "PP2 x FSDP2": Layout(pp=2, shard=2),
    "PP2 x DDP2": Layout(pp=2, replicate=2),
    "PP2 x TP2 x FSDP2": Layout(pp=2, tp=2, shard=2),
}

TOGGLES = {
    "": "",
    "background": "--checkpoint.async_mode async",
    "dropout": "--model.dropout 0.5",
    "qwen3 (tied)": "--model.name qwen3",
    "deepseek_v3": "--model.name deepseek_v3",
    "llama4": "--model.name llama4",
}


@dataclass(frozen=True)
class Scenario:
    save: str
    resume: str
    toggle: str = ""
    in_ci: bool = False

    def __str__(self):
        return f"{self.save} -> {self.resume}" + (f" [{self.toggle}]" if self.toggle else "")

    @property
    def ranks(self):
        return max(LAYOUTS[self.save].ranks, LAYOUTS[self.resume].ranks)


SCENARIOS = [
    Scenario("one process", "PP2 DualPipeV"),
    Scenario("PP2", "PP4"),
    Scenario("PP3", "TP2"),
    Scenario("PP4", "PP2 GPipe, uneven"),
    Scenario("PP2 GPipe, uneven", "PP2 looped BFS"),
    Scenario("PP2 interleaved", "PP2 zero bubble"),
    Scenario("PP2 looped BFS", "PP2, accumulating"),
    Scenario("PP2 zero bubble", "PP3"),
    Scenario("PP2 DualPipeV", "one process"),
    Scenario("PP2, accumulating", "PP2, compiled"),
    Scenario("PP2, compiled", "PP2, recomputing"),
    Scenario("PP2, recomputing", "PP2 x DDP2"),
    Scenario("TP2", "TP2 x FSDP3"),
    Scenario("TP2, compiled", "FSDP2, compiled"),
    Scenario("FSDP2, compiled", "PP2 x TP2, compiled"),
    Scenario("PP2 x TP2, compiled", "TP2, compiled"),
    Scenario("FSDP2", "PP2 x TP2"),
    Scenario("FSDP3, uneven", "PP2 x FSDP2"),
    Scenario("DDP3", "FSDP3, uneven", "background", in_ci=True),
    Scenario("HSDP2x2", "DDP3"),
    Scenario("TP2 x FSDP3", "PP2 interleaved"),
    Scenario("PP2 x TP2", "HSDP2x2", "background"),
    Scenario("PP2 x FSDP2", "PP2 x TP2 x FSDP2"),
    Scenario("PP2 x DDP2", "FSDP2"),
    Scenario("PP2 x TP2 x FSDP2", "PP2"),
    Scenario("PP2, recomputing", "FSDP2", "dropout", in_ci=True),
    Scenario("PP2 ZBV", "PP2 head alone", "qwen3 (tied)", in_ci=True),
    Scenario("PP2 head alone", "FSDP2", "qwen3 (tied)"),
    Scenario("PP2 x TP2", "one process", "qwen3 (tied)"),
    Scenario("PP2", "PP2 ZBV", "deepseek_v3", in_ci=True),
    Scenario("EP2", "PP2 x EP2", "deepseek_v3"),
    Scenario("PP2 x EP2", "EP2", "deepseek_v3"),
    Scenario("EP2", "PP2", "deepseek_v3"),
    Scenario("PP2 x EP2 DualPipeV", "EP2", "deepseek_v3"),
    Scenario("PP4, more stages than layers", "PP2"),
    Scenario("PP2", "FSDP2", "llama4"),
]

CHAIN = [
    "PP2",
    "PP4",
    "one process",
    "PP2 interleaved",
    "PP2 x TP2",
    "FSDP2",
    "PP2 x FSDP2",
    "PP3",
    "PP2 x TP2 x FSDP2",
]


class Suite:
    """Runs scenarios under one folder. A failed check is an `AssertionError`."""

    def __init__(self, folder, gpu=False):
        self._folder = Path(folder)
        self._gpu = gpu

    def check(self, scenario):
        """Train 4 steps, then resume from step 2 in the same layout and in the other one.

        Returns the largest relative errors, of tensors and of losses, against one process.
        """
        whole, same, other = (self._folder / "scenario" / name for name in ("whole", "same", "other"))
        shutil.rmtree(whole.parent, ignore_errors=True)
        reference = self._reference(scenario.toggle, 4)
        self._train(whole, scenario.save, scenario.toggle, 4)
        jobs.assert_identical(live_state(whole, 0), live_state(reference, 0))
        for folder, layout in ((same, scenario.save), (other, scenario.resume)):
            shutil.copytree(whole / "outputs", folder / "outputs", ignore=shutil.ignore_patterns("step-4"))
            self._resume(folder, layout, scenario.toggle, 2)
        jobs.assert_identical(*(jobs.read_checkpoint(jobs.step_folder(folder, 4)) for folder in (same, whole)))
        assert jobs.curve(same) == jobs.curve(whole)
        if scenario.toggle == "dropout":  # Its masks depend on the layout, so one process is no reference.
            assert jobs.curve_difference(jobs.curve(whole), jobs.curve(self._reference("", 4))) > LOSS_TOLERANCE
            return None
        errors = [_errors(folder, reference, 4) for folder in (whole, other)]
        return _within_tolerance(*map(max, zip(*errors, strict=True)))

    def check_chain(self, layouts=CHAIN):
        """Hand one run from layout to layout, two steps each."""
        folder = self._folder / "chain"
        shutil.rmtree(folder, ignore_errors=True)
        self._train(folder, layouts[0], "", 2)
        for hop, layout in enumerate(layouts[1:], 1):
            self._resume(folder, layout, "", 2 * hop)
        steps = 2 * len(layouts)
        return _within_tolerance(*_errors(folder, self._reference("", steps), steps))

    def _resume(self, folder, layout, toggle, step):
        output = self._train(folder, layout, toggle, step + 2)
        assert f"Resumed step {step} " in output, output
        saved = jobs.trained_tensors(jobs.read_checkpoint(jobs.step_folder(folder, step)))
        jobs.assert_identical(live_state(folder, step), saved)

    def _reference(self, toggle, steps):
        toggle = toggle if TOGGLES[toggle].startswith("--model.name") else ""
        folder = self._folder / f"reference-{steps}-{list(TOGGLES).index(toggle)}"
        if not jobs.step_folder(folder, steps).exists():
            self._train(folder, "one process", toggle, steps)
        return folder

    def _train(self, folder, layout, toggle, steps):
        flags = f"{COMMON} {LAYOUTS[layout].flags} {TOGGLES[toggle]} --training.steps {steps}"
        return jobs.train(folder, flags, gpu=self._gpu, NGPU=LAYOUTS[layout].ranks)


def live_state(folder, step):
    """What the ranks held in memory at the start of a launch. Replicas must agree."""
    state = {}
    for file in Path(folder).glob(f"live-{step}-*.pt"):
        for name, tensor in torch.load(file).items():
            assert torch.equal(state.setdefault(name, tensor), tensor), f"ranks differ in {name}"
    assert state, f"no rank recorded step {step} in {folder}"
    return state


def _errors(folder, reference, step):
    ours, theirs = (jobs.read_checkpoint(jobs.step_folder(each, step)) for each in (folder, reference))
    jobs.assert_identical(
        *({k: v for k, v in s.items() if k.startswith(("train_state", "dataloader", "lr_s"))} for s in (ours, theirs))
    )
    assert jobs.curve(folder, "n_tokens_seen") == jobs.curve(reference, "n_tokens_seen")
    return jobs.largest_difference(ours, theirs), jobs.curve_difference(jobs.curve(folder), jobs.curve(reference))


def _within_tolerance(tensors, losses):
    assert tensors < TENSOR_TOLERANCE and losses < LOSS_TOLERANCE, (
        f"tensors differ by {tensors:.1e}, losses by {losses:.1e}"
    )
    return tensors, losses
