"""Released models of other kinds than causal LMs come in and go out whole. The judge is transformers."""

import pytest
import torch
import transformers

import stagewise
from stagewise.tools import export_pretrained
from tests.integration.huggingface.models import assert_identical, built, state_of


@pytest.mark.parametrize(
    ("name", "model_class", "values"),
    [
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, {}),
        ("distilbert/distilbert-base-uncased", transformers.AutoModelForSequenceClassification, {"num_labels": 3}),
        ("facebook/dinov2-small", transformers.AutoModelForImageClassification, {"num_labels": 5}),
        ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq, {}),
    ],
)
@pytest.mark.nightly
def test_a_model_is_exported_with_its_tokenizer_or_processor(tmp_path, name, model_class, values):
    parts, layout = built(name, 2, model_class=model_class, **values)
    torch.manual_seed(torch.initial_seed())
    expected = model_class.from_pretrained(name, **values)
    assert_identical(state_of(parts), expected.state_dict())
    stagewise.save(tmp_path / "step", model=parts, layout=layout)
    written = export_pretrained(tmp_path / "step", tmp_path / "out")
    exported, report = model_class.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and not written.notes
    assert_identical(exported.state_dict(), expected.state_dict())
    if expected.can_generate():
        assert exported.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()
    ours, theirs = (transformers.AutoProcessor.from_pretrained(place) for place in (tmp_path / "out", name))
    assert type(ours) is type(theirs)
    if "whisper" in name:
        assert ours.feature_extractor.to_dict() == theirs.feature_extractor.to_dict()
        assert ours.tokenizer.normalize("The colour") == theirs.tokenizer.normalize("The colour") == "the color"
    elif "dinov2" in name:
        assert ours.to_dict() == theirs.to_dict()
    else:
        assert ours("Stages, whole.") == theirs("Stages, whole.")
