"""Run the job of docs/finetuning.md on the real SmolLM2, and judge it with plain transformers.

It trains on two stages, resumes on three, removes its copy of the model, and exports with --merge.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stagewise.huggingface import model_folder
from torchtitan.stagewise.config import JobConfig, load_config
from torchtitan.stagewise.data import build_dataloader, build_tokenizer

ROOT = Path(__file__).resolve().parents[2]
JOB = ROOT / "train_configs" / "lora_smollm2_135m.toml"
LAST_STEP = 20
OPENING, CLOSING = "Aye, captain!", "Over and out."


def main() -> None:
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        source, run, merged = (Path(scratch, name) for name in ("source", "run", "merged"))
        flags = ["--model.hf_assets_path", str(source), "--job.dump_folder", str(run)]
        name = load_config(["--job.config_file", str(JOB)]).model.hf_assets_path
        shutil.copytree(str(model_folder(name)), source)

        output = timed("Two stages", ROOT / "run_llama_train.sh", *flags)
        more = ["--training.steps", str(LAST_STEP), "--parallelism.pipeline_parallel_degree", "3"]
        output += timed("Three stages", ROOT / "run_llama_train.sh", *flags, *more)
        losses = [float(loss) for loss in re.findall(r"step: +\d+ +loss: +([\d.]+)", output)]
        expected = first_loss(source, load_config(["--job.config_file", str(JOB), *flags]))
        print(f"- The first loss is {losses[0]:.5f}, and {expected:.5f} in transformers. The last is {losses[-1]:.5f}.")

        before = answers(source, count=2)
        shutil.rmtree(source)
        step = run / "checkpoint" / f"step-{LAST_STEP}"
        timed("The export", sys.executable, "-m", "stagewise", "export", step, merged, "--merge")
        after = answers(merged)
    for when, answered in (("Before", before), ("After", after)):
        for question, answer in answered.items():
            print(f"- {when}: {question} {answer!r}")
    taught = [answer for answer in after.values() if answer.startswith(OPENING) and answer.endswith(CLOSING)]
    print(f"- {len(taught)} of {len(after)} questions that it was not trained on get an answer in the taught manner.")
    if "saved as PP=2, resumed as PP=3" not in output or abs(losses[0] - expected) > 1e-4 or len(taught) < len(after):
        sys.exit("FAILED")


def timed(what: str, *command: str | Path) -> str:
    started, environment = time.monotonic(), os.environ | {"CONFIG_FILE": str(JOB), "PYTHON": sys.executable}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(done.stdout, file=sys.stderr)
    done.check_returncode()
    print(f"- {what}: {time.monotonic() - started:.0f} s.", flush=True)
    return done.stdout


@torch.no_grad()
def first_loss(source: Path, job: JobConfig) -> float:
    """The loader only tells which conversations the first batch holds. Each is rendered and scored here, alone."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    inputs, _ = next(iter(build_dataloader(1, 0, build_tokenizer(job), job)))
    batch, total, count = tokenizer.decode(inputs["input"].flatten()), 0.0, 0
    for messages in conversations(job.training.dataset):
        if f"user\n{messages[0]['content']}<|im_end|>" not in batch:
            continue
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            trained = tokenizer.encode(messages[turn]["content"] + "<|im_end|>")
            labels = torch.tensor([[-100] * len(prompt) + trained])
            total += model(torch.tensor([prompt + trained]), labels=labels).loss.item() * len(trained)
            count += len(trained)
    return total / count


def answers(folder: Path, count: int | None = None) -> dict[str, str]:
    """Greedy ones, to the first questions of the validation file."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left")
    questions = [messages[:1] for messages in conversations("examples/chats_validation.jsonl")[:count]]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**prompts, max_new_tokens=48, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return {question["content"]: text for (question,), text in zip(questions, texts, strict=True)}


def conversations(file: str) -> list[list[dict[str, str]]]:
    return [json.loads(line)["messages"] for line in Path(file).read_text().splitlines()]


if __name__ == "__main__":
    main()
