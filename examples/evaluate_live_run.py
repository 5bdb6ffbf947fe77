"""Evaluates each step of a transformers model's run as it is committed, in one process beside the job.

python examples/evaluate_live_run.py RUN_FOLDER MODEL [SECONDS_TO_WAIT]
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from stagewise import CheckpointRemovedError, follow

TEXT = "A pipeline passes each batch through its stages, one after the other."

folder, name, *seconds = sys.argv[1:]
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32).eval()
tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids

for checkpoint in follow(folder, timeout=float(seconds[0]) if seconds else 600):
    try:
        model.load_state_dict({key: checkpoint[key] for key in checkpoint.model_keys})
    except CheckpointRemovedError:
        continue  # Retention was faster, so a newer step is there.
    with torch.no_grad():
        print(f"step {checkpoint.step}: loss {model(tokens, labels=tokens).loss:.4f}", flush=True)
