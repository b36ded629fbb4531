"""Tags a graph's first and last weights with the task that they were trained for.

A *task* describes a model's inputs and target, with their preprocessing. A *slot* holds one weight, and its tags.

Training an `nn.Module` in place keeps no `Model`. With these tags, saving the module still stores its scaling and its
classes, even as the first or the last part of a larger network. `nn` types a tag only as `Serializable`, and the round
trip through a dict makes it a `Task` again.
"""

from netapix.features.task import NO_TASK, Task
from netapix.nn.graph import Graph

_INPUT_TAG = "input_task"
_OUTPUT_TAG = "output_task"


def write_tags(graph: Graph, task: Task) -> None:
    slots = list(graph.owner_by_slot())
    if slots:
        slots[0].tags[_INPUT_TAG] = task
        slots[-1].tags[_OUTPUT_TAG] = task


def read_tags(graph: Graph) -> Task:
    """A task with the first weight's inputs and the last weight's target. Either is left out if its size is wrong."""
    task = NO_TASK
    slots = list(graph.owner_by_slot())
    if slots and _INPUT_TAG in slots[0].tags:
        input_task = Task.from_dict(slots[0].tags[_INPUT_TAG].to_dict())
        if input_task.input_spec.size == graph.input.size:
            task = task.replace(inputs=input_task.inputs, column_order=input_task.column_order)
    if slots and _OUTPUT_TAG in slots[-1].tags:
        target = Task.from_dict(slots[-1].tags[_OUTPUT_TAG].to_dict()).target
        if target.spec.size == graph.output.size:
            task = task.replace(target=target)
    return task
