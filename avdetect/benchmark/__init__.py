"""Speed benchmarks, each against an unoptimized baseline."""
