"""Collecting, and the whole job."""

from collections.abc import Iterator

from benchmarks.case import Case, entry
from benchmarks.data import Workload

_TF_AGENTS = "peers.tf_agents_collect"


def collect_with_policies(small: Workload, image: Workload) -> Iterator[Case]:
    for copies in (1, 32):
        ours = [
            entry("ours.collect.with_policies", method, copies=copies, method=method)
            for method in ("run", "collect_step")
        ]
        peers = [
            entry(f"{_TF_AGENTS}.fused", "one call a tick", copies=copies),
            entry("peers.by_hand.collect.one_call", "one XLA call, NumPy rows", copies=copies),
        ]
        title = f"Collect with 4 DQN policies in a free environment, batch of {copies}"
        yield Case(title, "ticks/s", 2, ours, peers)


def collect_at_random(small: Workload, image: Workload) -> Iterator[Case]:
    options = {"copies": 16, "workers": 2}
    ours = [entry("ours.collect.spread", **options)]
    bare = entry("peers.by_hand.bare.spread", "the environment alone", copies=16)
    pools = [
        entry("peers.gymnasium_pool.spread", "AsyncVectorEnv", **options),
        entry(f"{_TF_AGENTS}.spread", "ParallelPyEnvironment", **options),
    ]
    limit = entry("limits.collect.spread", "two bare processes", **options)
    title = "Collect simple_spread, 16 copies"
    yield Case(f"{title} in 2 workers, against other pools", "steps/s", 1, ours, pools, limit)
    yield Case(f"{title} in 2 workers, against one process", "steps/s", 1.7, ours, [bare], limit)
    alone = [entry("ours.collect.spread", copies=16, workers=0)]
    yield Case(f"{title} with no workers", "steps/s", 0.85, alone, limit=bare, against_limit=True)


def whole_job(small: Workload, image: Workload) -> Iterator[Case]:
    ours = [entry("ours.collect.job")]
    stock = [
        entry(f"{_TF_AGENTS}.job", "one call a tick", workers=0),
        entry(f"{_TF_AGENTS}.job", "one call a tick, 2 workers", workers=2),
    ]
    limit = entry("limits.collect.job", "steps and updates alone", workers=2)
    by_hand = entry("peers.by_hand.job.job", "one XLA call, NumPy rows, 2 workers", workers=2)
    title = "The whole job: collect, sample and train 3 DQNs"
    yield Case(title, "steps/s", 2, ours, [*stock, by_hand], limit)
