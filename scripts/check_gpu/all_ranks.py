"""The checks that run on any number of ranks, each step of them beside a background save.

Their oracle is the unsplit model, on the rank's own device.
"""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import stagewise
from scripts.check_gpu.comparing import (
    CheckError,
    read_with_stock_dcp,
    require_close,
    require_same_bits,
    require_saved,
)
from scripts.check_gpu.one_process import STEPS, views_of_every_dtype
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.state.fingerprint import fingerprint

TOKENS = 96
WIDTH = 32
MAX_NORM = 0.1


class BackgroundSaves:
    """Saves a large buffer of each rank while a block runs, and checks with stock DCP what was written."""

    def __init__(self, device: torch.device, folder: Path, megabytes: float) -> None:
        self._folder, self._state = folder / "background", nn.Module()
        elements = int(megabytes * 1e6 / 4 / dist.get_world_size())
        self._state.register_buffer(f"rank_{dist.get_rank()}", torch.randn(elements, device=device))
        self._started = self._finished = self._outlasting = 0
        self._checkpoints = stagewise.Checkpointer(
            self._folder, model=self._state, background=True, keep=1, on_saved=self._count
        )

    def __enter__(self) -> "BackgroundSaves":
        return self

    def __exit__(self, *exception: object) -> None:
        self._checkpoints.close()

    def __str__(self) -> str:
        return f"{self._outlasting} of {self._started} background saves outlasted the call beside them"

    @contextlib.contextmanager
    def one_under_way(self) -> Iterator[None]:
        self._started += 1
        (buffer,) = self._state.buffers()
        buffer.add_(1)
        self._checkpoints.save(self._started)
        yield
        self._outlasting += self._finished < self._started
        self._checkpoints.wait()
        with on_every_rank():
            require_saved(self._folder / f"step-{self._started}", self._state.state_dict())

    def _count(self, step: int, report: object) -> None:
        self._finished += 1


class LanguageModel(nn.Module):
    def __init__(self, tied: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layer_count()))
        self.head = nn.Linear(WIDTH, TOKENS, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden)


def next_token_loss(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["tokens"][:, 1:].flatten())


def layer_count() -> int:
    return max(4, 2 * dist.get_world_size())


def on_every_rank() -> contextlib.AbstractContextManager[None]:
    """A comparison that fails on one rank fails on all, so that they go on to the next check together."""
    return Collectives().all_or_none("comparing")


