"""Which tokens a conversation becomes, and which of them are trained."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from stagewise import ConfigError
from tests.unit.trainer.data.chats import (
    TEMPLATES,
    chat_job,
    first_rows,
    loader_of,
    save_tokenizer,
    turns,
    write_records,
)

TOOLS = [{"type": "function", "function": {"name": "sky", "description": "Weather.", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": '{"in": "Oslo"}'}}]}
WITH_CALL = [*turns("q"), CALL, {"role": "tool", "content": "wet"}, {"role": "assistant", "content": "a"}]


COUNTS_LETTERS = "{{ messages[0].content | length }}"
ENDS_WITH_EOS = TEMPLATES["headers"] + "{% if not add_generation_prompt %}</s>{% endif %}"


def shown(style, record):
    save_tokenizer("model", TEMPLATES.get(style, style))
    return first_rows(chat_job(write_records([record])))[0]


X = -100
LITERAL = {
    "headers": (
        [258, *b"user\nq", 259, 10, 258, *b"assistant\na", 259, 10],
        [*[X] * 19, 97, 259, X, X],
    ),
    "brackets": ([256, 91, 113, 93, 32, 97, 257], [X, X, X, 32, 97, 257, X]),
    "reasoning": ([260, 113, 259, 261, *b"<think></think>a", 263], [*[X] * 10, *b"</think>a", 263, X]),
    "next role": ([260, 113, 261, 97, 260], [X, X, 97, 260, X]),
    "prose": ([85, 58, 32, 113, 10, 65, 58, 32, 97, 257], [X, X, X, X, X, X, 32, 97, 257, X]),
}


@pytest.mark.parametrize("style", LITERAL)
def test_ids_and_labels_of_one_exchange(style):
    save_tokenizer("model", TEMPLATES[style])
    ids, expected = LITERAL[style]
    inputs, labels = next(iter(loader_of(chat_job(write_records([{"messages": turns("q", "a")}]), seq_len=len(ids)))))
    assert (inputs["input"].tolist(), labels.tolist()) == ([ids], [expected])


@pytest.mark.parametrize(
    ("style", "messages", "expected"),
    [
        (
            "headers",
            turns("é?", "Ça", "Ça", "é", system="Be"),
            "<open>system\nBe<close>\n<open>user\né?<close>\n<open>assistant\n{Ça<close>}\n"
            "<open>user\nÇa<close>\n<open>assistant\n{é<close>}\n",
        ),
        ("brackets", turns(" q ", "a\n", "r</s>r", "b", system="S"), "<s>[q]{ a</s>}[S|r</s>r]{ b</s>}"),
        (
            "reasoning",
            [*turns("q", "<b>a", "<close> and more text"), {"role": "assistant", "content": "b", "thinking": "hm"}],
            "<user>q<close><bot>{<b>a<close>}<user><close> and more text<close><bot><think>{hm</think>b<final>}",
        ),
        ("next role", WITH_CALL, "<user>q<bot>{sky()<result>}wet<bot>{a<user>}"),
        ("prose", turns("q", "A: a", "r", "b"), "U: q\nA:{ A: a}\nU: r\nA:{ b</s>}"),
        (COUNTS_LETTERS + TEMPLATES["brackets"], turns("q", "a", "r", "b"), "1<s>[q]{ a</s>}[r]{ b</s>}"),
        (
            TEMPLATES["headers"].replace("if add_generation_prompt", "if true"),
            turns("q", "a", "r"),
            "<open>user\nq<close>\n<open>assistant\n{a<close>}\n<open>user\nr<close>\n<open>assistant\n",
        ),
        (
            "next role",
            [*WITH_CALL[:2], {"role": "tool", "content": [{"url": "u", "text": "t"}]}],
            '<user>q<bot>{sky()<result>}[{"url": "u", "text": "t"}]',
        ),
        ("brackets", turns("q", "a", "no answer"), "<s>[q]{ a</s>}[no answer]"),
        ("brackets", turns("q", "a</s>"), "<s>[q]{ a</s>}"),
        ("brackets", turns("", "a", "r", "b"), "<s>[]{ a</s>}[r]{ b</s>}"),
        ("brackets", turns("-", "hello", "q", "a")[1:], "<s> hello</s>[q]{ a</s>}"),
        (
            "brackets",
            [*turns("q"), {"role": "assistant", "content": "bad", "weight": 0}, *turns("r", "b")],
            "<s>[q] bad</s>[r]{ b</s>}",
        ),
    ],
)
def test_only_the_answers_and_the_tokens_that_end_them_are_trained(style, messages, expected):
    assert shown(style, {"messages": messages}) == expected


def test_a_call_is_trained_and_the_tools_and_their_results_are_not():
    assert shown("headers", {"messages": WITH_CALL, "tools": TOOLS}) == (
        '<open>tools sky<close>\n<open>user\nq<close>\n<open>assistant\n{sky{"in": "Oslo"}<close>}\n'
        "<open>tool\nwet<close>\n<open>assistant\n{a<close>}\n"
    )


def test_a_conversation_with_tools_takes_the_template_for_them():
    save_tokenizer("model", {"default": TEMPLATES["brackets"], "tool_use": TEMPLATES["headers"]})
    write_records([{"messages": turns("q", "a")}, {"messages": turns("q", "a"), "tools": TOOLS}])
    plain, with_tools = first_rows(chat_job(), 2)
    assert (plain, with_tools[:15]) == ("<s>[q]{ a</s>}", "<open>tools sky")


def test_a_changed_template_is_not_served_from_the_old_cache():
    record = {"messages": turns("q", "a")}
    assert shown("brackets", record) == "<s>[q]{ a</s>}"
    Path("model/chat_template.jinja").write_text(TEMPLATES["prose"])
    assert first_rows(chat_job()) == ["U: q\nA:{ a</s>}"]


def test_a_template_gets_the_records_options_and_never_todays_date():
    template = "{{ mood }} {{ strftime_now('%d %b %Y') }}" + TEMPLATES["brackets"]
    record = {"messages": turns("q", "a"), "chat_template_kwargs": {"mood": "calm"}}
    assert shown(template, record) == "calm 01 Jan 2025<s>[q]{ a</s>}"


@pytest.mark.parametrize(
    ("style", "prompt", "completion", "expected"),
    [
        ("brackets", "q", "a", "<s>[q]{ a</s>}"),
        ("brackets", turns("q", "a", "r"), turns("r", "b")[1:], "<s>[q] a</s>[r]{ b</s>}"),
        ("brackets", "<s>[q]", " a", "<s>[q]{ a</s>}"),
        ("headers", "q<close>\n<open>assistant\n", "a<close>\n", "q<close>\n<open>assistant\n{a<close>}\n"),
        (None, "1 + 1 =", " 2", "<s>1 + 1 ={ 2</s>}"),
        (None, "<s>1 + 1 =", " 2</s>", "<s>1 + 1 ={ 2</s>}"),
    ],
)
def test_only_the_completion_is_trained_and_no_marker_comes_twice(style, prompt, completion, expected):
    assert shown(style, {"prompt": prompt, "completion": completion}) == expected


@pytest.mark.parametrize(
    ("style", "record", "cause"),
    [
        (None, {"messages": turns("q", "a")}, "the tokenizer has no chat template"),
        ("{{ raise_exception('No system role') }}", {"messages": turns("q", "a")}, "refuses it: No system role"),
        ("brackets", {"messages": WITH_CALL}, "leaves out its tool message"),
        ("prose", {"messages": WITH_CALL}, "leaves out its call of sky"),
        ("next role", {"messages": WITH_CALL, "tools": TOOLS}, "leaves out the definition of its tool sky"),
        (
            "headers",
            {"messages": [*turns("q"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}]},
            "leaves out the reasoning",
        ),
        ("reasoning", {"messages": [*turns("q", "a"), {"role": "assistant", "content": "b"}]}, "Join answers"),
        (COUNTS_LETTERS + TEMPLATES["reasoning"], {"messages": turns("q", "a", "r", "b")[:3]}, "cannot be told"),
        (COUNTS_LETTERS + ENDS_WITH_EOS, {"messages": turns("q", "a", "r", "b")}, "cannot be told"),
    ],
)
def test_what_a_template_cannot_render_is_refused_and_not_dropped(style, record, cause):
    with pytest.raises(ConfigError, match=f"chats.jsonl, line 1.*{cause}"):
        shown(style, record)


TRL_TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
CONVERSATIONS = {
    "one": {"messages": turns("Hi", "Hello.")},
    "two": {"messages": turns("Hi", "Hello.", "And?", "Bye.", system="Be brief.")},
    "call": {"messages": [*turns("q"), CALL | {"content": ""}, *WITH_CALL[2:]], "tools": TOOLS},
}


@pytest.mark.parametrize(
    ("family", "conversation"),
    [
        *((family, "two") for family in ("smollm2", "llama3", "gemma3", "phi3", "mistral", "cohere2", "deepseekv3")),
        *((family, "call") for family in ("qwen2_5", "llama3_1", "gptoss")),
        ("qwen3", "one"),
    ],
)
def test_a_models_own_template_gives_the_mask_that_trl_gets_from_its_marked_copy(family, conversation):
    from trl.chat_template_utils import get_training_chat_template

    template = (TRL_TEMPLATES / f"{family}.jinja").read_text()
    markers = sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<(?:start|end)_of_turn>", template)))
    tokenizer = save_tokenizer("model", template, ["<s>", "</s>", *markers])
    record = CONVERSATIONS[conversation]
    inputs, labels = next(iter(loader_of(chat_job(write_records([record]), seq_len=2048))))

    parsed = CALL | {"tool_calls": [{"type": "function", "function": {"name": "sky", "arguments": {"in": "Oslo"}}}]}
    theirs = tokenizer.apply_chat_template(
        [message | parsed if "tool_calls" in message else message for message in record["messages"]],
        tools=record.get("tools"),
        chat_template=get_training_chat_template(tokenizer).replace('strftime_now("%Y-%m-%d")', '"2025-01-01"'),
        return_assistant_tokens_mask=True,
    )
    ids, mask = theirs["input_ids"], theirs["assistant_masks"]
    for index in range(1, len(ids)):  # TRL also trains the line break after a turn, which no model generates.
        if ids[index] == ord("\n") and ids[index - 1] > 255 and not any(mask[index + 1 : index + 2]):
            mask[index] = 0
    assert inputs["input"][0, : len(ids)].tolist() == ids
    expected = [token if trained else -100 for token, trained in zip(ids[1:], mask[1:], strict=True)]
    assert labels[0].tolist() == expected + [-100] * (2049 - len(ids))
