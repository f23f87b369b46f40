from monitor.machines import gpu, nvml, tree  # noqa: F401