def splits(model: nn.Module) -> list[dict[str, Any]]:
    """Options of ``Pipeline``: several stages on each rank, then one, then half as many with two replicas."""
    ranks = dist.get_world_size()
    layout = stagewise.plan_stages(model, ranks, num_stages=layer_count())
    options = [{"layout": layout, "schedule": "InterleavedZeroBubble", "microbatches": 2 * ranks}]
    if ranks > 1:
        options.append({"pp_degree": ranks})
    if ranks % 2 == 0:
        options.append({"pp_degree": ranks // 2})
    return options


def random_tokens(length: int) -> torch.Tensor:
    """The rows divide evenly among neither the replicas nor the microbatches."""
    generator = torch.Generator().manual_seed(length)
    return torch.randint(TOKENS, (4 * dist.get_world_size() + 1, length), generator=generator)


def unsharded(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def require_same_gradients(pipe: stagewise.Pipeline, whole: nn.Module) -> None:
    actual, expected = {}, {}
    for name, weight in pipe.named_parameters():
        if weight.grad is not None:
            actual[name] = unsharded(weight.grad)
        if whole.get_parameter(name).grad is not None:
            expected[name] = whole.get_parameter(name).grad
    with on_every_rank():
        if actual.keys() != expected.keys():
            raise CheckError(f"only one side has a gradient for {sorted(actual.keys() ^ expected.keys())}")
        require_close(actual, expected, "the gradients")


def step_both(pipe: stagewise.Pipeline, whole: nn.Module, tokens: torch.Tensor, saves: BackgroundSaves) -> None:
    """Compute and clip the gradients of the pipeline and of the unsplit model, and compare them."""
    with saves.one_under_way():
        loss = pipe.forward_backward(tokens=tokens[pipe.dp_rank :: pipe.dp_degree])
        norm = pipe.clip_grad_norm_(MAX_NORM)
    tokens = tokens.to(pipe.device)
    whole_loss = next_token_loss(whole(tokens), {"tokens": tokens})
    whole_loss.backward()
    whole_norm = nn.utils.clip_grad_norm_(whole.parameters(), MAX_NORM)
    with on_every_rank():
        require_close({"loss": loss, "norm": norm}, {"loss": whole_loss.detach(), "norm": whole_norm}, "the step")
    require_same_gradients(pipe, whole)


def check_pipeline(device: torch.device, folder: Path, megabytes: float) -> str:
    """In the second model only the head trains, so the other stages clip with no gradient of their own."""
    trained, frozen = LanguageModel(tied=False), LanguageModel(tied=False).requires_grad_(False)
    frozen.head.requires_grad_(True)
    with BackgroundSaves(device, folder, megabytes / 4) as saves:
        for model in (trained, frozen):
            for options in splits(model):
                whole = copy.deepcopy(model).to(device)
                pipe = stagewise.Pipeline(copy.deepcopy(model), loss=next_token_loss, **options)
                step_both(pipe, whole, random_tokens(16), saves)
    return f"each split on {pipe.device.type} gives the unsplit model's loss, norm and gradients; {saves}"


def check_ties(device: torch.device, folder: Path, megabytes: float) -> str:
    """The save's audit refuses copies of a tie that differ by a bit."""
    model = LanguageModel(tied=True)
    with BackgroundSaves(device, folder, megabytes / 4) as saves:
        for number, options in enumerate(splits(model)):
            whole = copy.deepcopy(model).to(device)
            pipe = stagewise.Pipeline(copy.deepcopy(model), loss=next_token_loss, **options)
            optimizers = [torch.optim.SGD(each.parameters(), lr=1.0) for each in (pipe, whole)]
            for step in range(STEPS):
                step_both(pipe, whole, random_tokens(16 - step), saves)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            path, expected = folder / f"split-{number}", whole.state_dict()
            stagewise.save(path, model=pipe)
            with on_every_rank():
                require_close(read_with_stock_dcp(path, expected), expected, "the saved weights")
    return f"after {STEPS} steps the copies of a tied weight are equal, and the unsplit model's; {saves}"


def flip_last_bit(tensor: torch.Tensor) -> None:
    tensor.view(-1).view(torch.uint8)[-tensor.element_size()] ^= 1


def check_fingerprints(device: torch.device, folder: Path, megabytes: float) -> str:
    """Copies on GPUs are compared by sums that each GPU computes. A save on the CPU hashes them instead."""
    tensors = views_of_every_dtype(device) | {"several_blocks": torch.randn(2_500_001, device=device)}
    with on_every_rank():
        for name, tensor in tensors.items():
            on_device = fingerprint(tensor, all_on_host=False)
            if on_device != fingerprint(tensor.cpu(), all_on_host=False):
                raise CheckError(f"{name} has another fingerprint on the device than on the CPU")
            if tensor.numel():
                changed = tensor.clone(memory_format=torch.contiguous_format)
                flip_last_bit(changed)
                if fingerprint(changed, all_on_host=False) == on_device:
                    raise CheckError(f"a flipped bit leaves the fingerprint of {name} as it was")
    result = f"{len(tensors)} tensors have the CPU's fingerprints, and others after a flipped bit"
    if dist.get_world_size() == 1:
        return result
    replica = nn.Linear(WIDTH, WIDTH).to(device)
    with BackgroundSaves(device, folder, megabytes / 4) as saves, saves.one_under_way():
        stagewise.save(folder / "equal", model=replica)
        if dist.get_rank() == 1:
            flip_last_bit(replica.weight.data)
        with contextlib.suppress(stagewise.KeyCollisionError):
            stagewise.save(folder / "different", model=replica)
            raise CheckError("replicas that differ by one bit were saved")
    return f"{result}; replicas that differ by one bit are refused; {saves}"


def check_pretrained(device: torch.device, folder: Path, megabytes: float) -> str:
    """The files are bfloat16 and the stages float32, so each tensor is cast on its way to the device."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=TOKENS, num_hidden_layers=layer_count(), tie_word_embeddings=True, initializer_range=0.1, **sizes
    )
    source, tokens = folder / "llama", random_tokens(16)
    with on_every_rank():
        if dist.get_rank() == 0:
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(source)
    whole = transformers.LlamaForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    whole(input_ids=tokens.to(device), labels=tokens.to(device)).loss.backward()
    with BackgroundSaves(device, folder, megabytes / 4) as saves:
        for options in splits(whole):
            with saves.one_under_way():
                pipe = stagewise.Pipeline.from_pretrained(source, **options)
            weights = {name: unsharded(weight) for name, weight in pipe.named_parameters()}
            with on_every_rank():
                require_same_bits(whole.state_dict(), weights, "the loaded weights")
            rows = tokens[pipe.dp_rank :: pipe.dp_degree]
            with saves.one_under_way():
                pipe.forward_backward(input_ids=rows, labels=rows)
            require_same_gradients(pipe, whole)
    return f"a tied Llama's stages get the weights and the gradients that transformers does; {saves}"
