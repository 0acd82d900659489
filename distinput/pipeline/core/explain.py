"""A plan as text."""

from distinput.pipeline.core.node import Node


def explain(plan: Node) -> str:
    """One line for each operation, sources first. The inputs of a zip or a mix are indented."""
    if len(plan.inputs) > 1:
        above = ["- " + explain(node).replace("\n", "\n  ") for node in plan.inputs]
    else:
        above = [explain(node) for node in plan.inputs]
    return "\n".join([*above, plan.describe()])
