"""Trains a small Llama with nothing to download: torchrun --nproc-per-node 2 pipeline_transformers.py FOLDER"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from stagewise import Checkpointer, Pipeline

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
pipe = Pipeline(LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes)))
optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
text = torch.tensor(list(b"A tensor's name is a fact about the model, not about where it runs. ")).view(4, 17)

with Checkpointer(sys.argv[1], model=pipe, optimizer=optimizer) as checkpoints:
    resumed = checkpoints.resume()
    done = resumed.step if resumed else 0
    for step in range(done + 1, done + 6):
        loss = pipe.forward_backward(input_ids=text, labels=text)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss:.4f}")
    checkpoints.save(step)
