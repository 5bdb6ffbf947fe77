import pytest

import stagewise
from tests.unit.tools import samples


@pytest.fixture(params=["stagewise", "stock DCP"])
def save(request):
    """Saves a model in our format, then as stock DCP does."""

    def saved(model, path):
        if request.param == "stagewise":
            stagewise.save(path, model=model)
        else:
            samples.stock_save(model.state_dict(), path)
        return path

    return saved
