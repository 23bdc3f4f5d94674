"""The Python `Engine`, deciding and learning, beside MABWiser and Vowpal Wabbit in the same process."""

import time
from itertools import count, cycle

import numpy as np
from mabwiser.mab import MAB, LearningPolicy

from benchmarks.speed import report, traffic
from benchmarks.speed.peers.vowpal import Vowpal
from stream_bandit import Engine

_BATCH, _TIMED_S = 1000, 0.25
_MABWISER = {
    "thompson": LearningPolicy.ThompsonSampling(),
    "ucb1": LearningPolicy.UCB1(),
    "epsilon-greedy": LearningPolicy.EpsilonGreedy(),
    "greedy": LearningPolicy.EpsilonGreedy(epsilon=0),
    "softmax": LearningPolicy.Softmax(),
    "random": LearningPolicy.Random(),
    "linucb": LearningPolicy.LinUCB(),
}


def _calls(size, number):
    """Inputs made beforehand: request ids, context codes, and which rows are clicked."""
    rng = np.random.default_rng(1)
    ids = np.reshape(traffic.uuids(rng, size * number).to_pylist(), (number, size)).tolist()
    return [(batch, traffic.context_codes(rng, size, 4), rng.random(size) < traffic.CLICK_RATE) for batch in ids]


def _context(codes):
    """A list for each feature, or for a single request one value."""
    columns = {f"f{at}": [f"v{code}" for code in column] for at, column in enumerate(codes.T.tolist())}
    return columns if len(codes) > 1 else {name: value for name, [value] in columns.items()}


def ours(policy, ads, calls, contextual):
    engine = Engine(policy, window_s=60, seed=1)
    engine.upsert_ads([{"ad_id": ad} for ad in ads])
    prepared = cycle(
        [(ids, _context(codes) if contextual else None, np.array(ids)[hit].tolist()) for ids, codes, hit in calls]
    )
    # An id comes round again only after ten minutes of event time, by when it has been forgotten.
    clock = count(1_750_000_000_000, 600_000 // len(calls))

    def step():
        (ids, context, clicked), now = next(prepared), next(clock)
        engine.decide(ids, now, context=context)
        if clicked:
            engine.observe_clicks(clicked, now + 1)

    return step


def mabwiser(policy, ads, calls, contextual):
    """It learns each reward at once, with no join to do. Contexts come ready one-hot encoded."""
    bandit = MAB(ads, _MABWISER[policy], seed=1)
    sizes = np.max([codes.max(axis=0) for _, codes, _ in calls], axis=0) + 1

    def matrix(codes):
        if not contextual:
            return np.zeros((len(codes), 1))
        return np.hstack([np.eye(size)[column] for size, column in zip(sizes, codes.T, strict=True)])

    prepared = cycle([(matrix(codes), hit.astype(int)) for _, codes, hit in calls[:20]])
    bandit.fit(ads, [0] * len(ads), np.zeros((len(ads), sizes.sum())) if contextual else None)

    def step():
        contexts, rewards = next(prepared)
        bandit.partial_fit(np.array(bandit.predict(contexts)), rewards, contexts if contextual else None)

    return step


def vowpal(ads, calls):
    model = Vowpal(ads)
    prepared = cycle([(_context(codes), int(hit[0])) for _, codes, hit in calls])

    def step():
        context, click = next(prepared)
        model.learn(model.choose(context)[2], click)

    return step


def per_cpu_second(step):
    began, steps = time.process_time(), 0
    while (elapsed := time.process_time() - began) < _TIMED_S:
        step()
        steps += 1
    return steps / elapsed


def _side_by_side(one, other, size, rounds, calls_before=300):
    for _ in range(calls_before):  # Compiles or loads each kernel. Batches also fill the window.
        one()
    other()
    rates = np.array([(per_cpu_second(one), per_cpu_second(other)) for _ in range(rounds)]).T * size
    return report.spread(rates[0]), report.spread(rates[1]), report.ratios(*rates)


def engine(_services, options):
    calls = _calls(_BATCH, 500)
    report.table("Engine, batches of 1,000, in requests per CPU second", "Policy", "Ads", "Ours", "MABWiser", "Ratio")
    for policy in (name for name in options.policy or _MABWISER if name in _MABWISER):
        for size in (10, 100, 1000):
            given = policy, traffic.Shape(ads=size).ad_ids, calls, policy == "linucb"
            report.row(policy, f"{size:,}", *_side_by_side(ours(*given), mabwiser(*given), _BATCH, options.rounds))

    calls, ads = _calls(1, 60_000), traffic.Shape().ad_ids
    columns = "Policy", "Requests before", "Ours", "Vowpal Wabbit", "Ratio"
    report.table("Engine, one request a call, in requests per CPU second", *columns)
    for policy in options.policy or ("auto", "thompson"):
        for before in (300, 20_000):  # A new engine refits often. After 20,000 requests its window is full.
            contenders = ours(policy, ads, calls, True), vowpal(ads, calls)
            report.row(policy, f"{before:,}", *_side_by_side(*contenders, 1, options.rounds, before))
