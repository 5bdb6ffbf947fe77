"""What a checkpoint should hold, from its own record or a model's config, and how it falls short of that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stagewise.checkpoint.format.index import Shape
from stagewise.checkpoint.format.key_patterns import (
    Layers,
    container_prefix,
    is_computed_buffer,
    is_list_of_blocks,
    layer_lists,
)
from stagewise.errors import ConfigError
from stagewise.huggingface.model_config import ModelConfig
from stagewise.names import fold_names, natural_key, printable, summarize_names
from stagewise.pipeline.layout import Layout
from stagewise.tools.findings import Finding, finding_about

Shapes = Mapping[str, Shape | None]

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
# ALBERT runs each stored group for several layers, and the encoder-decoders name their two depths apart.
_DEPTH_KEYS = ("num_hidden_groups", "encoder_layers", "num_hidden_layers", "n_layer", "n_layers", "num_layers")
_DECODER_DEPTH_KEYS = ("decoder_layers", "num_decoder_layers")
_KEY_VALUE_HEADS = {"mistral": 8, "qwen2": 32, "qwen3": 32}
_DEEPEST_MODEL = 10_000


@dataclass(frozen=True)
class ExpectedKeys:
    """A model's keys as one library names them."""

    shapes: Shapes
    ties: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class ReferenceModel:
    """The keys and shapes that a checkpoint of a model must hold, for ``verify --against``."""

    source: str
    namings: tuple[ExpectedKeys, ...]
    depths: tuple[int, ...] = ()
    """The layers of each tower, the main one first: what is left to check of a model that has other names."""

    @classmethod
    def from_layout(cls, source: str, layout: Layout) -> "ReferenceModel":
        """Of the model that ``layout`` was planned for. ``source`` names it in messages."""
        return cls(source, (ExpectedKeys(layout.shapes, layout.ties),))

    @classmethod
    def from_config(cls, config: ModelConfig) -> "ReferenceModel":
        """Of the model that a ``config.json`` describes: every key of a Llama-like one, else only its depth."""
        depths = _depths(config)
        known = config.text("model_type", "") in _LLAMA_LIKE
        return cls(config.where, _llama_namings(config, depths[0]) if known else (), depths)

    def match_naming(self, stored: Shapes) -> tuple[ExpectedKeys, str] | None:
        """The naming that ``stored`` uses, and the prefix that it has it under."""
        fits = [(naming, container_prefix(stored, naming.shapes)) for naming in self.namings]
        scores = [sum(prefix + name in stored for name in naming.shapes) for naming, prefix in fits]
        # A name or two in common, such as norm.weight, is chance.
        if not fits or (self.depths and max(scores) * 2 < len(stored)):
            return None
        return fits[scores.index(max(scores))]

    def compare(self, stored: Shapes) -> Iterator[Finding]:
        """What ``stored`` lacks, has besides, or has in another shape."""
        if fit := self.match_naming(stored):
            return _compare_names(stored, *fit, printable(self.source))
        if not self.depths:
            raise ConfigError(f"{self.source} describes no model to compare with.")
        return _compare_depths(stored, self.depths, printable(self.source))


def _compare_names(stored: Shapes, naming: ExpectedKeys, prefix: str, source: str) -> Iterator[Finding]:
    wanted = {prefix + name: shape for name, shape in naming.shapes.items()}
    tied = {prefix + name for tie in naming.ties if any(prefix + n in stored for n in tie) for name in tie}
    if missing := [name for name in wanted if name not in stored and name not in tied]:
        counts = f"{len(missing)} of the {len(wanted)} tensors in {source}"
        yield finding_about("missing", missing, f"Missing: {{}} ({counts}).{_halved(stored, wanted)}")
    surplus = {name for name in stored if name not in wanted and not is_computed_buffer(name)}
    if inside := {name for name in surplus if name.startswith(prefix)}:
        yield finding_about("unexpected", inside, f"The checkpoint has {{}}, which the model in {source} does not.")
    if beside := surplus - inside:
        message = f"{{}} were not compared. A guess from the names: the model in {source} is {printable(prefix)}*."
        yield finding_about("unexpected", beside, message, certain=False)
    if other := [name for name, shape in wanted.items() if shape is not None and stored.get(name) not in (None, shape)]:
        first = min(other, key=natural_key)
        shapes = f"{printable(first)} is {list(stored[first] or ())}, not {list(wanted[first] or ())}"
        yield finding_about("shape", other, f"The shapes of {{}} are not those in {source}: {shapes}.")


