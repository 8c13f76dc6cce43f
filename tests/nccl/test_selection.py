from tests.contract import test_steps
from tests.contract.setups import ALL
from tests.harness import selection
from tests.harness.launchers import ROOT


def test_the_contract_still_has_all_that_is_selected_by_name():
    assert [name for name in selection.MAIN_TESTS if not hasattr(test_steps, name)] == []
    named = {*selection.ALSO_ON_A_GPU, *selection.ALSO_ON_THE_STAND_IN, *selection.FOR_OTHER_TESTS}
    named |= set(selection.ROWS_FOR_OLD_NCCL)
    assert all((ROOT / "tests" / file).exists() for file in selection.FILES_FOR_OLD_NCCL)
    assert named - set(map(str, ALL)) == set()
