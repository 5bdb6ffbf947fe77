"""The tasks: for each its auto class, the model types that it has, and its batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from scripts.nightly.model_sweep import batches, image_batches, sound_batches
from scripts.nightly.model_sweep.batches import CLASSES, Batch
from scripts.nightly.model_sweep.configs import build


class Task(NamedTuple):
    auto_class: str
    mapping: str
    batch: Callable[[Any], Batch]
    num_labels: int | None = None

    @property
    def model_types(self) -> list[str]:
        return sorted(getattr(modeling_auto, f"MODEL_FOR_{self.mapping}_MAPPING_NAMES"))

    def build(self, model_type: str, device: str, **settings: Any) -> Any:
        labels = {"num_labels": self.num_labels} if self.num_labels else {}
        return build(model_type, device, getattr(transformers, f"AutoModelFor{self.auto_class}"), **labels, **settings)


BARE_PARTS = "bare-parts"
"""Causal language models as parts from ``split_model``, which have another forward than a Pipeline's stages."""

TASKS = {
    "causal-lm": Task("CausalLM", "CAUSAL_LM", batches.causal_lm),
    "masked-lm": Task("MaskedLM", "MASKED_LM", batches.masked_lm),
    "seq2seq-lm": Task("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", sound_batches.seq2seq),
    "sequence-classification": Task(
        "SequenceClassification", "SEQUENCE_CLASSIFICATION", batches.sequence_classification, CLASSES
    ),
    "regression": Task("SequenceClassification", "SEQUENCE_CLASSIFICATION", batches.regression, 1),
    "token-classification": Task("TokenClassification", "TOKEN_CLASSIFICATION", batches.token_classification, CLASSES),
    "question-answering": Task("QuestionAnswering", "QUESTION_ANSWERING", batches.question_answering),
    "image-classification": Task("ImageClassification", "IMAGE_CLASSIFICATION", image_batches.classification, CLASSES),
    "speech-seq2seq": Task("SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", sound_batches.seq2seq),
    "ctc": Task("CTC", "CTC", sound_batches.ctc),
    "audio-classification": Task("AudioClassification", "AUDIO_CLASSIFICATION", sound_batches.classification, CLASSES),
    "image-text-to-text": Task("ImageTextToText", "IMAGE_TEXT_TO_TEXT", image_batches.image_text_to_text),
    BARE_PARTS: Task("CausalLM", "CAUSAL_LM", batches.text),
}
