"""From conversations to token ids, each with whether the loss is on it."""

import json
import re
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from stagewise.errors import ConfigError
from stagewise.names import printable
from torchtitan.stagewise.data.chat.template import ChatTemplate, Span, shared_length
from torchtitan.stagewise.data.files.conversations import Conversation
from torchtitan.stagewise.data.tokenizer.backends import Tokenizer
from torchtitan.stagewise.data.tokenizer.transformers_tokenizer import has_chat_template, open_with_transformers

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2025, 1, 1)
_PREVIEW_CHARACTERS = 600


@dataclass(frozen=True)
class EncodedChat:
    ids: np.ndarray
    trained: np.ndarray
    """For each token, whether the model learns to predict it."""

    def __len__(self) -> int:
        return len(self.ids)


class ChatEncoder:
    """transformers renders and tokenizes, so the ids are those that the model is given at inference."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template: ChatTemplate | None = None
        if has_chat_template(tokenizer.files):
            self._transformers = theirs = open_with_transformers(tokenizer.files)
            theirs.chat_template = _with_fixed_date(theirs.chat_template)
            special = [token.content for token in theirs.added_tokens_decoder.values() if token.special]
            render = partial(theirs.apply_chat_template, tokenize=False)
            self._template = ChatTemplate(render, {*special, *theirs.all_special_tokens}, theirs.eos_token)

    def encode(self, conversations: list[Conversation]) -> list[EncodedChat]:
        if self._template is None:
            return [self._encode_without_template(conversation) for conversation in conversations]
        if not conversations:
            return []
        rendered = [self._render(conversation, self._template) for conversation in conversations]
        texts = [text for text, _ in rendered]
        batch = self._transformers(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        chats = []
        for ids, offsets, (_, spans) in zip(batch["input_ids"], batch["offset_mapping"], rendered, strict=True):
            token_starts, token_ends = np.array(offsets).T
            trained = np.zeros(len(ids), bool)
            for start, end in spans:
                trained |= (token_ends > start) & (token_starts < end)
            chats.append(EncodedChat(np.array(ids, np.uint32), trained))
        return chats

    def preview(self, chat: EncodedChat) -> str:
        """The tokens as text, with each run of trained ones between double brackets."""
        decode = self._tokenizer.decode_with_markers if self._template is None else self._transformers.decode
        shown = ""
        for trained, run in groupby(zip(chat.trained.tolist(), chat.ids.tolist(), strict=True), lambda pair: pair[0]):
            text = decode([token for _, token in run])
            if len(text) > _PREVIEW_CHARACTERS:
                text = f"{text[: _PREVIEW_CHARACTERS // 2]} ... {text[-_PREVIEW_CHARACTERS // 2 :]}"
            shown += f"[[{text}]]" if trained else text
        return "\n".join(f"  {printable(line)}" for line in shown.rstrip("\n").split("\n"))

    def _render(self, conversation: Conversation, template: ChatTemplate) -> tuple[str, list[Span]]:
        if not (conversation.is_text_pair and template.is_rendered(conversation.messages[0]["content"])):
            return template.render(conversation)
        prompt, completion = (message["content"] for message in conversation.messages)
        if not template.has_ending(completion):
            completion += template.ending
        return prompt + completion, [(len(prompt), len(prompt) + len(completion.rstrip()))]

    def _encode_without_template(self, conversation: Conversation) -> EncodedChat:
        if not conversation.is_text_pair:
            raise ConfigError(
                f"{conversation.place} is a conversation, but the tokenizer has no chat template. Set "
                "model.hf_assets_path to an instruction-tuned model, or to a folder with a chat_template.jinja."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        ids = self._tokenizer.encode_document(prompt + completion)
        # A token that reaches across the end of the prompt is trained.
        prompt_length = shared_length(self._tokenizer.encode_document(prompt), ids)
        return EncodedChat(np.array(ids, np.uint32), np.arange(len(ids)) >= prompt_length)


def _with_fixed_date(template: Any) -> Any:
    """Some templates write today's date, so that nodes, and a resumed run, would not agree on the tokens."""
    if isinstance(template, dict):
        return {name: _with_fixed_date(each) for name, each in template.items()}
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)
