"""Fine-tunes SmolLM2, and resumes if it is run again: torchrun --nproc-per-node 2 finetune_pretrained.py"""

import torch
from transformers import AutoTokenizer

from stagewise import Checkpointer, Pipeline

source = "HuggingFaceTB/SmolLM2-135M-Instruct"
pipe = Pipeline.from_pretrained(source)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)
tokens = AutoTokenizer.from_pretrained(source)(["Stages keep their names."] * 2, return_tensors="pt").input_ids

with Checkpointer("outputs/steps", model=pipe, optimizer=optimizer, keep=2) as checkpoints:
    resumed = checkpoints.resume()
    done = resumed.step if resumed else 0
    for _ in range(3):
        pipe.forward_backward(input_ids=tokens, labels=tokens)
        optimizer.step()
        optimizer.zero_grad()
    checkpoints.save(done + 3)
pipe.save_pretrained("outputs/model")
