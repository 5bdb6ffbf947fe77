"""What a checkpoint should hold, from its own record or a model's config, and how it falls short of that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.key_patterns import container_prefix, layer_lists
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import ModelConfig
from stagewise.names import fold_names, natural_key, printable, summarize_names
from stagewise.pipeline.layout import Layout
from stagewise.tools.findings import Finding, finding_about

Shapes = Mapping[str, Shape | None]

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_COMPUTED_BUFFERS = ("freqs_cis", "inv_freq", "rope_cache")
_DEEPEST_MODEL = 10_000


@dataclass(frozen=True)
class ExpectedKeys:
    """A model's keys as one library names them."""

    shapes: Shapes
    ties: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class ReferenceModel:
    source: str
    namings: tuple[ExpectedKeys, ...]
    layers: int | None = None
    """What is left to check of a model that names its keys in some other way."""

    @classmethod
    def from_layout(cls, source: str, layout: Layout) -> "ReferenceModel":
        return cls(source, (ExpectedKeys(layout.shapes, layout.ties),))

    @classmethod
    def from_config(cls, config: ModelConfig) -> "ReferenceModel":
        if config.has("text_config") and not any(map(config.has, _DEPTH_KEYS)):
            return cls(config.where, (), cls.from_config(config.section("text_config")).layers)
        key = next(filter(config.has, _DEPTH_KEYS), _DEPTH_KEYS[0])
        if (layers := config.count(key)) > _DEEPEST_MODEL:
            raise config.invalid(key, f"at most {_DEEPEST_MODEL:,}")
        known = config.text("model_type", "") in _LLAMA_LIKE
        return cls(config.where, _llama_namings(config, layers) if known else (), layers)

    def match_naming(self, stored: Shapes) -> tuple[ExpectedKeys, str] | None:
        """The naming that ``stored`` uses, and the prefix that it has it under."""
        fits = [(naming, container_prefix(stored, naming.shapes)) for naming in self.namings]
        scores = [sum(prefix + name in stored for name in naming.shapes) for naming, prefix in fits]
        # A name or two in common, such as norm.weight, is chance.
        if not fits or (self.layers is not None and max(scores) * 2 < len(stored)):
            return None
        return fits[scores.index(max(scores))]

    def compare(self, stored: Shapes) -> Iterator[Finding]:
        if fit := self.match_naming(stored):
            return _compare_names(stored, *fit, printable(self.source))
        if self.layers is None:
            raise ConfigError(f"{self.source} describes no model to compare with.")
        return _compare_depth(stored, self.layers, printable(self.source))


def _compare_names(stored: Shapes, naming: ExpectedKeys, prefix: str, source: str) -> Iterator[Finding]:
    wanted = {prefix + name: shape for name, shape in naming.shapes.items()}
    tied = {prefix + name for tie in naming.ties if any(prefix + n in stored for n in tie) for name in tie}
    if missing := [name for name in wanted if name not in stored and name not in tied]:
        counts = f"{len(missing)} of the {len(wanted)} tensors in {source}"
        yield finding_about("missing", missing, f"Missing: {{}} ({counts}).{_halved(stored, wanted)}")
    if surplus := [name for name in stored if name not in wanted and not name.endswith(_COMPUTED_BUFFERS)]:
        yield finding_about("unexpected", surplus, f"The checkpoint has {{}}, which the model in {source} does not.")
    if other := [name for name, shape in wanted.items() if shape is not None and stored.get(name, shape) != shape]:
        first = min(other, key=natural_key)
        shapes = f"{printable(first)} is {list(stored[first] or ())}, not {list(wanted[first] or ())}"
        yield finding_about("shape", other, f"The shapes of {{}} are not those in {source}: {shapes}.")


def _compare_depth(stored: Shapes, layers: int, source: str) -> Iterator[Finding]:
    lists = layer_lists(stored)
    head, held = max(lists.items(), key=lambda item: sum(map(len, item[1].values())), default=("layers.", {}))
    if missing := [f"{head}{number}" for number in range(layers) if number not in held]:
        halved = _halved(stored, {f"{head}{number}": None for number in range(layers)})
        yield finding_about(
            "missing", missing, f"Missing: {{}} ({len(missing)} of the {layers} layers in {source}).{halved}"
        )
    if surplus := [f"{head}{number}" for number in held if number >= layers]:
        yield finding_about("unexpected", surplus, f"The checkpoint has {{}}, and {source} has only {layers} layers.")


def _halved(stored: Shapes, wanted: Shapes) -> str:
    """With the first layers and the head but not the layers between them, the stages' names collided."""
    held, all_wanted = layer_lists(stored), layer_lists(wanted)
    outer = set(wanted).difference(name for layers in all_wanted.values() for own in layers.values() for name in own)
    for head, layers in all_wanted.items():
        numbers = sorted(held.get(head, ()))
        if numbers and numbers == list(range(len(numbers))) and len(numbers) < len(layers) and outer <= set(stored):
            kept = summarize_names(fold_names(f"{head}{number}" for number in numbers))
            return (
                " This is what remains when each pipeline stage numbers its layers from 0. "
                f"The rest was never written, and {kept} may mix tensors of different stages."
            )
    return ""


def _llama_namings(config: ModelConfig, layers: int) -> tuple[ExpectedKeys, ...]:
    """The keys in transformers and in torchtitan. Neither is imported: verifying needs no model code."""
    family, width, heads = config.text("model_type"), config.count("hidden_size"), config.count("num_attention_heads")
    inner, vocabulary = config.count("intermediate_size"), config.count("vocab_size")
    head = config.count("head_dim", 128 if family == "qwen3" else max(1, width // heads))
    queries, keys = heads * head, config.count("num_key_value_heads", heads) * head
    attention_bias, mlp_bias = config.switch("attention_bias"), config.switch("mlp_bias")
    input_bias = attention_bias or family == "qwen2"
    block: list[tuple[str, str, Shape, bool]] = [
        ("self_attn.q_proj", "attention.wq", (queries, width), input_bias),
        ("self_attn.k_proj", "attention.wk", (keys, width), input_bias),
        ("self_attn.v_proj", "attention.wv", (keys, width), input_bias),
        ("self_attn.o_proj", "attention.wo", (width, queries), attention_bias),
        ("mlp.gate_proj", "feed_forward.w1", (inner, width), mlp_bias),
        ("mlp.down_proj", "feed_forward.w2", (width, inner), mlp_bias),
        ("mlp.up_proj", "feed_forward.w3", (inner, width), mlp_bias),
        ("input_layernorm", "attention_norm", (width,), False),
        ("post_attention_layernorm", "ffn_norm", (width,), False),
    ]
    if family == "qwen3":
        block += [(f"self_attn.{norm}", f"attention.{norm}", (head,), False) for norm in ("q_norm", "k_norm")]
    modules: list[tuple[str, str, Shape, bool]] = [("model.embed_tokens", "tok_embeddings", (vocabulary, width), False)]
    for n in range(layers):
        modules += [(f"model.layers.{n}.{hf}", f"layers.{n}.{titan}", shape, bias) for hf, titan, shape, bias in block]
    modules += [("model.norm", "norm", (width,), False), ("lm_head", "output", (vocabulary, width), False)]
    namings = []
    for library in (0, 1):
        shapes = {f"{module[library]}.weight": module[2] for module in modules}
        shapes |= {f"{module[library]}.bias": module[2][:1] for module in modules if module[3]}
        tie = (f"{modules[0][library]}.weight", f"{modules[-1][library]}.weight")
        namings.append(ExpectedKeys(shapes, (tie,) if config.switch("tie_word_embeddings") else ()))
    return tuple(namings)
