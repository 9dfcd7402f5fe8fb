"""Programs that the harness runs as child processes."""
