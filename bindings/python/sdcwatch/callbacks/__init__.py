"""Callbacks that watch a trainer's job, and log `Watcher.metrics` wherever it logs."""
