"""What --environment-kwarg can set."""

from typing import Annotated

from harbor.environments.options import EnvironmentOptions
from pydantic import BeforeValidator, Field

from .._harness import IDLE_TIMEOUT


def as_items(value: object) -> object:
    """Let a command line give a list as "a,b"."""
    return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value


Items = Annotated[list[str], BeforeValidator(as_items)]


class Options(EnvironmentOptions):
    backend: str = Field("container", description="container, microvm or vm.")
    network: Items = Field(["internet"], description="The grants of builds, and of phases whose network is public.")
    layers: Items = Field([], description="Layers to stack on every task's image.")
    protect: Items = Field([], description="Paths that root cannot change.")
    hide: Items = Field([], description="Paths that root cannot see.")
    max_procs: int | None = Field(None, description="The limit of processes and threads.")
    job: str | None = Field(None, description="A dsec job, to pause or destroy the sandboxes together.")
    idle_timeout: float | None = Field(IDLE_TIMEOUT, description="Seconds without a request until a sandbox ends.")
