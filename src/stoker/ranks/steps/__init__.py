"""What a GPU does with a batch. A new step is one module here that defines STEP, and one line in STEPS."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from stoker.errors import SetupError

if TYPE_CHECKING:  # importing these starts MPI
    from stoker.ranks.plan import RankPlan
    from stoker.ranks.share import Share
    from stoker.ranks.steps.base import Step
    from stoker.ranks.world import World


class Registration(NamedTuple):
    module: str
    framework: str | None = None  # that it imports, which may take minutes to start


STEPS = {
    "emulate": Registration("emulated"),
    "train": Registration("horovod", "TensorFlow and Horovod"),
}


def start_step(world: "World", plan: "RankPlan", share: "Share") -> "Step":
    module, framework = STEPS[plan.settings.mode]
    if framework:
        world.say(f"starting {framework}")
        world.enter("starting the framework")
    try:
        step: Step = importlib.import_module(f"{__name__}.{module}").STEP(world, plan, share)
    except ImportError as error:
        raise SetupError(f"--mode {plan.settings.mode} needs {framework} (see spack.yaml): {error}") from None
    if framework:
        world.enter("preparing")
    return step
