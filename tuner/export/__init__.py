"""Hint files and short config lists distilled from results, and comparisons of results."""
