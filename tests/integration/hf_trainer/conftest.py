import pytest
import torch
import transformers

from tests.tiny_causal_lms import save_tiny

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:"
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}<end>{% endgeneration %}"
    "{% else %}{{ turn.content }}<end>{% endif %}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny models with their tokenizer. Only `dropout` has dropout."""
    root = tmp_path_factory.mktemp("models")
    save_tiny(root / "llama", "llama", tie_word_embeddings=True)
    save_tiny(root / "dropout", "llama", tie_word_embeddings=True, attention_dropout=0.2)
    save_tiny(root / "mixtral", "mixtral", router_aux_loss_coef=0.1)
    sizes = {"vocab_size": 264, "pad_token_id": 256}
    bert = transformers.BertConfig(
        **sizes,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=4,
        num_attention_heads=4,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        num_labels=3,
        initializer_range=0.1,
    )
    t5 = transformers.T5Config(
        **sizes, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, dropout_rate=0.0, decoder_start_token_id=256
    )
    torch.manual_seed(0)
    classifier = transformers.BertForSequenceClassification(bert)
    for name, weight in classifier.named_parameters():
        if name.endswith("key.bias"):  # It has no gradient, so from zero it would consist of rounding errors alone.
            torch.nn.init.normal_(weight, std=0.02)
    classifier.save_pretrained(root / "bert")
    transformers.T5ForConditionalGeneration(t5).save_pretrained(root / "t5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "llama", pad_token="<end>", chat_template=TEMPLATE)
    for folder in root.iterdir():
        tokenizer.save_pretrained(folder)
    return root
