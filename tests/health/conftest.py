from tests.harm.conftest import clean_process, entry_point  # noqa: F401
