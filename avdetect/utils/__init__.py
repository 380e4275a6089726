"""Utilities that do not depend on media or models: errors, files, devices, threads and downloads."""
