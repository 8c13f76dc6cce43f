from tests.contract import test_steps
from tests.contract.setups import ALL
from tests.harness import selection


def test_the_contract_still_has_all_that_is_selected_by_name():
    assert [name for name in selection.MAIN_TESTS if not hasattr(test_steps, name)] == []
    named = {*selection.ALSO_ON_A_GPU, *selection.ALSO_ON_THE_STAND_IN, *selection.FOR_OTHER_TESTS}
    assert named - set(map(str, ALL)) == set()
