"""Watching and steering a training run."""
