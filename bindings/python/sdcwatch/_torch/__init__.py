"""Hooks into torch itself."""
