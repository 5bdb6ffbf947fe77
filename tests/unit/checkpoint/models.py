"""A small model, and ways to train and compare it that use nothing of Stagewise."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    def __init__(self, seed=0, layers=4, width=6, hidden=10, vocabulary=7, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width, hidden) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def train(model, optimizer, steps=range(2)):
    """Real steps, on batches that depend only on the step's number."""

    def closure():
        optimizer.zero_grad()
        loss = model(tokens).float().square().mean()
        loss.backward()
        return loss

    for step in steps:
        tokens = torch.randint(3, (2, 5), generator=torch.Generator().manual_seed(step))
        optimizer.step(closure)
    return model, optimizer


def trained(optimizer=torch.optim.AdamW, **shape):
    model = Net(**shape)
    return train(model, optimizer(model.parameters(), lr=0.01))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def tensors_of(parts, optimizers=()):
    """Copies of the weights and optimizer state, whole and under the names that a checkpoint must use."""
    found = {}
    for part in parts if isinstance(parts, list) else [parts]:
        found |= {name: whole(tensor) for name, tensor in part.state_dict().items()}
        for optimizer in optimizers if isinstance(optimizers, list | tuple) else [optimizers]:
            for name, parameter in part.named_parameters(remove_duplicate=False):
                slots = optimizer.state.get(parameter, {}).items()
                found |= {f"optimizer.state.{name}.{slot}": whole(v) for slot, v in slots if torch.is_tensor(v)}
    return found


def assert_same(actual, expected):
    """The same names, dtypes, shapes and bits."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(_bits(actual[name]), _bits(tensor)), name


def _bits(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1)).view(torch.uint8)
