"""Run a command over many inputs."""