def _depths(config: ModelConfig) -> tuple[int, ...]:
    """The language model's depth, then those of its decoder and of any other tower, such as ``vision_config``."""
    nested = config.has("text_config") and not any(map(config.has, _DEPTH_KEYS))
    main = config.section("text_config") if nested else config
    places = [(main, next(filter(main.has, _DEPTH_KEYS), "num_hidden_layers"))]
    places += [(main, key) for key in _DECODER_DEPTH_KEYS if main.has(key)]
    for name, values in config.values.items():
        if name.endswith("_config") and name != "text_config" and isinstance(values, dict):
            keys = [key for key in (*_DEPTH_KEYS, "depth") if isinstance(values.get(key), int) and values[key] > 0]
            places += [(config.section(name), key) for key in keys[:1]]
    for section, key in places:
        if section.count(key) > _DEEPEST_MODEL:
            raise section.invalid(key, f"at most {_DEEPEST_MODEL:,}")
    return tuple(section.count(key) for section, key in places)


def _compare_depths(stored: Shapes, depths: tuple[int, ...], source: str) -> Iterator[Finding]:
    """A config does not say which list of layers is which tower's, so each depth takes any list that has it."""
    lists = layer_lists(stored)
    towers = {head: layers for head, layers in lists.items() if is_list_of_blocks(layers)} or lists or {"layers.": {}}
    unmatched = []
    for depth in depths:
        fitting = [head for head, layers in towers.items() if sorted(layers) == list(range(depth))]
        if fitting:
            del towers[fitting[0]]
        else:
            unmatched.append(depth)
    for depth in unmatched:
        if not towers:
            message = (
                f"{source} also has a tower of {depth} layers, and no list of layers is left for it. "
                "A guess from the names: only a part of the model was saved."
            )
            yield Finding("missing", message, certain=False)
            continue
        head = max(towers, key=lambda head: sum(map(len, towers[head].values())))
        yield from _compare_depth(stored, head, towers.pop(head), depth, source)


def _compare_depth(stored: Shapes, head: str, held: Layers, depth: int, source: str) -> Iterator[Finding]:
    if missing := [f"{head}{number}" for number in range(depth) if number not in held]:
        halved = _halved(stored, {f"{head}{number}": None for number in range(depth)})
        message = f"Missing: {{}} ({len(missing)} of the {depth} layers in {source}).{halved}"
        yield finding_about("missing", missing, message)
    if surplus := [f"{head}{number}" for number in held if number >= depth]:
        yield finding_about("unexpected", surplus, f"The checkpoint has {{}}, and {source} has only {depth} layers.")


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
                f"If that is the cause, the rest was never written, and {kept} may mix tensors of different stages."
            )
    return ""


def _llama_namings(config: ModelConfig, layers: int) -> tuple[ExpectedKeys, ...]:
    """The keys in transformers and in torchtitan. Neither is imported: verifying needs no model code."""
    family, width, heads = config.text("model_type"), config.count("hidden_size"), config.count("num_attention_heads")
    inner, vocabulary = config.count("intermediate_size"), config.count("vocab_size")
    head = config.count("head_dim", 128 if family == "qwen3" else max(1, width // heads))
    # An absent key takes the family's default, while null stands for as many as there are query heads.
    default = heads if "num_key_value_heads" in config.values else _KEY_VALUE_HEADS.get(family, heads)
    queries, keys = heads * head, config.count("num_key_value_heads", default) * head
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
