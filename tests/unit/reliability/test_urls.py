import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import stagewise
from stagewise import ConfigError, StorageError
from stagewise.checkpoint.storage import open_store
from tests.unit.reliability.runs import Run, damage, tree

SECRET = "hunter2"


class Vault(LocalFileSystem):
    """A driver that, as SFTP's does, takes credentials from the URL. It keeps its files on the local disk."""

    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"].partition("?")[0]


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("vault", Vault, clobber=True)
    return f"vault://me:{SECRET}@host{tmp_path}?token={SECRET}x"


def test_no_secret_of_the_url_reaches_a_file_a_report_or_the_log(url, tmp_path, caplog):
    caplog.set_level("INFO", "stagewise")
    run = Run()
    with run.checkpointer(url) as checkpointer:
        reports = [run.save(checkpointer, step) for step in (1, 2)]
        damage(tmp_path / "step-2", "data", "flip")
        reports.append(checkpointer.resume())
        claim = (tmp_path / ".stagewise-claim").read_text()
    assert f"vault://host{tmp_path}/step-2 is marked" in caplog.text
    assert SECRET not in f"{reports}{caplog.text}{tree(tmp_path)}{claim}"


def test_a_secret_that_the_driver_repeats_reaches_no_message_or_traceback(url, monkeypatch, caplog):
    def refuse(*_):
        raise ConnectionError(f"login me/{SECRET} with {SECRET}x failed")

    monkeypatch.setattr(Vault, "pipe_file", refuse)
    with pytest.raises(StorageError, match="login") as caught:
        stagewise.save(url, model=Run().model)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket/run", f"s3://bucket/run?X-Amz-Signature={SECRET}"])
def test_credentials_in_an_s3_url_are_refused_unrepeated(url):
    with pytest.raises(ConfigError, match="AWS_ACCESS_KEY_ID") as caught:
        open_store(url)
    assert SECRET not in str(caught.value)


def test_an_unknown_protocol_is_refused_without_its_secret():
    url = f"nosuch://me:{SECRET}@host/run"
    with pytest.raises(ConfigError, match="fsspec driver") as caught:
        open_store(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_url_that_went_through_pathlib_does_not_become_a_local_folder():
    with pytest.raises(ConfigError, match="as a string"):
        open_store(Path("s3://bucket/run"))


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "run").write_text("")
    with pytest.raises(StorageError, match="A file stands where a folder is needed"):
        Run().checkpointer(tmp_path / "run")
