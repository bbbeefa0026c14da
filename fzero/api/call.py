"""What every call that communicates does first."""

from collections.abc import Sequence

from fzero.comm.calls import Call, on_all_ranks
from fzero.comm.control import ControlGroup
from fzero.errors import FzeroError
from fzero.lowering.plan import Plan
from fzero.params.context import current_context
from fzero.state.store import Store
from fzero.state.train_state import TrainState, topology_of


def control_of(states: Sequence[object]) -> ControlGroup:
    """The ranks of the first of `states` that is one, even if it is unusable: they must hear of that."""
    control = next((topology_of(x).control for x in states if isinstance(x, TrainState)), None)
    control = control or ControlGroup()
    Call.current().solitary = not control.connected
    return control


def open_call(
    control: ControlGroup,
    stores: Sequence[Store],
    value: int = 0,
    error: Exception | None = None,
    nests: bool = False,
) -> int:
    """Checks that all ranks make this call on the same states, and brings stale weights up to date.

    It returns the greatest `value` of any rank. An `error` of any rank is raised on all. Only a call that
    `nests` may be made inside a loss.
    """
    call = Call.current().name
    if current_context() and not (control.alone or nests):
        raise FzeroError(
            f"{call} communicates, so it cannot run inside a loss; pass the state as an argument of the step"
        )
    digest = hash(tuple((x.plan.digest, x.history.calls, *x.hyperparams.values()) for x in stores)) >> 2
    votes = control.vote(error=error, value=value, states=digest, stale=any(s.stale for s in stores))
    if not votes["states"].agreed:
        problem = f"the ranks gave {call} different states, or states of different steps or hyperparams"
        raise on_all_ranks(FzeroError(f"{problem}; pass the same on all"))
    _check_meshes([store.plan for store in stores])
    if votes["stale"].high:
        with control.together():
            for store in stores:
                store.cast_weights(store.plan.trained)
        for store in stores:
            store.gather_weights()
            store.stale = False
    return votes["value"].high


def _check_meshes(plans: Sequence[Plan]) -> None:
    """The axes of a call are those of its first state."""
    for plan in plans[1:]:
        lead, axes = plans[0], plan.split_axes
        if axes and (
            plan.mesh != lead.mesh
            or axes.intersection(lead.shared_axes) != set(plan.shared_axes)
            or plan.serves_blocks > lead.serves_blocks
        ):
            problem = f"a state is split along {sorted(axes)}, but the call's first state is not split alike"
            raise on_all_ranks(
                FzeroError(f"{problem}; give both chains the same mesh, and splits on those axes")
            )
