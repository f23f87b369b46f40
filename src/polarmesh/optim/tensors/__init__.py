"""How a tensor lies on a mesh, and small copies between the host and a device."""
