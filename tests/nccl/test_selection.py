from tests.contract import test_steps
from tests.harness.selection import MAIN_TESTS


def test_the_contract_still_has_the_tests_that_are_selected_by_name():
    assert [name for name in MAIN_TESTS if not hasattr(test_steps, name)] == []
