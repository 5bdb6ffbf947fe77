"""Turns the ways in which people store a chat into the one that chat templates take."""

import json
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from stagewise.errors import ConfigError
from stagewise.names import printable, suggest

Message = dict[str, Any]

SETTINGS_COLUMNS = ("system", "tools", "chat_template_kwargs")
"""What a record may hold besides its messages."""

_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    place: str
    """Where it stands, for messages: a file and a line, or a data set and a row."""

    messages: list[Message]
    trained: list[int]
    """The indices of the messages that the loss is on."""

    options: dict[str, Any] = field(default_factory=dict)
    """What the template is given besides the messages, such as ``tools``."""

    is_text_pair: bool = False
    """Whether it was a prompt and a completion of plain text, which need no template."""

    @cached_property
    def content(self) -> str:
        """All that decides its tokens, and nothing of the file that it came from."""
        return json.dumps([self.messages, self.trained, self.options, self.is_text_pair], sort_keys=True, default=str)

    def __len__(self) -> int:
        return len(self.content)

    def normalized(self) -> "Conversation":
        """With letters and their accents joined."""
        messages, options = _map_texts([self.messages, self.options], lambda text: unicodedata.normalize("NFC", text))
        return replace(self, messages=messages, options=options)


def as_text(value: object, column: str, place: str) -> str:
    """Refuse numbers and lists, whose spelling as text would be a guess."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ConfigError(
            f"{place}: {column!r} holds {printable(repr(value)[:60])}, which is not text. "
            "Mend it, or name another column with --training.text_column."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{place}: {column!r} holds half of a character ({value[error.start]!a}). Mend or remove it."
        ) from None
    return value


def from_messages(value: object, settings: dict[str, Any], place: str) -> Conversation | None:
    """The conversation in a list of messages, of OpenAI's form or of ShareGPT's. An empty list gives None."""
    messages = _messages(_unpacked(value, "the list of messages", place), place)
    return _conversation(messages, 0, settings, place) if messages else None


def from_pair(prompt: object, completion: object, settings: dict[str, Any], place: str) -> Conversation | None:
    """Each of the two is text or a list of messages. Only the completion is trained."""
    if _is_blank(prompt) and _is_blank(completion):
        return None
    halves = []
    for column, role, value in (("prompt", "user", prompt), ("completion", "assistant", completion)):
        if _is_blank(value):
            raise ConfigError(f"{place} has an empty {column}. Fill it in, or remove the record.")
        halves.append(_messages(value if isinstance(value, list) else [{"role": role, "content": value}], place))
    conversation = _conversation(halves[0] + halves[1], len(halves[0]), settings, place)
    both_text = isinstance(prompt, str) and isinstance(completion, str)
    return replace(conversation, is_text_pair=both_text and len(conversation.messages) == 2)


def _conversation(messages: list[Message], first_trained: int, settings: dict[str, Any], place: str) -> Conversation:
    if not _is_blank(settings.get("system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _text(settings["system"], place)}, *messages]
        first_trained += 1
    trained = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise ConfigError(f"{place}: a message has the weight {_shown(weight)}. Give 1 to train on it, or 0.")
        # Nothing prompts a greeting that opens the conversation, so there is nothing to learn from it.
        if message["role"] != "assistant" or not weight or index < max(first_trained, 1):
            continue
        if not message["content"].strip() and "tool_calls" not in message:
            raise ConfigError(f'{place}: an answer is empty. Fill it in, or give its message "weight": 0.')
        trained.append(index)
    if not trained:
        raise ConfigError(f"{place} has no answer of the assistant to train on. Add one, or remove the record.")
    options = _unpacked(settings.get("chat_template_kwargs"), "chat_template_kwargs", place) or {}
    tools = _unpacked(settings.get("tools"), "tools", place) or []
    if not isinstance(options, dict):
        raise ConfigError(f"{place}: chat_template_kwargs is {_shown(options)}. Give an object, or leave it out.")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfigError(f"{place}: tools is {_shown(tools)}. Give a list of JSON schemas, or leave it out.")
    if tools:
        options = options | {"tools": tools}
    _map_texts([messages, options], lambda text: as_text(text, "a message", place))
    return Conversation(place, messages, trained, options)


def _messages(value: object, place: str) -> list[Message]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise ConfigError(
            f'{place}: {_shown(value)} is not a list of messages. Write [{{"role": "user", "content": "..."}}, ...].'
        )
    return [_message(message, f"{place}, message {number}") for number, message in enumerate(value, 1)]


def _message(stored: Message, place: str) -> Message:
    message = {key.strip().lower(): value for key, value in stored.items() if value is not None}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        problem = f"has the unknown role {_shown(speaker)}.{suggest(speaker, _ROLES)}" if speaker else "has no role."
        raise ConfigError(f'{place} {problem} Give it a "role" of system, user, assistant or tool.')
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":
        content, calls = "", content
    if content is None and not calls:
        raise ConfigError(f'{place} has no "content". Add it, or remove the message.')
    if _ROLES[speaker] == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": _ROLES[speaker], "content": _text(content or "" if calls else content, place), **message}
    if calls := _unpacked(calls, "the tool call", place):
        message["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(call: object, place: str) -> dict[str, Any]:
    """OpenAI stores the arguments as a string of JSON, which templates would quote a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfigError(
            f'{place}: {_shown(call)} is no tool call. Write {{"function": {{"name": "...", "arguments": {{...}}}}}}.'
        )
    arguments = _unpacked(function.get("arguments"), "the tool call's arguments", place) or {}
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if _is_parts(content):
        return "".join(part["text"] for part in content)
    raise ConfigError(f"{place} holds {_shown(content)}, which is not text. Put text in quotes, and remove any media.")


def _is_parts(content: object) -> bool:
    if not isinstance(content, list) or not content:
        return False
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)):
            return False
    return True


def _unpacked(value: object, what: str, place: str) -> Any:
    """Tables, and data sets whose rows differ in their fields, store a nested value as a string of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{place}: {what} is not valid JSON: {error.msg}, in {_shown(value)}. Mend it.") from None


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _shown(value: object) -> str:
    return printable(repr(value)[:60])
