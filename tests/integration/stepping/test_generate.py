"""A pipeline generates the text that transformers does in one process."""

import pytest
import torch
import transformers

from stagewise import ConfigError, Pipeline, StagewiseError
from tests.integration.stepping.oracle import padded, tiny, with_oracle

SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
T5 = {"auto": transformers.AutoModelForSeq2SeqLM, "num_decoder_layers": 4, "d_ff": 24, "decoder_start_token_id": 0}
MODELS = {
    "llama": {},
    "gemma3_text": SLIDING,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "t5": T5 | {"initializer_factor": 3.0},
}


def generate_alike(family, pp_degree, schedule, options):
    pipe, model = with_oracle(tiny(family, **MODELS[family]), pp_degree, schedule=schedule)
    prompts = padded([6, 2, 4 + pipe.dp_rank], seed=pipe.dp_rank, side="left")
    del prompts["labels"]
    options = options | {"max_new_tokens": 8 + 3 * pipe.dp_rank, "eos_token_id": None}
    torch.manual_seed(0)
    expected = model.eval().generate(**prompts, **options)
    torch.manual_seed(torch.distributed.get_rank() // pipe.dp_degree)  # The first stage's seed counts.
    assert torch.equal(pipe.generate(**prompts, **options), expected) and len(expected[0, -8:].unique()) > 1
    assert pipe.parts[0].training


@pytest.mark.parametrize(
    ("family", "world_size", "pp_degree", "schedule", "options"),
    [
        ("llama", 2, 2, "1F1B", {}),
        ("llama", 4, 2, "ZBVZeroBubble", {"do_sample": True, "top_k": 10, "num_return_sequences": 2}),
        ("gemma3_text", 3, 3, "1F1B", {"repetition_penalty": 3.0}),
        ("lfm2", 2, 2, "1F1B", {"repetition_penalty": 3.0}),
        ("t5", 3, 3, "1F1B", {"repetition_penalty": 3.0}),
    ],
)
def test_greedy_and_sampled_text_equal_transformers(ranks, family, world_size, pp_degree, schedule, options):
    ranks(world_size).run(generate_alike, family, pp_degree, schedule, options)


def tokens_that_a_layer_reads():
    pipe, lengths = Pipeline(tiny()), []
    next(filter(None, pipe.parts[0].model.layers)).register_forward_hook(lambda m, a, out: lengths.append(out.shape[1]))
    pipe.generate(padded([6])["input_ids"], max_new_tokens=4, eos_token_id=None)
    with pytest.raises(ConfigError, match="beam search"):
        pipe.generate(padded([6])["input_ids"], num_beams=2)
    return lengths


def test_each_stage_keeps_its_layers_cache_and_beam_search_is_refused(ranks):
    assert ranks(2).run(tokens_that_a_layer_reads) == [[6, 1, 1, 1]] * 2


def stream_on_one_rank():
    streamer = {} if torch.distributed.get_rank() else {"streamer": transformers.TextStreamer(None)}
    with pytest.raises(StagewiseError, match="batch size 1"):
        Pipeline(tiny()).generate(padded([6, 6])["input_ids"], max_new_tokens=3, **streamer)


def test_an_error_in_one_ranks_streamer_is_raised_on_all(ranks):
    ranks(2).run(stream_on_one_rank, timeout=60)
