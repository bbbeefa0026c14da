"""Says what a job will need before it starts, by running its steps on tensors that have no memory."""

from fzero.planner.forecast import Forecast
from fzero.planner.rehearsal import plan

__all__ = ["Forecast", "plan"]
