"""The adapter for a Gymnasium environment with one agent."""

from trajectory_tools.collectors.envs.adapters import Single
from trajectory_tools.collectors.envs.masks import mask_in
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.collectors.envs.values import one_flag
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT, MID

_OLD_GYM = (
    "If this environment has the old Gym API, port it to Gymnasium's, or wrap it in Shimmy's "
    "GymV21CompatibilityV0."
)


class Gymnasium(Single):
    traits = Traits(several_agents=False)

    def reset(self, seeds: list[int] | None) -> None:
        outcome = self.env.reset(seed=seeds[0] if seeds else None)
        if not isinstance(outcome, tuple | list) or len(outcome) != 2:
            raise ValueError(f"expected (observation, info) from reset(). {_OLD_GYM}")
        observation, info = outcome
        if LONE_AGENT not in self.copies.specs:
            observed, acted = self.env.observation_space, self.env.action_space
            self.copies.declare_spaces(LONE_AGENT, observed, acted, mask_in(info), [info])
        self.begin()
        self.put(LONE_AGENT, FIRST, 0.0, 1, observation, info)
        self.commit(over=False)

    def step(self, actions: Actions) -> None:
        action = self.copies.action(LONE_AGENT, actions, self.index)
        outcome = self.env.step(action)
        if len(outcome) != 5:
            raise ValueError(f"expected 5 values from step(), found {len(outcome)}. {_OLD_GYM}")
        observation, reward, terminated, truncated, info = outcome
        if terminated is not False or truncated is not False:
            terminated = one_flag(LONE_AGENT, "terminated", terminated)
            truncated = one_flag(LONE_AGENT, "truncated", truncated)
        over = terminated or truncated
        self.put(LONE_AGENT, LAST if over else MID, reward, not terminated, observation, info)
        self.commit(over)
