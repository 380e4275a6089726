"""Decoding of media files into upright frames and mono audio on one timeline."""
