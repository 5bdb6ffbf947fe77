"""``Pipeline``: a model on several ranks that trains as it does in one process."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from stagewise.checkpoint.storage import PathLike
from stagewise.errors import ConfigError, LayoutError, LostRankError
from stagewise.names import summarize_names
from stagewise.pipeline.costs import Workload
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.materialization import materialize
from stagewise.pipeline.split import refuse_stock_trainer
from stagewise.pipeline.ties import TiedWeights
from stagewise.pipeline.wrappers import canonical_names
from stagewise.training.agreement import Intent, agree, digests_of
from stagewise.training.balancing import default_layout, memory_of
from stagewise.training.counting import Counter, Weights, add_up
from stagewise.training.cutter import Cutter
from stagewise.training.generation import generate
from stagewise.training.grouping import fewest_microbatches
from stagewise.training.links import Links
from stagewise.training.logits.head import find_head, head_name
from stagewise.training.loss import BatchLoss, LossFunction
from stagewise.training.microbatches import Batch, main_input
from stagewise.training.padding import trimmable_sides
from stagewise.training.proof import Prover
from stagewise.training.randomness import Draws, advance_generator, seed_from_generator
from stagewise.training.ranks import Ranks
from stagewise.training.replicas import Replicas, make_equal
from stagewise.training.runner import Runner
from stagewise.training.schedules import Schedule
from stagewise.training.stages import StageForward, Stages
from stagewise.training.swept import is_swept

if TYPE_CHECKING:
    from stagewise.huggingface.folder_writer import Written


class Pipeline:
    """A model that is split into stages, and gets the loss and the gradients of the whole one.

    Every rank constructs it and makes the same calls, and an error on one is raised on all. It joins torchrun's process
    group if there is none yet, and picks the rank's device. Build the optimizer afterwards, from ``parameters()``.

    Args:
        model: Any module. One with values shares them with the stages. One on the meta device is loaded afterwards,
            by ``load``, ``Checkpointer.resume`` or ``load_pretrained``.
        pp_degree: The ranks of one pipeline; by default all. Further ranks are data-parallel replicas, under FSDP2.
        microbatches: The most that a batch is cut into. By default it is chosen for each batch.
        schedule: torch's name of one, or a CSV file of actions in torch's format.
        loss: ``loss(output, microbatch)`` returns a mean over the items that count. By default, the output's ``loss``.
        count: ``count(microbatch)`` says how many those are. By default, the labels that the loss scores, or the rows.
        layout: From ``plan_stages``. By default the stages are balanced by time, within the devices' memory.
        mesh: All ranks, along ``"pp"``, ``"dp"`` and ``"tp"``, for those who bring tensor parallelism.
        parallelize: Called with each of this rank's parts, to shard, compile or wrap its layers in place.
        mixed_precision: A dtype to compute in, such as ``torch.bfloat16``. The weights keep their own.
        activation_checkpointing: Recompute each layer in the backward, to save memory.
        forward: The stages' forward, as for ``split_model``, in place of their shares of the model's own.
        trim_padding: Whether to group rows by length and drop their padding, for the causal language models where that
            is exact. By default it is done unless there is a ``loss`` or a ``count``, which may read the padding.
        prove: Whether to compare the stages with the model's own forward on the first batch. By default that is done
            for every model but those of transformers that Stagewise has compared already.
    """

    def __init__(
        self,
        model: nn.Module,
        pp_degree: int | None = None,
        *,
        microbatches: int | None = None,
        schedule: str | os.PathLike[str] = "1F1B",
        loss: LossFunction | None = None,
        count: Callable[[Batch], Any] | None = None,
        layout: Layout | None = None,
        mesh: DeviceMesh | None = None,
        parallelize: Callable[[nn.Module], nn.Module | None] | None = None,
        mixed_precision: torch.dtype | None = None,
        activation_checkpointing: bool = False,
        forward: StageForward = None,
        trim_padding: bool | None = None,
        prove: bool | None = None,
    ) -> None:
        if pp_degree is None and isinstance(layout, Layout):
            pp_degree = layout.pp_degree
        self._ranks = ranks = Ranks(pp_degree, mesh)
        self.device: torch.device = ranks.device
        self.dp_rank: int = ranks.dp_rank
        """This rank's replica. Shard the data by it."""
        self.dp_degree: int = ranks.dp_degree
        device_bytes = -ranks.world.max(-memory_of(self.device))
        with ranks.world.all_or_none("splitting the model"):
            _check_arguments(model, microbatches, layout, mixed_precision, ranks.pp_degree)
            self._schedule = Schedule(schedule, ranks.pp_degree)
            self._most_microbatches = most = microbatches or self._schedule.most_microbatches
            workload = Workload(
                recomputes=activation_checkpointing,
                compute_bytes=mixed_precision.itemsize if mixed_precision else None,
                fsdp_degree=ranks.dp_degree,
                tp_degree=ranks.tp_degree,
                device_bytes=device_bytes,
            )
            planned = max(most or 0, fewest_microbatches(ranks.pp_degree))
            self.layout: Layout = layout or default_layout(model, self._schedule, planned, workload)
            self._schedule.check(self.layout)
            self._stages = stages = Stages(model, self.layout, ranks, forward, mixed_precision)
            self._is_loaded = not any(parameter.is_meta for parameter in model.parameters())
            if self._is_loaded:
                materialize(stages.parts, self.device)
        self.parts: list[nn.Module] = stages.parts
        """This rank's stages, each an instance of the model's class."""
        if trim_padding is None:
            trim_padding = loss is None and count is None
        self._sides = trimmable_sides(model) if trim_padding and forward is None else frozenset()
        self._check_same_on_all_ranks()
        self._loss, self._counter = loss, Counter(model, stages.convention.input_name, count)
        self._cutter = Cutter(model, stages.convention.input_name, ranks, most, self._sides)
        self._links = Links(ranks)
        self._last_rank = self.layout.stages[-1].rank

        if self._is_loaded:
            make_equal(stages.parts, ranks)
            self._share_common_buffers()
            TiedWeights(stages.parts, self.layout, ranks.group).broadcast()
        with ranks.world.all_or_none("preparing the stages"):
            if activation_checkpointing:
                stages.checkpoint_activations()
            if parallelize is not None:
                stages.parts[:] = [_parallelized(parallelize, part) for part in stages.parts]
            self._replicas = Replicas(stages.parts, stages.layers, ranks, len(self.layout.stages))
            if not self._is_loaded:
                for part in stages.parts:
                    if any(parameter.is_meta for parameter in part.parameters()):
                        materialize(part, self.device)
        if ranks.pp_rank == self._last_rank:
            stages.head = find_head(stages.parts[-1], head_name(model, self.layout.stages[-1].modules[-1]))
        self._runner = Runner(ranks, self._links, self.layout, self._schedule, stages, self._replicas)
        self._prover = Prover(self._runner, is_wanted=not is_swept(model) if prove is None else prove)
        self._ties = TiedWeights(self.parts, self.layout, ranks.group)
        refuse_stock_trainer(self)

    @classmethod
    def from_pretrained(
        cls,
        source: PathLike,
        *,
        model_class: Any = None,
        peft_config: Any = None,
        vocab_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        **rest: Any,
    ) -> "Pipeline":
        """Load a model of transformers into stages, in training mode. No rank ever holds the whole model.

        Args:
            source: A name on the Hugging Face Hub, a folder or a URL.
            model_class: An auto class or a model class of transformers. By default ``AutoModelForCausalLM``. A head
                that the source lacks is initialized as transformers does it.
            peft_config: An adapter to add and train, in place of the model's own weights.
            vocab_size: The number of tokens, as for ``resize_token_embeddings``.
            dtype: Of the weights.
            rest: The options of ``Pipeline``; ``tokenizer``, for exports; and values of the model's config, such as
                ``num_labels``.
        """
        from stagewise.huggingface.building import build_on_meta
        from stagewise.huggingface.loading import load_pretrained

        options = {name: rest.pop(name) for name in inspect.signature(cls).parameters if name in rest}
        Ranks(options.get("pp_degree", getattr(options.get("layout"), "pp_degree", None)), options.get("mesh"))
        model = build_on_meta(
            source, model_class=model_class, peft_config=peft_config, vocab_size=vocab_size, dtype=dtype, **rest
        )
        pipeline = cls(model.train(), **options)
        load_pretrained(source, model=pipeline)
        return pipeline

    def forward_backward(self, *microbatches: Mapping[str, Any], **batch: Any) -> torch.Tensor:
        """Add to ``.grad`` what ``model(**batch).loss.backward()`` would, and return that loss on every rank.

        Every stage of a replica passes the same batch, in any shape and on any device. With replicas, the batch is all
        of theirs together. ``num_items_in_batch`` replaces the number that the loss averages over, for accumulating
        over several calls. A batch that is cut already is passed as ``forward_backward(first, second, ...)``.

        If it raises once the stages have begun, the gradients are incomplete: zero them before the next call.
        """
        with torch.inference_mode(False), torch.enable_grad():
            return self._step("forward_backward", microbatches, batch)

    def evaluate(self, *microbatches: Mapping[str, Any], **batch: Any) -> torch.Tensor:
        """The loss of a batch in eval mode, on every rank. The gradients and the mode stay as they were."""
        with self._inferring():
            return self._step("evaluate", microbatches, batch)

    def predict(self, **batch: Any) -> Any:
        """The model's output for this replica's batch in eval mode, on every stage. The batch is not cut."""
        with self._inferring():
            with self._ranks.world.all_or_none("checking the batch"):
                self._check(batch, has_loss=self._loss is not None)
                intent = Intent("predict", digests_of([batch]), seed_from_generator(), [frozenset(batch)])
            replicas = agree(intent, self._ranks, self._last_rank)
            draws = Draws(replicas[self.dp_rank].seed, self.device)
            with self._replicas.gathered(reduces=False):
                self._prover.prove([batch], replicas, draws)
                output = self._runner.output(batch, draws)
            self._move_on(draws)
            return self._links.share(output, self._last_rank)

    def generate(self, inputs: torch.Tensor | None = None, **arguments: Any) -> Any:
        """What transformers' ``generate`` returns for this replica's prompts, on every stage, greedy or sampled.

        It takes that method's arguments and the model's generation config, and runs in eval mode. Each stage keeps the
        key-value cache of its own layers. Beam search and other ways of decoding are refused.
        """
        arguments = arguments if inputs is None else {"inputs": inputs, **arguments}
        with self._inferring():
            with self._ranks.world.all_or_none("checking the prompts"):
                self._check_loaded()
                shared = {name: value for name, value in arguments.items() if name != "streamer"}
                intent = Intent("generate", digests_of([shared]), seed_from_generator())
            draws = Draws(agree(intent, self._ranks, self._last_rank)[self.dp_rank].seed, self.device)
            with self._replicas.gathered(reduces=False), self._ranks.world.all_or_none("generating"):
                return generate(self._runner, draws, arguments)

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clip the gradients by the 2-norm of the whole model's, and return that norm. A tied weight counts once."""
        return self._ties.clip_grad_norm_(max_norm)

    def busy_shares(self) -> list[float]:
        """For each stage of this replica, the share of the passes since the last call in which it was computing."""
        shares = self._runner.busy.shares()
        for others in self._ranks.pipeline.all_gather(shares) if self._ranks.pipeline else ():
            shares |= others
        return [shares.get(stage.index, 0.0) for stage in self.layout.stages]

    def save_pretrained(self, folder: PathLike, *, merge: bool = False, **options: Any) -> "Written":
        """Write the whole model for ``from_pretrained``, or its adapter. ``merge`` folds the adapter into the model.

        ``options`` are those of ``stagewise.save_pretrained``.
        """
        from stagewise.huggingface.saving import save_pretrained

        return save_pretrained(folder, model=self, merge=merge, **options)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the unsplit model's names."""
        for part in self.parts:
            canonical = canonical_names(part)
            for name, parameter in part.named_parameters():
                yield canonical(name), parameter

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's parameters, for its optimizer."""
        return (parameter for _, parameter in self.named_parameters())

    def train(self, mode: bool = True) -> "Pipeline":
        """Set the mode in which ``forward_backward`` runs."""
        for part in self.parts:
            part.train(mode)
        return self

    def eval(self) -> "Pipeline":
        """The same as ``train(False)``."""
        return self.train(False)

    def _step(self, call: str, given: Sequence[Mapping[str, Any]], batch: Batch) -> torch.Tensor:
        trains, is_last = call == "forward_backward", self._ranks.pp_rank == self._last_rank
        with self._ranks.world.all_or_none("checking the batch"):
            total = _total(batch.pop("num_items_in_batch", None))
            batches = _batches(given, batch)
            for each in batches:
                self._check(each, has_loss=self._loss is not None)
            digests = digests_of(batches)
            tracked = _detach_tracked(batches)
        microbatches = self._cutter.microbatches(batches, self._replicas.is_in_lockstep)
        with self._ranks.world.all_or_none("counting the batch's items"):
            counts = [self._counter.count(microbatch) for microbatch in microbatches if is_last]
        keys = [frozenset(microbatch) for microbatch in microbatches]
        intent = Intent(f"{call} in {self._mode} mode", digests, seed_from_generator(), keys, add_up(counts), total)
        replicas = agree(intent, self._ranks, self._last_rank)
        sizes = [len(replica.keys) for replica in replicas]
        if not any(sizes) or (self._replicas.is_in_lockstep and len(set(sizes)) > 1):
            raise ConfigError(
                f"The replicas have {sizes} microbatches. The batch needs a row, and replicas that parallelize= has "
                "sharded need the same number of microbatches."
            )
        totals = add_up([replica.counts for replica in replicas if replica.counts])
        weights = Weights(self._counter, counts, totals, total, sum(sizes))
        draws = Draws(replicas[self.dp_rank].seed, self.device)
        loss = BatchLoss(self._runner, microbatches, weights, draws, self._loss)
        with self._summing_ties(trains), self._replicas.gathered(reduces=trains):
            self._prover.prove(microbatches, replicas, draws)
            self._runner.run(loss.forward, len(microbatches), with_backward=trains)
        self._pass_back(tracked if trains else [])
        self._move_on(draws)
        return loss.total()

    def _check(self, batch: Batch, has_loss: bool) -> None:
        self._check_loaded()
        self._stages.check_keys(batch, has_loss)
        main_input(batch, self._stages.convention.input_name)

    @contextlib.contextmanager
    def _inferring(self) -> Iterator[None]:
        """Inference mode would hide from a stage that a tensor was changed in place."""
        with torch.inference_mode(False), torch.no_grad(), self._stages.in_eval_mode():
            yield

    @contextlib.contextmanager
    def _summing_ties(self, trains: bool) -> Iterator[None]:
        """Each copy of a tied weight holds the whole gradient so far, which must count only once in the new sum."""
        for copy in self._ties.duplicates() if trains else ():
            copy.grad = None
        try:
            yield
        except LostRankError:
            raise
        except Exception:
            if trains and not self._ranks.world.is_disconnected:
                self._ties.sum_gradients()
            raise
        if trains:
            self._ties.sum_gradients()

    def _pass_back(self, tracked: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Inputs that autograd tracks, such as a learned prompt, get their gradient on every stage."""
        gradients = []
        for original, leaf in tracked:
            gradient = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).to(self.device).contiguous()
            if self._ranks.group is not None:
                dist.all_reduce(gradient, group=self._ranks.group)
            gradients.append(gradient.to(original.device))
        torch.autograd.backward([original for original, _ in tracked], gradients)

    def _move_on(self, draws: Draws) -> None:
        if self._ranks.world.max(draws.has_drawn):
            advance_generator()

    @property
    def _mode(self) -> str:
        return "training" if self.parts[0].training else "eval"

    def _check_loaded(self) -> None:
        if self._is_loaded:
            return
        local = {name: each.to_local() if isinstance(each, DTensor) else each for name, each in self.named_parameters()}
        if empty := [name for name, weight in local.items() if weight.numel() and weight.isnan().all()]:
            raise ConfigError(
                f"The model was on the meta device, and nothing has filled {summarize_names(empty)} since. "
                "Call load_pretrained, load or Checkpointer.resume first."
            )
        self._is_loaded = True

    def _check_same_on_all_ranks(self) -> None:
        facts = {
            "models": repr((self.layout.shapes, self.layout.ties, self._is_loaded)),
            "layouts": repr(self.layout.stages),
            "schedules": self._schedule.name,
            "numbers of microbatches": self._most_microbatches,
            "ways to trim padding": sorted(self._sides),
        }
        first, *others = self._ranks.world.all_gather(digests_of([facts]))
        for rank, other in enumerate(others, 1):
            if differing := [what for what in facts if other[what] != first[what]]:
                raise LayoutError(f"Ranks 0 and {rank} were given different {differing[0]}. Give all ranks the same.")

    @torch.no_grad()
    def _share_common_buffers(self) -> None:
        """Every stage has a copy of the buffers that lie between the layers."""
        common = [(name, buffer) for part in self.parts for name, buffer in part.named_buffers()]
        common = [(name, buffer) for name, buffer in common if self.layout.owner(name) is None]
        first = self._links.share(dict(common), 0)
        for name, buffer in common:
            if name in first and not torch.equal(buffer, first[name]):
                buffer.copy_(first[name])


def _check_arguments(model: Any, microbatches: Any, layout: Any, mixed_precision: Any, pp_degree: int) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be an nn.Module, not a {type(model).__name__}. For a name, use from_pretrained.")
    if microbatches is not None and (type(microbatches) is not int or microbatches < 1):
        raise ConfigError(f"microbatches is {microbatches!r}. Give 1 or more, or leave it out.")
    if layout is not None and (not isinstance(layout, Layout) or layout.pp_degree != pp_degree):
        raise LayoutError(
            f"layout must come from plan_stages(model, {pp_degree}), as the pipeline has that many ranks."
        )
    if mixed_precision not in (None, torch.bfloat16):
        raise ConfigError(
            f"mixed_precision is {mixed_precision!r}. Give torch.bfloat16, or leave it out: float16 would need its "
            "loss scaled, and its overflows agreed on, across the stages."
        )


def _parallelized(parallelize: Callable[[nn.Module], nn.Module | None], part: nn.Module) -> nn.Module:
    result = parallelize(part)
    result = result if isinstance(result, nn.Module) else part
    if isinstance(result, nn.parallel.DistributedDataParallel):
        raise ConfigError("parallelize returned a part under DDP. Leave that out: Pipeline sums its replicas itself.")
    return result


def _batches(given: Sequence[Any], batch: Batch) -> list[Batch]:
    if not all(isinstance(each, Mapping) for each in given) or (given and batch):
        raise ConfigError(
            "Pass the batch by keyword, as in forward_backward(**batch), or pass one dict for each microbatch."
        )
    return [dict(each) for each in given] or [batch]


def _total(given: Any) -> float | None:
    if given is not None and not float(given) > 0:
        raise ConfigError(f"num_items_in_batch is {given}. It divides the loss, so it must be above 0.")
    return None if given is None else float(given)


def _detach_tracked(batches: list[Batch]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Put a leaf in the place of each entry that autograd tracks: its graph can be gone through only once."""
    tracked = []
    for batch in batches:
        for name, entry in batch.items():
            if isinstance(entry, torch.Tensor) and entry.requires_grad:
                batch[name] = entry.detach().requires_grad_()
                tracked.append((entry, batch[name]))
    return tracked
