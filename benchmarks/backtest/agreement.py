"""Our estimates beside Open Bandit Pipeline's, on the Open Bandit Dataset's sample logs.

python -m benchmarks.backtest.agreement DATA_FOLDER OBP_PYTHON
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stream_bandit.backtest import evaluate, load_contenders
from stream_bandit.backtest.measures import CLICK_RATE
from stream_bandit.backtest.replay.imputation import RewardModel
from stream_bandit.backtest.replay.steps import steps_of
from stream_bandit.backtest.sources.file import open_file
from stream_bandit.backtest.sources.layout import Layout
from stream_bandit.engine import Options

LAYOUT = Layout({"ad_id": "item_id", "propensity": "propensity_score", "time": "timestamp"})


def inputs_of(log):
    """The log as arrays, with the reward model's prediction for each row and ad."""
    model, steps = RewardModel(len(log.catalog.ad_ids)), []
    for step in steps_of(log):
        reward = step.clicked * 1
        steps.append((reward, step.ad, step.propensity, np.tile(model.predict()[1][:-1], (len(step), 1))))
        model.add(step.ad, step.clicked, step.sample_weight)
    return dict(
        zip(("reward", "action", "pscore", "model"), map(np.concatenate, zip(*steps, strict=True)), strict=True)
    )


def compare(path, ad, obp_python, scratch):
    with open_file(path, Options(), LAYOUT) as log:
        [ours] = evaluate(log, load_contenders([f"fixed:ad={ad}" if ad else "random"]), Options()).findings
        odds = np.array([own == ad or not ad for own in log.catalog.ad_ids])
        np.savez(scratch, odds=np.tile(odds / odds.sum(), (log.rows, 1)), **inputs_of(log))
    theirs = json.loads(
        subprocess.check_output([obp_python, Path(__file__).with_name("obp_peer.py"), "estimates", scratch])
    )
    # Their replay counts plain matches, which is right only for a uniform log and a policy with no randomness.
    for name in ["ips", "snips", "dr"] + ["replay"] * bool(ad and "random" in path.name):
        value = ours.estimates[CLICK_RATE][name].value
        print(f"{path.name} {ours.policy} (ESS {ours.ess:.1f}) {name}: {value:.6%}, off by {value - theirs[name]:.0e}")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for name, ad in (("bts", None), ("bts", "0"), ("random", "0")):
            compare(Path(sys.argv[1], f"open_bandit_{name}.csv"), ad, sys.argv[2], Path(folder, "inputs.npz"))
