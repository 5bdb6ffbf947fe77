"""Chat templates in five styles, tokenizers that have them, and a view of what a loader gives for conversations."""

import json
from itertools import islice
from pathlib import Path

import tokenizers
import transformers

from tests.unit.trainer.data.jobs import job
from torchtitan.stagewise.data import build_dataloader, build_tokenizer

MARKERS = ["<s>", "</s>", "<open>", "<close>", "<user>", "<bot>", "<result>", "<final>"]
"""They have the ids 256 to 263. Every other token is a byte, with the byte's value as its id."""

TEMPLATES = {
    # A header and a closing token around each turn, and a line break after it.
    "headers": """
        {%- if tools %}<open>tools {{ tools | map(attribute='function.name') | join(',') }}<close>{{ '\\n' }}{% endif %}
        {%- for m in messages %}<open>{{ m.role }}{{ '\\n' + m.content }}
            {%- for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor -%}
            <close>{{ '\\n' }}
        {%- endfor %}
        {%- if add_generation_prompt %}<open>assistant{{ '\\n' }}{% endif %}""",
    # No header for the answer, trimmed messages, and a system message that moves to the last question.
    "brackets": """
        {%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}{{ bos_token }}
        {%- for m in turns %}
            {%- if m.role == 'user' %}[
                {%- if messages[0].role == 'system' and loop.revindex <= 2 %}{{ messages[0].content }}|{% endif %}
                {{- m.content | trim }}]
            {%- elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}
        {%- endfor %}""",
    # Only the last answer keeps its reasoning, which the prompt opens, and it ends in a token of its own.
    "reasoning": """
        {%- for m in messages %}
            {%- if m.role != 'assistant' %}<user>{{ m.content }}<close>
            {%- elif loop.last %}<bot><think>{{ m.reasoning_content }}</think>{{ m.content }}<final>
            {%- else %}<bot>{{ m.content }}<close>{% endif %}
        {%- endfor %}
        {%- if add_generation_prompt %}<bot><think>{% endif %}""",
    # Nothing ends a turn but the token of the next role.
    "next role": """
        {%- for m in messages %}{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<result>'}[m.role] }}
            {{- m.content }}{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}
        {%- endfor %}
        {%- if add_generation_prompt %}<bot>{% endif %}""",
    # No special token at all.
    "prose": """
        {%- for m in messages %}{{ m.role[0] | upper }}: {{ m.content + '\\n' }}{% endfor %}
        {%- if add_generation_prompt %}A:{% endif %}""",
}


def save_tokenizer(folder, template=TEMPLATES["headers"], markers=MARKERS):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    model = tokenizers.Tokenizer(tokenizers.models.BPE({char: byte for byte, char in bytes_to_unicode().items()}, []))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(markers)
    # As Llama's does, it adds a BOS unless it is told not to.
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*contents, system=None):
    """A user and the assistant, in turn."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def write_records(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def chat_job(dataset="chats.jsonl", *, assets="model", packed=False, **training):
    """With `packed`, the folder must also have the config of a model."""
    config = job(dataset, assets=assets, **{"seq_len": 256, "local_batch_size": 1, "shuffle": False, **training})
    if packed:
        config.model.name = "transformers"
    return config


def loader_of(config, ranks=1, rank=0):
    return build_dataloader(ranks, rank, build_tokenizer(config), config)


def marked(tokens, labels):
    """A row as text, with its trained tokens in braces and without its padding."""
    text, inside = b"", False
    for token, label in zip(tokens.tolist(), [-100, *labels.tolist()], strict=False):
        assert label in (-100, token)
        if inside != (label != -100):
            text, inside = text + (b"}" if inside else b"{"), not inside
        text += MARKERS[token - 256].encode() if token > 255 else bytes([token]).strip(b"\0")
    return text.decode() + "}" * inside


def first_rows(config, count=1):
    return [marked(inputs["input"][0], labels[0]) for inputs, labels in islice(loader_of(config), count)]
