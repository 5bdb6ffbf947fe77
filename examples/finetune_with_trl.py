"""Fine-tunes SmolLM2 on chats, in two stages: torchrun --nproc-per-node 2 finetune_with_trl.py"""

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from stagewise.integrations.trl import PipelineSFTTrainer

chats = []
for number in range(32):
    question = {"role": "user", "content": f"Which stage comes after stage {number}?"}
    chats.append({"prompt": [question], "completion": [{"role": "assistant", "content": f"Stage {number + 1}."}]})

arguments = SFTConfig(
    "outputs/sft",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    num_train_epochs=1,
    learning_rate=1e-3,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = PipelineSFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    arguments,
    train_dataset=Dataset.from_list(chats),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
    pp_degree=2,
)
trainer.train()
trainer.save_model()
