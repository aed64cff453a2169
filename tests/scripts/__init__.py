"""Programs that `tests.test_processes` runs. Each prints "passed" last."""
