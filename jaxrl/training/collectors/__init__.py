"""Collectors, which gather rollouts from a batch of environments.

They know nothing of losses or of how a run is stored.
"""
