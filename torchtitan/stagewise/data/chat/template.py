"""Finds the assistant's turns in what a chat template renders, from the template's behaviour alone.

Few templates mark those turns, so a turn is taken to be what the model would have to generate: from the end of the
prompt that the template renders for it, through the token that ends it. Many templates render a turn differently once
others follow, so these shorter renderings are not prefixes of the whole. To line them up, a mark is put into each
message of the other roles, and the renderings are compared only from the last mark on.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from stagewise.errors import ConfigError
from stagewise.names import printable
from torchtitan.stagewise.data.files.conversations import Conversation, Message

Span = tuple[int, int]
Render = Callable[..., str]

REMEDY = "Change the record, or the chat_template.jinja in the folder that model.hf_assets_path names."

_MARK = re.compile(r"Qz7mark(\d+)zQ")  # Only letters and digits, so that no template escapes or trims it.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class ChatTemplate:
    def __init__(self, render: Render, special_tokens: Collection[str], eos_token: str | None) -> None:
        """``render`` takes the arguments of ``apply_chat_template`` and returns text."""
        self._render = render
        names = sorted(filter(str.strip, special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._eos_token = eos_token or ""
        self._answer_header, self._end_of_turn = self._probe()
        self.ending = self._end_of_turn or self._eos_token
        """The token that makes the model stop."""

    def is_rendered(self, prompt: str) -> bool:
        """Whether a prompt has been through the template already."""
        return bool(self._special.match(prompt.lstrip()) or (self._answer_header and self._answer_header in prompt))

    def has_ending(self, text: str) -> bool:
        return text.rstrip().endswith(tuple(filter(None, (self._end_of_turn, self._eos_token))))

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The conversation's text, and the characters of it that are trained."""
        messages = [self._without_ending(message) for message in conversation.messages]
        try:
            text, spans = self._render_messages(messages, conversation)
        except ConfigError as error:
            if not any("tool_calls" in message for message in messages):
                raise
            try:
                text, spans = self._render_messages(list(map(_with_arguments_as_text, messages)), conversation)
            except ConfigError:
                raise error from None
        _require_tool_definitions(conversation, text, spans)
        start, end = spans[-1]
        if not text[end:].strip() and not self._closing_tokens(text[start:end]):
            return text[:end] + self.ending, [*spans[:-1], (start, end + len(self.ending))]
        return text, spans

    def _probe(self) -> tuple[str, str]:
        """What the template writes between a question and its answer, and the token with which it ends the answer."""
        question, answer = {"role": "user", "content": _mark(0)}, {"role": "assistant", "content": _mark(1)}
        try:
            header = self._render([question], add_generation_prompt=True).partition(_mark(0))[2]
            after_answer = self._render([question, answer, question]).partition(_mark(1))[2]
        except Exception:  # A template that needs more than this says so at the first record.
            return "", ""
        end_of_turn = self._special.match(after_answer.lstrip())
        return header.strip(), end_of_turn[0] if end_of_turn else ""

    def _without_ending(self, message: Message) -> Message:
        """An answer that was copied from a model's output may still end in the token that the template adds."""
        if message["role"] != "assistant" or not self.has_ending(message["content"]):
            return message
        content = message["content"].rstrip().removesuffix(self._eos_token).rstrip().removesuffix(self._end_of_turn)
        return message | {"content": content}

    def _render_messages(self, messages: list[Message], conversation: Conversation) -> tuple[str, list[Span]]:
        def render(part: list[Message], as_prompt: bool = False) -> str:
            try:
                return self._render(part, **conversation.options, add_generation_prompt=as_prompt)
            except Exception as error:  # A template may raise anything.
                cause = printable(" ".join(str(error).split())[:200]).rstrip(".")
                raise ConfigError(f"{conversation.place}: the chat template refuses it: {cause}. {REMEDY}") from error

        text = render(messages)
        marked = [_marked(message, index) for index, message in enumerate(messages)]
        whole = render(marked)
        _require_all_messages(messages, whole, conversation.place)
        if _MARK.sub("", whole) != text:  # The template looks into the messages, so the marks change what it does.
            marked, whole = messages, text
        spans = []
        for index in conversation.trained:
            prompt = render(marked[:index], as_prompt=True)
            answered = whole if index == len(messages) - 1 else render(marked[: index + 1])
            span = self._find_turn(whole, prompt, answered, index, messages)
            if span is None:
                raise ConfigError(
                    f"{conversation.place}: the chat template renders a turn differently once others follow, and "
                    f"an answer cannot be told from its context. Join answers that follow each other. {REMEDY}"
                )
            spans.append((len(_MARK.sub("", whole[: span[0]])), len(_MARK.sub("", whole[: span[1]]))))
        _require_calls_and_reasoning(conversation, text, spans)
        return text, spans

    def _find_turn(self, whole: str, prompt: str, answered: str, index: int, messages: list[Message]) -> Span | None:
        """Where the message at ``index`` is in ``whole``, given the renderings up to it and through it."""
        marks = list(_MARK.finditer(prompt))
        anchor = marks[-1][0] if marks else ""
        offset = whole.rfind(anchor) + len(anchor) if anchor else 0
        if anchor:
            prompt, answered = prompt.rpartition(anchor)[2], answered.rpartition(anchor)[2]
        rest = whole[offset:]
        if following := _MARK.search(rest):
            rest = rest[: following.start()]

        shared = prompt[: shared_length(prompt, rest)]
        if shared != prompt:  # A prompt may open a thought that the finished turn does not have.
            if anchor != _mark(index - 1):
                return None
            shared = re.sub(r"<[^<>\s]*$", "", shared)
        start, answered = len(shared), answered.rstrip()
        if self._end_of_turn and self._answer_header.startswith(self._end_of_turn):
            # Some templates prompt for another answer whether they are asked to or not.
            answered = answered.removesuffix(self._answer_header.removeprefix(self._end_of_turn))

        if rest.startswith(answered):
            end = len(answered)
            # Some templates end a turn only with the next role's token, which the model then has to generate.
            if not self._closing_tokens(answered[start:]) and (next_role := self._special.match(rest, end)):
                end = next_role.end()
        elif following and messages[index + 1]["role"] != "assistant":
            content = messages[int(following[1])]["content"].strip()
            rest = rest.removesuffix(content[: len(content) // 2])  # That much of it is in front of its mark.
            end = self._end_of_last_closing_token(rest, start, answered)
        else:
            return None
        return offset + start, offset + max(start, end)

    def _end_of_last_closing_token(self, text: str, start: int, answered: str) -> int:
        closing = {*self._closing_tokens(answered), self._end_of_turn}
        tokens = list(self._special.finditer(text, start))
        ends = [token.end() for token in tokens if token[0] in closing] or [token.end() for token in tokens]
        return ends[-1] if ends else start

    def _closing_tokens(self, text: str) -> list[str]:
        """The special tokens that a text ends in."""
        tokens, end = [], len(text)
        for token in reversed(list(self._special.finditer(text))):
            if text[token.end() : end].strip():
                break
            tokens.append(token[0])
            end = token.start()
        return tokens


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the prefix that two sequences have in common."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def _mark(index: int) -> str:
    return f"Qz7mark{index}zQ"


def _marked(message: Message, index: int) -> Message:
    """The mark goes in the middle, since templates trim and inspect the ends of a message."""
    if message["role"] == "assistant":
        return message
    content = message["content"]
    trimmed = content.strip()
    middle = content.find(trimmed) + len(trimmed) // 2
    return message | {"content": content[:middle] + _mark(index) + content[middle:]}


def _with_arguments_as_text(message: Message) -> Message:
    """Some templates take a call's arguments only as a string."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _require_all_messages(messages: list[Message], marked_text: str, place: str) -> None:
    """Templates pass over the roles that they do not know, without a word."""
    rendered = set(map(int, _MARK.findall(marked_text)))
    for index, message in enumerate(messages):
        if message["role"] != "assistant" and message["content"].strip() and index not in rendered:
            raise _left_out(f"its {message['role']} message", place)


def _require_calls_and_reasoning(conversation: Conversation, text: str, spans: list[Span]) -> None:
    for index, (start, end) in zip(conversation.trained, spans, strict=True):
        message, turn = conversation.messages[index], text[start:end]
        for call in message.get("tool_calls", ()):
            if call["function"]["name"] not in turn:
                raise _left_out(f"its call of {printable(call['function']['name'])}", conversation.place)
        if not turn.strip():
            raise _left_out("one of its answers", conversation.place)
        # Templates drop the reasoning of earlier turns on purpose, as the model does not see it again.
        if index == len(conversation.messages) - 1 and _reasoning(message) not in turn:
            raise _left_out("the reasoning of its last answer", conversation.place)


def _require_tool_definitions(conversation: Conversation, text: str, spans: list[Span]) -> None:
    context, position = "", 0
    for start, end in spans:
        context, position = context + text[position:start], end
    for tool in conversation.options.get("tools", ()):
        if _tool_name(tool) not in context:
            raise _left_out(f"the definition of its tool {printable(_tool_name(tool))}", conversation.place)


def _reasoning(message: Message) -> str:
    inline = _INLINE_REASONING.match(message["content"])
    reasoning = next(filter(None, map(message.get, _REASONING_KEYS)), inline[1] if inline else "")
    return str(reasoning).strip()


def _tool_name(tool: dict[str, Any]) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", ""))


def _left_out(what: str, place: str) -> ConfigError:
    return ConfigError(f"{place}: the chat template leaves out {what}, so the model would never see that. {REMEDY}")
