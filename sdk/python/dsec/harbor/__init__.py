"""Runs Harbor's tasks on dsec: `harbor run --env dsec.harbor:Environment`."""

from ._environment import Environment
from ._verifier import CleanVerifier

__all__ = ["CleanVerifier", "Environment"]
