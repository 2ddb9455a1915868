"""report.html, with its figures and numbers. docs/reference/reports.md describes it.

`page`, `publishing` and `figures` know nothing of runs. `contents` says what a run's page holds.
"""
