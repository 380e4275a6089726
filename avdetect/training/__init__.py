"""One Lightning loop for every detector."""
