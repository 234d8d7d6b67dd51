"""An Inspect task whose model works in a dsec sandbox: inspect eval examples/inspect_task.py --model MODEL"""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def add_up() -> Task:
    question = "What do the numbers in numbers.txt add up to?"
    return Task(
        dataset=[Sample(question, target=str(3 * n), files={"numbers.txt": f"{n}\n{2 * n}\n"}) for n in (14, 333)],
        solver=[use_tools(bash(timeout=30)), generate()],
        scorer=includes(),
        sandbox="dsec",
    )
