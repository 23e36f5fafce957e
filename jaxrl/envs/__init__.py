"""Environments: adapters for other libraries, wrappers, and our own tasks."""

from jaxrl.envs.registry import make_env

__all__ = ["make_env"]
