"""From a job's ``[lora]`` section and its added tokens to peft's config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stagewise import ConfigError
from stagewise.names import suggest
from torchtitan.stagewise.config.schema import ALL_LINEAR, Lora


@dataclass(frozen=True)
class LoraSettings:
    section: Lora
    added_token_ids: list[int]

    @property
    def alpha(self) -> float:
        return self.section.alpha or 2 * self.section.rank

    def record(self) -> dict[str, Any]:
        """What decides the adapter's tensors and what they compute, as JSON data."""
        return {
            "lora.rank": self.section.rank,
            "lora.alpha": self.alpha,
            "lora.target_modules": sorted(set(self.section.target_modules)),
            "lora.modules_to_save": sorted(set(self.section.modules_to_save)),
            "the number of model.added_tokens": len(self.added_token_ids),
        }

    def peft_config(self, base: Any) -> Any:
        """``base`` is the model without an adapter."""
        import peft

        section, is_all_linear = self.section, self.section.target_modules == [ALL_LINEAR]
        targeted = set() if is_all_linear else _matches(base, "lora.target_modules", section.target_modules)
        saved = _matches(base, "lora.modules_to_save", section.modules_to_save)
        if both := sorted(targeted & saved):
            raise ConfigError(f"{both[0]} is in both lora.target_modules and lora.modules_to_save. Keep it in one.")
        options: dict[str, Any] = {
            "target_modules": ALL_LINEAR if is_all_linear else list(section.target_modules),
            "modules_to_save": list(section.modules_to_save),
            "lora_alpha": self.alpha,
        }

        names = {module: name for name, module in base.named_modules()}
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        ends = [names[embedding], names[head]]
        frozen_ends = [name for name in ends if name not in targeted | saved]
        if embedding.weight is head.weight:
            if len(frozen_ends) < len(ends):
                key = _key_of_tied_ends(ends, targeted, saved)
                options[key] += [ends[0]] if ends[0] in frozen_ends else []
                options["ensure_weight_tying"], frozen_ends = True, []  # Otherwise peft trains each end alone.
            frozen_ends = frozen_ends[:1]  # peft gives a tied head the embedding's trained rows.
        if self.added_token_ids and frozen_ends:
            options["trainable_token_indices"] = dict.fromkeys(frozen_ends, self.added_token_ids)
        options["modules_to_save"] = options["modules_to_save"] or None
        return peft.LoraConfig(task_type="CAUSAL_LM", r=section.rank, lora_dropout=section.dropout, **options)


def _key_of_tied_ends(ends: list[str], targeted: set[str], saved: set[str]) -> str:
    """The one list that names a tied embedding or its head."""
    tie = f"{ends[0]} and {ends[1]} are one weight"
    if not ends[0].endswith("embed_tokens"):  # peft would load such an adapter without its head.
        raise ConfigError(
            f"{tie}, which peft can train as one only under the name embed_tokens. Take both out of [lora]. "
            "The rows of model.added_tokens train without them."
        )
    if targeted.intersection(ends) and saved.intersection(ends):
        raise ConfigError(f"{tie}. Name them in lora.target_modules or in lora.modules_to_save, and not one in each.")
    return "modules_to_save" if saved.intersection(ends) else "target_modules"


def _matches(model: nn.Module, key: str, wanted: Sequence[str]) -> set[str]:
    """The modules whose names end as given. peft is content if one of several matches, and drops the others."""
    modules, found = dict(model.named_modules()), set()
    for ending in wanted:
        names = [name for name in modules if name and f".{name}".endswith(f".{ending}")]
        if not names:
            with_weights = [name for name, module in modules.items() if list(module.parameters(recurse=False))]
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in with_weights))
            raise ConfigError(
                f"{key} holds {ending!r}, and no module of {type(model).__name__} has a name that ends so."
                f"{suggest(ending, known)} Those with weights are {', '.join(known)}."
            )
        found.update(names)
    return found
