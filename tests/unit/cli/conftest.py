from types import SimpleNamespace

import pytest

from stagewise.cli import main


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process. An exception that it lets out, as a traceback would, fails the test."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code, out=out, err=err)

    return command
