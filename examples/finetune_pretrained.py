import stagewise
import torch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

torch.distributed.init_process_group()  # torchrun --nproc-per-node 2 finetune_pretrained.py
source, rank = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.distributed.get_rank()
with torch.device("meta"):  # No rank ever holds the whole model.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.float32)
(part,) = stagewise.split_model(model, layout := stagewise.plan_stages(model, pp_degree=2), rank)
stagewise.materialize(part, device := torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu"))
stagewise.load_pretrained(source, model=part, layout=layout)
optimizer, ties = torch.optim.AdamW(part.parameters(), lr=1e-4), stagewise.TiedWeights(part, layout)
schedule = Schedule1F1B(PipelineStage(part, rank, 2, device), 2, lambda y, t: part.loss_function(y, t, y.shape[-1]))
tokens = AutoTokenizer.from_pretrained(source)(["Stages keep their names."] * 2, return_tensors="pt").input_ids
with stagewise.Checkpointer("outputs/steps", model=part, optimizer=optimizer, layout=layout, keep=2) as checkpoints:
    done = resumed.step if (resumed := checkpoints.resume()) else 0
    for _ in range(3):
        schedule.step(tokens.to(device)) if rank == 0 else schedule.step(target=tokens.to(device))
        ties.sum_gradients()
        optimizer.step()
        optimizer.zero_grad()
    checkpoints.save(done + 3)
stagewise.save_pretrained("outputs/model", model=part, layout=layout)
torch.distributed.destroy_process_group()
