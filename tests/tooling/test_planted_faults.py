"""CI does not run scripts/plant-faults, so this keeps its faults in step with the sources."""

import runpy

import pytest
from support.common import ROOT

FAULTS = runpy.run_path(str(ROOT / "scripts/plant-faults"))["FAULTS"]


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_has_one_place(name):
    file, right, _ = FAULTS[name]
    assert (ROOT / file).read_text().count(right) == 1
