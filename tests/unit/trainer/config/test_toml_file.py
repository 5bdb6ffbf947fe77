import codecs
from dataclasses import asdict
from operator import attrgetter

import pytest
from torchtitan.config import JobConfig as UpstreamConfig

from torchtitan.stagewise.config.settings import as_toml

JOB = '# Réglages\n[job]\ndump_folder = "./résultats 2"\n\n[training]\nsteps = 12\n'


@pytest.mark.parametrize(
    "content",
    [
        JOB.encode(),
        JOB.encode("utf-8-sig"),
        JOB.encode("utf-16"),
        codecs.BOM_UTF16_BE + JOB.encode("utf-16-be"),
        JOB.encode("utf-32"),
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.replace("\n", "\r").encode(),
        JOB.rstrip().encode(),
    ],
    ids=["utf-8", "mark", "utf-16", "utf-16-be", "utf-32", "crlf", "cr", "no-last-newline"],
)
def test_a_file_reads_the_same_however_an_editor_saved_it(load, content):
    config = load(toml=content)
    assert (config.job.dump_folder, config.training.steps) == ("./résultats 2", 12)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("training.steps", '"12"', 12),
        ("training.steps", "1e3", 1000),
        ("training.steps", "2.5e3", 2500),
        ("training.steps", "12.0", 12),
        ("training.steps", "10_000", 10000),
        ("optimizer.lr", '"3e-4"', 3e-4),
        ("optimizer.lr", "1", 1.0),
        ("checkpoint.enable", '"False"', False),
        ("checkpoint.enable", "1", True),
        ("checkpoint.export_dtype", '"BFloat16 "', "bfloat16"),
        ("checkpoint.exclude_from_loading", '"optimizer, LR_scheduler"', ["optimizer", "lr_scheduler"]),
        ("parallelism.pipeline_parallel_schedule", '"1f1b"', "1F1B"),
        ("parallelism.context_parallel_load_balancer", '"None"', None),
        ("activation_checkpoint.mode", '"None"', "none"),
        ("activation_checkpoint.selective_ac_option", "3", "3"),
    ],
)
def test_a_value_with_one_possible_meaning_is_taken(load, key, written, value):
    result = attrgetter(key)(load(toml=f"{key} = {written}"))
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[training]\nstesp = 3", "there is no key training.stesp. Did you mean training.steps"),
        ("[training]\nbatch_sise = 3", "Did you mean training.local_batch_size"),
        ("[training]\nseq-len = 4", "Did you mean training.seq_len"),
        ("[training]\nexpert_parallel_degree = 2", "(expert_parallel_degree under [parallelism])"),
        (
            "[Training]\nsteps = 3",
            "there is no section [Training], so Training.steps is unknown. Did you mean training",
        ),
        ("[checkpoints]\nenable = true", "Did you mean checkpoint.enable"),
        ("steps = 3", "steps stands above the first section. Did you mean training.steps"),
        ("checkpoint = true", "checkpoint is a section, not a key. [checkpoint] has enable,"),
        ("[[training]]\nsteps = 3", "Write [training] once, in single brackets"),
        ("training.steps = 2.5", "training.steps = 2.5 must be a whole number"),
        ("training.steps = true", "training.steps = true must be a whole number"),
        ("training.steps = [3]", "training.steps = [3] must be a whole number"),
        ("training.steps = 10.000", "could be 10 or 10000"),
        ("optimizer.lr = nan", "optimizer.lr = nan must be a number"),
        ("model.flavor = 8", 'must be one string in quotes, such as "8"'),
        ("checkpoint.async_mode = true", "is not one of disabled, async, async_with_pinned_mem"),
        (r'job.dump_folder = "runs\new"', "a backslash starts an escape"),
        (r"job.dump_folder = '.\runs\new'", 'Write "./runs/new"'),
        (r'job.dump_folder = "C:\\runs"', "Windows drive"),
        ("# nothing\n", "the config file is empty"),
        (JOB.encode("cp1252"), "line 1 is not UTF-8 text"),
        ("[job]\n".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ('{"training": {"steps": 3}}', "looks like JSON"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(refusal, toml, message):
    text = refusal(toml=toml)
    assert text.startswith("job.toml: ")
    assert message in text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dataset = “c4”", "curly quotes"),
        ('dataset = "c4”', "curly quotes"),
        ("compile = True", "true or false, in lower case"),
        (r'dataset = "C:\Users\me"', "Use forward slashes"),
        ("dataset = c4", "Put text in quotes"),
        ("steps = 10k", "digits only"),
        ("steps = 10,000", "without commas"),
        ("steps = 010", "leading zeros"),
        ("steps = 10,", "Delete the comma"),
        ("steps =\u00a010", "no-break space"),
        ("global_batch_size = −1", "plain minus"),
        ("max_norm = .5", "a digit on each side"),
        ("dataset_path = None", "TOML has no null"),
        ("steps: 10", "equals sign"),
        ("steps =", "value is missing"),
        ('dataset = "c4', "closing quote"),
        ("[model", "closing bracket"),
        ("// steps = 10", "comment starts with #"),
        ("seq_len = 32", "given twice"),
        ("[training]", "given twice"),
        ("```", "Markdown"),
        ("<<<<<<< HEAD", "merge conflict"),
    ],
)
def test_a_line_that_is_not_toml_is_named_with_its_cause(refusal, line, cause):
    text = refusal(toml=f"[training]\r\nseq_len = 64\r\n{line}\r\ngc_freq = 5\r\n")
    assert text.startswith("job.toml: line 3 is not valid TOML.")
    assert cause in text


def test_a_missing_file_is_refused_with_the_name_of_its_neighbour(refusal, tmp_path):
    (tmp_path / "llama3_8b.toml").write_text(JOB)
    assert "Did you mean 'llama3_8b.toml'?" in refusal("--job.config_file llama3-8b.toml")
    assert "Is a directory" in refusal("--job.config_file .")


def test_a_message_cannot_drive_the_terminal(refusal):
    assert "training.\\x1b[2J" in refusal(toml='[training]\n"\\u001b[2J" = 1')


def test_every_key_of_upstream_loads_with_upstreams_default(load):
    def leaves(table, prefix=""):
        for name, value in table.items():
            yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]

    defaults = {key: value for key, value in leaves(asdict(UpstreamConfig())) if value is not None}
    config = load(toml="\n".join(f"{key} = {as_toml(value)}" for key, value in defaults.items()))
    assert {key: attrgetter(key)(config) for key in defaults} == defaults
