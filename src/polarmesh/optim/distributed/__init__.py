"""The step for parameters that several ranks hold: replicas under `comm=`, and DTensors."""
