"""Replays captures for the `sdcwatch` program, which judges the traces.

docs/replay.md is the manual.
"""
