"""The table of metrics: hws's names, categories and units, and the few that polarmesh adds."""

from dataclasses import dataclass

CATEGORIES = ("general", "clock", "power", "memory", "temperature", "idle_states")

POWER = "power_usage"
ENERGY = "power_total_energy_consumed"
ENERGY_SOURCE = "power_energy_source"
UTILIZATION = "compute_utilization"
MEMORY = "memory_used"
THROTTLE_BITS = "throttle_reason"
THROTTLE_TEXT = "throttle_reason_string"
THROTTLED = "throttled"

# The values of ENERGY_SOURCE.
COUNTER = "counter"
INTEGRATED = "integrated"

# A counter that stands still for this long is frozen. NVML's, the slowest, moves every 0.1 s or so.
FROZEN_SECONDS = 0.5

# Why clocks are held down, from the most harmless to the worst.
POWER_CAP, UNKNOWN_CAUSE = "power cap", "unknown cause"
THROTTLE_CAUSES = (POWER_CAP, UNKNOWN_CAUSE, "hardware slowdown", "power brake", "overheating")
# The bits of THROTTLE_BITS for each. Others, such as "idle", hold nothing back.
_THROTTLE_MASKS = {
    "nvidia": {POWER_CAP: 0x4, "hardware slowdown": 0x8, "power brake": 0x80, "overheating": 0x60},
    "intel": {POWER_CAP: 0x287, "power brake": 0x10, "overheating": 0x108},
}


def throttle_masks(identification: str) -> dict[str, int]:
    """A device's bits for each cause that it tells, in the order of `THROTTLE_CAUSES`."""
    return _THROTTLE_MASKS.get(identification.removeprefix("gpu_").partition("_")[0], {})


def longest_gap(spacing: float) -> float:
    """The longest time that two readings cover, where they are usually `spacing` apart."""
    return max(2.0, 5 * spacing)


@dataclass(frozen=True)
class Metric:
    """One quantity, fixed or sampled. Its values are numbers in `unit`, or strings."""

    name: str
    category: str
    unit: str


# Category, then unit, then names.
_TABLE = {
    "general": {
        "string": "architecture byte_order vendor_id name flags driver_version",
        "bool": "persistence_mode",
        "int": "num_cores num_threads threads_per_core cores_per_socket num_sockets numa_nodes "
        "performance_level interrupts",
        "percentage": "compute_utilization memory_utilization "
        "sm_activity sm_occupancy tensor_activity dram_activity",
    },
    "clock": {
        "MHz": "clock_frequency_min clock_frequency_max memory_clock_frequency_min "
        "memory_clock_frequency_max sm_clock_frequency_max "
        "clock_frequency memory_clock_frequency sm_clock_frequency",
        "bitmask": "throttle_reason",
        "string": "throttle_reason_string",
        "bool": "throttled",
    },
    "power": {
        "W": "power_management_limit power_enforced_limit "
        "power_usage system_power_usage core_power dram_power",
        "J": "power_total_energy_consumed",
        "string": "power_measurement_type power_energy_source",
    },
    "memory": {
        "B": "memory_total swap_memory_total memory_used memory_free "
        "swap_memory_used swap_memory_free",
        "int": "num_pcie_lanes_max pcie_link_generation_max num_pcie_lanes pcie_link_generation",
        "Bit": "memory_bus_width",
        "B/s": "pcie_tx_throughput pcie_rx_throughput nvlink_tx_throughput nvlink_rx_throughput",
    },
    "temperature": {
        "int": "num_fans",
        "°C": "temperature_max memory_temperature_max "
        "temperature memory_temperature hotspot_temperature",
        "percentage": "fan_speed_percentage",
    },
}

METRICS = {
    name: Metric(name, category, unit)
    for category, units in _TABLE.items()
    for unit, names in units.items()
    for name in names.split()
}


def metric(name: str) -> Metric:
    """The table's row for `name`, which may also be `idle_state_<S>[_percentage]`."""
    if name in METRICS:
        return METRICS[name]
    if name.startswith("idle_state_"):
        return Metric(name, "idle_states", "percentage" if name.endswith("_percentage") else "int")
    raise ValueError(f"{name!r} is not in the table of metrics")
