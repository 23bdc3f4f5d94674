import numpy as np
import pyarrow as pa
import pytest

from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.rules.rulebook import HeldBack, HeldBackText
from stream_bandit.errors import InvalidInput
from tests.rules.helpers import cpm
from tests.rules.test_workers import deployment_of


@pytest.mark.parametrize(("used_up", "text"), [([], ""), ([3, 17], "3,17"), (range(12), "xff0f000000")])
def test_decision_names_the_ads_held_back_in_the_shorter_form(used_up, text):
    ads = [cpm(f"ad{n:02}", 1000, max_impressions=0 if n in used_up else 100) for n in reversed(range(40))]
    deployment = deployment_of(*ads, {"ad_id": "a house ad"})
    deployment.request()
    deployment.run()

    [[decision]] = deployment.decisions().values()
    assert decision["held_back"] == text


@pytest.mark.parametrize("share_closed", [0, 0.01, 0.5])
def test_what_is_written_is_read_back(share_closed):
    luck = np.random.default_rng(0)
    holdable = luck.permutation(1000)[:700]
    held_back, closed = HeldBackText(holdable, 1000), np.zeros(1000, bool)
    closed[holdable] = luck.random(700) < share_closed
    own = [luck.choice(holdable, row % 3).tolist() for row in range(20)]
    held = Ragged.from_lengths(np.array([len(row) for row in own]), np.concatenate(own).astype(np.int32))

    offsets, positions = held_back.read(pa.array(held_back.write(HeldBack(closed, held)))[5:])[0]

    read = [set(part) for part in np.split(positions, offsets[1:-1])]
    assert read == [{*row, *np.flatnonzero(closed)} for row in own[5:]]


@pytest.mark.parametrize("text", ["zz", "xf", "1,,2", "-1", "1,xff"])
def test_other_text_is_refused(text):
    with pytest.raises(InvalidInput, match="held_back"):
        HeldBackText(np.arange(8), 8).read(pa.array([text]))
