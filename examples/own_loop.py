import torch
from stagewise import Pipeline
from transformers import AutoTokenizer

source = "HuggingFaceTB/SmolLM2-135M-Instruct"
pipe, tokenizer = Pipeline.from_pretrained(source), AutoTokenizer.from_pretrained(source)
optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)
for texts in [["Stages keep their names.", "Any batch."], ["They train as one model does."]]:
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = pipe.forward_backward(**batch, labels=labels)  # As model(...).loss.backward().
    pipe.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
pipe.save_pretrained("outputs/model")
