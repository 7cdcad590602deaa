"""The adapter for a Gymnasium environment with one agent."""

from trajectory_tools.collectors.envs.adapters import Single
from trajectory_tools.collectors.envs.masks import mask_in
from trajectory_tools.collectors.envs.steps import Actions, Traits
from trajectory_tools.collectors.envs.values import one_flag
from trajectory_tools.schema.rows import FIRST, LAST, LONE_AGENT, MID


class Gymnasium(Single):
    traits = Traits(several_agents=False)

    def reset(self, seeds: list[int] | None) -> None:
        observation, info = self.env.reset(seed=seeds[0] if seeds else None)
        if LONE_AGENT not in self.copies.specs:
            observed, acted = self.env.observation_space, self.env.action_space
            self.copies.declare_spaces(LONE_AGENT, observed, acted, mask_in(info), [info])
        self.begin()
        self.put(LONE_AGENT, FIRST, 0.0, 1, observation, info)
        self.commit(over=False)

    def step(self, actions: Actions) -> None:
        action = self.copies.action(LONE_AGENT, actions, self.index)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated is not False or truncated is not False:
            terminated = one_flag(LONE_AGENT, "terminated", terminated)
            truncated = one_flag(LONE_AGENT, "truncated", truncated)
        over = terminated or truncated
        self.put(LONE_AGENT, LAST if over else MID, reward, not terminated, observation, info)
        self.commit(over)
