"""The sandbox provider "dsec" for Inspect AI, which finds it through an entry point."""

from ._config import DsecConfig
from ._provider import DsecSandboxEnvironment

__all__ = ["DsecConfig", "DsecSandboxEnvironment"]
