"""The benchmark harness of ./dev bench, ./dev flame and ./dev experiments."""
