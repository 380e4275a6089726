"""Output for people: evidence reports, plots and the results page."""
