"""Which timetable a saved position goes on under."""

from distinput.errors import CheckpointError
from distinput.pipeline.core.checkpoint import Position
from distinput.sharding.planner import Method
from distinput.sharding.timetable import Layout


def layout_of(start: Position, own: Layout, in_sequence: Method) -> Layout:
    """`own` is the job's layout, and `in_sequence` its method for an epoch begun in the one-process order."""
    if start.layout:
        return Layout.from_json(start.layout, own.routes[0].total)
    return own if not start.step or own.method.one_sequence else Layout(in_sequence, own.groups)


def on_topology(position: Position, own: Layout, in_sequence: Method) -> Position:
    """`position` in terms of the job's workers and replicas."""
    then = layout_of(position, own, in_sequence)
    if then == own:
        return position
    if then.method.by_user or own.method.by_user:
        was = f"on {_describe(then)}" if position.layout else "in the one-process order"
        raise CheckpointError(
            f"The checkpoint was made {was}. Under HINT and OFF it restores only on the same topology, "
            f"not on {_describe(own)}."
        )
    if not position.layout or then.moved is not None or then.groups == own.groups:
        return position
    return position._replace(step=0, layout=Layout(then.method, then.groups, position.step).to_json())


def _describe(layout: Layout) -> str:
    replicas, workers = map(sum, zip(*layout.groups, strict=True))
    return f"{workers} workers and {replicas} replicas, under {layout.method.name}"
