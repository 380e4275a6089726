"""Presentation of results: their wording, the evidence report, and the ranking of several files."""
