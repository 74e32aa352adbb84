"""Judging a fit: diagnostics, scores and the export to ArviZ."""
