"""Open Bandit Pipeline's side of the benchmarks. It needs PyTorch, so it runs under an interpreter of its own."""

import json
import sys
import time

import numpy as np
from obp import ope
from obp.policy import BernoulliTS, LinUCB
from obp.simulator import replay
from pyarrow import parquet


def speed(path, name):
    """Rows a CPU second for the replay alone: reading the file and estimating are not timed."""
    table = parquet.read_table(path)[: 100_000 if name == "thompson" else 10_000]
    action = table["ad_id"].to_numpy()
    context = np.hstack([np.eye(4)[table[f"f{at}"].to_numpy()] for at in range(4)])
    feedback = {"n_rounds": len(table), "action": action, "context": context, "position": None}
    feedback |= {"reward": table["click"].to_numpy(), "pscore": table["propensity"].to_numpy()}
    replay.tqdm = lambda rows, total: rows  # Release 0.5.7 calls the module of that name, and fails.
    ads, seconds = int(action.max()) + 1, []
    for _ in range(2):
        policy = BernoulliTS(n_actions=ads) if name == "thompson" else LinUCB(dim=16, n_actions=ads, epsilon=1.0)
        start = time.process_time()
        replay.run_bandit_replay(feedback, policy)
        seconds.append(time.process_time() - start)
    print(len(table) / min(seconds))


def estimates(path):
    given = np.load(path)
    inputs = {name: given[name] for name in ("reward", "action", "pscore")}
    inputs |= {"action_dist": given["odds"][..., None], "estimated_rewards_by_reg_model": given["model"][..., None]}
    estimators = {
        "ips": ope.InverseProbabilityWeighting(),
        "snips": ope.SelfNormalizedInverseProbabilityWeighting(),
        "dr": ope.DoublyRobust(),
        "replay": ope.ReplayMethod(),
    }
    print(json.dumps({name: float(own.estimate_policy_value(**inputs)) for name, own in estimators.items()}))


if __name__ == "__main__":
    {"speed": speed, "estimates": estimates}[sys.argv[1]](*sys.argv[2:])
