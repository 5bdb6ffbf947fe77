"""For tables of cases that are too long for each change: CI runs a sample, and the nightly run has the rest."""

import pytest


def case(*values, in_ci, id=None):
    return pytest.param(*values, id=id, marks=() if in_ci else pytest.mark.nightly)
