"""Saved fits. docs/format.md describes the file."""
