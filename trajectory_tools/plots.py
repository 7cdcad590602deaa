"""Pictures of experience. They need the `plot` extra, and no screen."""

try:
    from trajectory_tools.analysis.figures import Figure, Gif
    from trajectory_tools.analysis.plot_episodes import returns, timeline
    from trajectory_tools.analysis.plot_observations import filmstrip, gif, window
except ModuleNotFoundError as error:
    raise ImportError("plots need Matplotlib: install the `plot` extra") from error

__all__ = ["Figure", "Gif", "filmstrip", "gif", "returns", "timeline", "window"]
