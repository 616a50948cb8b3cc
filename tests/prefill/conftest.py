from tests.generation.support import pytest_generate_tests  # noqa: F401
