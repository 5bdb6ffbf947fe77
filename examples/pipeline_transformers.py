"""Train a transformers model on two pipeline stages: torchrun --nproc-per-node 2 pipeline_transformers.py FOLDER"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import LlamaConfig, LlamaForCausalLM

from stagewise import Checkpointer, TiedWeights, plan_stages, split_model

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), sys.argv[1]

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes))

layout = plan_stages(model, pp_degree=2)
(part,) = split_model(model, layout, rank)
del model  # frees the other stage's weights
ties = TiedWeights([part], layout)
optimizer = torch.optim.AdamW(part.parameters(), lr=3e-3)


def loss_fn(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


stage = PipelineStage(part, rank, num_stages=2, device=torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=loss_fn)
text = torch.tensor(list(b"A tensor's name is a fact about the model, not about where it runs. ")).view(4, 17)

checkpointer = Checkpointer(folder, model=part, optimizer=optimizer, layout=layout)
resumed = checkpointer.resume()
done = resumed.step if resumed else 0

for step in range(done + 1, done + 6):
    optimizer.zero_grad()
    if stage.is_first:
        schedule.step(text[:, :-1].contiguous())
    else:
        schedule.step(target=text[:, 1:], losses=(losses := []))
        print(f"step {step}: loss {torch.stack(losses).mean():.4f}")
    ties.sum_gradients()
    ties.clip_grad_norm_(1.0)
    optimizer.step()

checkpointer.save(step)
checkpointer.close()
dist.destroy_process_group()
