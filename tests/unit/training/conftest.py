from tests.unit.pipeline.conftest import one_thread  # noqa: F401
