"""Pictures of results, drawn with matplotlib (the `plot` extra)."""

from invprob.plots._canvas import draw

__all__ = ["draw"]
