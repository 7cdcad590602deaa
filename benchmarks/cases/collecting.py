"""Collecting, and the whole job."""

from collections.abc import Iterator

from benchmarks.case import Case, entry
from benchmarks.data import Workload


def collect_with_policies(small: Workload, image: Workload) -> Iterator[Case]:
    peer = "peers.tf_agents_collect"
    for copies in (1, 32):
        ours = [
            entry("ours.collect.with_policies", method, copies=copies, method=method)
            for method in ("run", "collect_step")
        ]
        peers = [
            entry(f"{peer}.fused", "one function", copies=copies, xla=False),
            entry(f"{peer}.fused", "one function, XLA policies", copies=copies, xla=True),
        ]
        if copies == 1:
            peers.append(entry(f"{peer}.per_policy", "a function per policy", copies=copies))
        limit = entry("limits.collect.policy_call", "one XLA call", copies=copies)
        yield Case(f"Collect, 4 DQN policies, {copies} env", "ticks/s", 2, ours, peers, limit)


def collect_at_random(small: Workload, image: Workload) -> Iterator[Case]:
    for copies, workers, target in ((1, 0, 0.85), (8, 0, 0.85), (16, 2, 1.6 * 0.85)):
        ours = [
            entry("ours.collect.spread", f"{state=}", copies=copies, workers=workers, state=state)
            for state in (True, False)
        ]
        limit = entry("limits.collect.spread", "bare environment", copies=copies)
        title = f"Collect simple_spread, {copies} env, {workers} workers"
        yield Case(title, "steps/s", target, ours, limit=limit, against_limit=True)
