"""Small models as users write them, and the comparison of their stages with the unsplit model."""

import copy

import torch
from torch import nn

from stagewise import TiedWeights, split_model

VOCAB, WIDTH = 23, 8
HALVES = [["embed", "blocks.0", "blocks.1"], ["blocks.2", "blocks.3", "norm", "head"]]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, mask=None):
        update = self.mlp(self.norm(x))
        return x + (update if mask is None else update * mask.unsqueeze(-1))


class Plain(nn.Module):
    def __init__(self, layers=4, tied=False, block=Block):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def from_transformers(family, **settings):
    import transformers

    if family == "gpt2":
        dropouts = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
        settings = {"n_embd": 16, "n_layer": 4, "n_head": 2, "n_positions": 32, **dropouts, **settings}
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "head_dim": 8}
        settings = {**sizes, "num_attention_heads": 2, "num_key_value_heads": 1, **settings}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(batch=3, length=7, seed=0):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def all_parts(model, layout, **options):
    """The part of every stage, in stage order."""
    parts = {}
    for rank in range(layout.pp_degree):
        parts.update(zip(layout.stages_on(rank), split_model(model, layout, rank, **options), strict=True))
    return [parts[stage] for stage in layout.stages]


def run_in_turn(parts, x, **keywords):
    """Run the parts as a schedule does: each is given new leaves, and gradients are handed back explicitly."""
    inputs, boundaries = (x,), []
    for part in parts[:-1]:
        sent = part(*inputs, **keywords)
        sent = sent if isinstance(sent, tuple) else (sent,)
        inputs = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in sent)
        boundaries.append([(old, new) for old, new in zip(sent, inputs, strict=True) if old.requires_grad])
    output = parts[-1](*inputs, **keywords)
    output.float().square().mean().backward()
    for pairs in reversed(boundaries):
        used = [(old, new.grad) for old, new in pairs if new.grad is not None]
        torch.autograd.backward([old for old, _ in used], [gradient for _, gradient in used])
    return output


def assert_stages_match(model, layout, x, keywords=None, parts=None, **options):
    """The stages give the unsplit model's output bit for bit, and its gradients."""
    keywords = keywords or {}
    whole = copy.deepcopy(model)
    whole.zero_grad()
    # A key-value cache changes the strides inside attention, and with them the last bit.
    expected = whole(x, **keywords, **({"use_cache": False} if hasattr(whole, "config") else {}))
    expected = getattr(expected, "logits", expected)
    expected = expected[0] if isinstance(expected, tuple) else expected
    expected.float().square().mean().backward()

    parts = parts or all_parts(model, layout, **options)
    for part in parts:
        part.zero_grad()
    assert torch.equal(run_in_turn(parts, x, **keywords), expected)
    TiedWeights(parts, layout).sum_gradients()
    gradients = {name: p.grad for part in parts for name, p in part.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(gradients, {name: p.grad for name, p in whole.named_parameters(remove_duplicate=False)})
