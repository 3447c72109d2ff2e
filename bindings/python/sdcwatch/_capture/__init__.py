"""Keeps a rank's last steps, and writes one when there is cause. docs/replay.md is the manual."""
