"""Scoring labeled clips, and the metrics, audits and tables that are computed from the scores."""
