"""What a release saved for an optimizer that it did not know loads, and carries on as it did."""

import pytest
import torch
from optimizer_fixtures import CASES, FOLDER, resume

SAVES = [(name, False) for name in CASES] + [(name, True) for name in CASES if not CASES[name][2]]


@pytest.mark.parametrize(("name", "from_state_dict"), SAVES)
def test_a_released_optimizer_state_carries_on(ranks, name, from_state_dict):
    found = ranks.run(CASES[name][0], resume, name, from_state_dict)
    torch.testing.assert_close(found, torch.load(FOLDER / name / "expected.pt"), rtol=0, atol=1e-5)
