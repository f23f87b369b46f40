---

device_identification: "cpu_device"

version: "1.1.1"

start_time: "2025-03-01 12:00:00"

events:
  time_points:
    unit: "s"
    values: [0, 1.5, 2.001]
  names: ["sampling_started", "solve", "sampling_stopped"]

sampling_interval:
  unit: "ms"
  values: 500

time_points:
  unit: "s"
  values: [0, 0.5, 1, 1.5, 2]

general:
  name:
    unit: "string"
    values: "Made-up CPU"
  flags:
    unit: "string"
    values: ["fpu", "vme", "de", "pse", "tsc"]
  compute_utilization:
    turbostat_name: "Busy%"
    unit: "percentage"
    values: [1e-05, 10, 20, 30, 40]

power:
  power_usage:
    turbostat_name: "PkgWatt"
    unit: "W"
    values: [40, 40, 60, 60, 60]
  power_total_energy_consumed:
    unit: "J"
    values: [0, 20, 50, 80, 110]

integrated_gpu:
  graphics_power:
    turbostat_name: "GFXWatt"
    unit: "W"
    values: [0.5, 0.5, 0.5, 0.5, 0.5]

---

device_identification: "gpu_nvidia_device_0_23"

version: "1.1.1"

start_time: "2025-03-01 12:00:01"

events:
  time_points:
    unit: "s"
    values: [0, 1.499, 2]
  names: ["sampling_started", "solve", "sampling_stopped"]

sampling_interval:
  unit: "ms"
  values: 500

time_points:
  unit: "s"
  values: [0, 0.5, 1, 1.5, 2]

general:
  name:
    unit: "string"
    values: "Made-up GPU"
  persistence_mode:
    unit: "bool"
    values: true
  compute_utilization:
    unit: "percentage"
    values: [0, 100, 100, 100, 100]
  performance_level:
    unit: "0 - maximum performance; 15 - minimum performance; 32 - unknown"
    values: [0, 0, 0, 0, 0]

clock:
  available_clock_frequencies:
    unit: "MHz"
    values:
      memory_clock_frequency_1215: [210, 225, 1410]
  available_memory_clock_frequencies:
    unit: "MHz"
    values: [1215]
  throttle_reason:
    unit: "bitmask"
    values: ["1", "0", "4", "0", "0"]
  throttle_reason_string:
    unit: "string"
    values: ["GpuIdle", "None", "SwPowerCap", "None", "None"]
  auto_boosted_clock:
    unit: "bool"
    values: [true, true, false, true, true]

power:
  power_usage:
    unit: "W"
    values: [300, 300, 0, 320, 300]
  power_total_energy_consumed:
    unit: "J"
    values: [0, 150, -8123456.5, 460, 610]

memory:
  memory_used:
    unit: "B"
    values: [1000, 2000, 4294967296, 2000, 2000]

temperature:
  temperature:
    unit: "°C"
    values: [60, 61, 0, 63, 64]

---

device_correlation_hints:
  verified: false
