"""The model and the batches that every contender gets."""

import torch
import transformers

LAYERS, WIDTH, ROWS, LENGTH = 16, 256, 16, 128
CHAT_SHARE = 0.36

Batch = dict[str, torch.Tensor]


def llama(vocabulary: int, is_tied: bool = False) -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).train()


def batch_of(lengths: list[int], vocabulary: int) -> Batch:
    """Padded on the right, with a label for every token."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(vocabulary, mask.shape, generator=torch.Generator().manual_seed(0)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def chat_lengths() -> list[int]:
    """One full row, and log-normal ones that are scaled until tokens are ``CHAT_SHARE`` of the positions."""
    others = torch.empty(ROWS - 1).log_normal_(0, 0.6, generator=torch.Generator().manual_seed(0))
    others *= (CHAT_SHARE * ROWS - 1) * LENGTH / others.sum()
    return [*others.round().clamp(2, LENGTH).int().tolist(), LENGTH]
