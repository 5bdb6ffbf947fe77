import pytest
import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.3,
}


@pytest.fixture
def pretrained(tmp_path):
    """Makes a small random model with transformers, and saves it in `tmp_path / "hf"`."""

    def saved(family="llama", **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / "hf", max_shard_size="8KB")
        return model

    return saved
