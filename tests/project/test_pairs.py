"""The manual's table of which features work together is what trying them gives."""

import pairs
import pytest


@pytest.mark.sampled(17)
@pytest.mark.parametrize("pair", pairs.PAIRS, ids=" and ".join)
def test_a_pair_works_or_is_refused_as_the_manual_says(pair, children, tmp_path):
    assert pairs.try_out(children, pair, tmp_path).partition(":")[0] == pairs.read()[pair]
