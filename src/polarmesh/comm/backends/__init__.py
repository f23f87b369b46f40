"""The libraries that move the data. Each implements `comm.transport.Transport`."""
