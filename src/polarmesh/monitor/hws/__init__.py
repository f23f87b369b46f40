"""The YAML layout of hws (SC-SGS/hardware_sampling), read and written."""
