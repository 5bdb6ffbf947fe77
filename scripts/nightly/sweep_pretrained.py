"""Take every causal language model of transformers from its own files into stages and back, and compare the tensors.

Each is built tiny and saved by transformers. load_pretrained must give the stages what from_pretrained gives the whole
model, and save_pretrained and `stagewise export` must write the source's tensors. With --adapted, the model
gets three more tokens and LoRA on every linear layer, and its merged export must be the one that peft makes.

    python -m scripts.nightly.sweep_pretrained [--adapted] [MODEL_TYPE ...]

It exits 1 if a model is wrong, refused or fails. One that transformers does not load back itself is left out.
"""

import argparse
import copy
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import stagewise
from scripts.nightly.model_sweep.comparison import STAGES, summary
from scripts.nightly.model_sweep.configs import MOST_PARAMETERS, build
from stagewise.huggingface import build_on_meta
from stagewise.tools import export_pretrained

Tensors = Mapping[str, torch.Tensor]


def stored(folder: Path) -> Tensors:
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def differing(one: Tensors, other: Tensors) -> list[str]:
    unequal = {key for key in one.keys() & other.keys() if not torch.equal(one[key], other[key])}
    return sorted(unequal | (one.keys() ^ other.keys()))


def in_stages(source: Path, **options: Any) -> tuple[list[torch.nn.Module], stagewise.Layout]:
    model = build_on_meta(source, **options)
    layout = stagewise.plan_stages(model, STAGES)
    parts = [part for rank in range(STAGES) for part in stagewise.split_model(model, layout, rank, forward="own")]
    stagewise.materialize(parts, "cpu")
    stagewise.load_pretrained(source, model=parts, layout=layout)
    return parts, layout


def check_adapted(theirs: Any, folder: Path) -> tuple[str, str]:
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    try:
        architecture, tokens = type(theirs), theirs.config.get_text_config().vocab_size + 3
        theirs.resize_token_embeddings(tokens)
        theirs.save_pretrained(folder / "grown")
        adapted = peft.get_peft_model(architecture.from_pretrained(folder / "grown"), copy.deepcopy(lora))
    except Exception as error:
        return "left out", summary(error)
    try:
        parts, layout = in_stages(folder / "source", model_class=architecture, peft_config=lora, vocab_size=tokens)
        stagewise.save_pretrained(folder / "saved", model=parts, layout=layout, merge=True)
        again = architecture.from_pretrained(folder / "saved")
        held = {name: value for part in parts for name, value in part.state_dict().items()}
        for name, value in adapted.state_dict().items():  # Added rows are random, within a hair of the mean.
            if "lora_" not in name and not torch.allclose(held[name], value, rtol=0, atol=1e-3):
                return "wrong", f"loaded: {name}"
        adapted.load_state_dict(held)
        names = differing(again.state_dict(), adapted.merge_and_unload().state_dict())
    except Exception as error:
        return "failed", summary(error)
    return ("wrong", f"merged: {', '.join(names[:3])}") if names else ("equal", "")


def check(model_type: str, folder: Path, adapted: bool) -> tuple[str, str]:
    try:
        model = build(model_type, "meta")
        if model.num_parameters() > MOST_PARAMETERS:
            return "left out", "too large"
        whole = build(model_type, "cpu")
        for weight in whole.parameters():  # No two may be alike.
            weight.detach().uniform_()
        whole.save_pretrained(folder / "source")
        theirs = type(whole).from_pretrained(folder / "source")
        if names := differing(theirs.state_dict(), whole.state_dict()):
            return "left out", f"transformers does not load {names[0]} back"
    except Exception as error:
        return "left out", summary(error)
    if adapted:
        return check_adapted(theirs, folder)
    try:
        parts, layout = in_stages(folder / "source", model_class=type(whole))
        stagewise.save_pretrained(folder / "saved", model=parts, layout=layout)
        stagewise.save(folder / "step", model=parts, layout=layout)
        export_pretrained(folder / "step", folder / "exported")
        again = type(whole).from_pretrained(folder / "exported")
    except Exception as error:
        return "failed", summary(error)
    held = {name: value for part in parts for name, value in part.state_dict().items()}
    comparisons = {
        "loaded": differing(held, theirs.state_dict()),
        "saved": differing(stored(folder / "saved"), stored(folder / "source")),
        "exported": differing(stored(folder / "exported"), stored(folder / "source")),
        "loaded back": differing(dict(again.named_buffers()), dict(theirs.named_buffers())),
    }
    for what, names in comparisons.items():
        if names:
            return "wrong", f"{what}: {', '.join(names[:3])}"
    return "equal", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", help="such as llama; by default all")
    parser.add_argument("--adapted", action="store_true", help="with added tokens and LoRA, merged")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    counts: Counter[str] = Counter()
    for name in options.models or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with tempfile.TemporaryDirectory() as folder:
            outcome, cause = check(name, Path(folder), options.adapted)
        counts[outcome] += 1
        print(f"{name:28} {outcome:8} {cause}", flush=True)
    print(f"\ntransformers {transformers.__version__}:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    return int(bool(counts["wrong"] or counts["failed"]))


if __name__ == "__main__":
    sys.exit(main())
