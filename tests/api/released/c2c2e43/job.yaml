---
rank: 0
sampler_0:
  device_identification: "cpu_device"
  version: "0.1.0"
  start_time: "2026-12-26 08:29:57"
  events:
    time_points:
      unit: "s"
      values: [0.0, 0.001209, 0.302365]
    names: ["sampling_started", "warm", "sampling_stopped"]
  sampling_interval:
    unit: "ms"
    values: 50
  time_points:
    unit: "s"
    values: [0.000969, 0.051134, 0.101188, 0.151172, 0.201142, 0.251159, 0.301153, 0.302171]
  general:
    name:
      unit: "string"
      values: "Intel(R) Xeon(R) Processor @ 2.60GHz"
    vendor_id:
      unit: "string"
      values: "GenuineIntel"
    architecture:
      unit: "string"
      values: "x86_64"
    byte_order:
      unit: "string"
      values: "Little Endian"
    num_cores:
      unit: "int"
      values: 2
    num_threads:
      unit: "int"
      values: 2
    threads_per_core:
      unit: "int"
      values: 1
    cores_per_socket:
      unit: "int"
      values: 2
    num_sockets:
      unit: "int"
      values: 1
    numa_nodes:
      unit: "int"
      values: 1
    flags:
      unit: "string"
      values: ["fpu", "vme", "de", "pse", "tsc", "msr", "pae", "mce", "cx8", "apic", "sep", "mtrr", "pge", "mca", "cmov", "pat", "pse36", "clflush", "mmx", "fxsr", "sse", "sse2", "ss", "ht", "syscall", "nx", "pdpe1gb", "rdtscp", "lm", "constant_tsc", "rep_good", "nopl", "xtopology", "nonstop_tsc", "cpuid", "tsc_known_freq", "pni", "pclmulqdq", "ssse3", "fma", "cx16", "pcid", "sse4_1", "sse4_2", "x2apic", "movbe", "popcnt", "tsc_deadline_timer", "aes", "xsave", "avx", "f16c", "rdrand", "hypervisor", "lahf_lm", "abm", "3dnowprefetch", "cpuid_fault", "ssbd", "ibrs", "ibpb", "stibp", "ibrs_enhanced", "fsgsbase", "tsc_adjust", "bmi1", "avx2", "smep", "bmi2", "erms", "invpcid", "avx512f", "avx512dq", "rdseed", "adx", "smap", "avx512ifma", "clflushopt", "clwb", "avx512cd", "sha_ni", "avx512bw", "avx512vl", "xsaveopt", "xsavec", "xgetbv1", "xsaves", "wbnoinvd", "arat", "avx512vbmi", "umip", "pku", "ospke", "avx512_vbmi2", "gfni", "vaes", "vpclmulqdq", "avx512_vnni", "avx512_bitalg", "avx512_vpopcntdq", "rdpid", "fsrm", "md_clear", "flush_l1d", "arch_capabilities"]
    compute_utilization:
      unit: "percentage"
      values: [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    interrupts:
      unit: "int"
      values: [20, 9, 4, 8, 4, 6, 4, 2]
  clock:
    clock_frequency:
      unit: "MHz"
      values: [2593.906, 2593.906, 2593.906, 2593.906, 2593.906, 2593.906, 2593.906, 2593.906]
  memory:
    memory_total:
      unit: "B"
      values: 25273536512
    swap_memory_total:
      unit: "B"
      values: 0
    memory_used:
      unit: "B"
      values: [533356544, 533356544, 533356544, 533356544, 533356544, 533356544, 533356544, 533356544]
    memory_free:
      unit: "B"
      values: [24740179968, 24740179968, 24740179968, 24740179968, 24740179968, 24740179968, 24740179968, 24740179968]
    swap_memory_used:
      unit: "B"
      values: [0, 0, 0, 0, 0, 0, 0, 0]
    swap_memory_free:
      unit: "B"
      values: [0, 0, 0, 0, 0, 0, 0, 0]
  host: "node1"
  uuid: "cpu"
  polarmesh:
    format_version: 1
    run: null
    title: "sample"
    rank: 0
    world_size: 1
    host: "node1"
    mode: "whole_node"
    unix_time: 1798273797.2352638
    seconds: 0.302365
    complete: true
    notes: ["No GPU is sampled: there is no NVIDIA, AMD or Intel driver, or a variable such as CUDA_VISIBLE_DEVICES hides every GPU.", "No CPU energy: this machine shows no RAPL counters."]
    regions:
    - path: ["step"]
      starts: [0.00123, 0.101535, 0.201811]
      ends: [0.101479, 0.201761, 0.302]
    - path: ["step", "optimizer"]
      starts: [0.001241, 0.101552, 0.201826]
      ends: [0.101452, 0.201733, 0.301981]
    series:
    - name: "loss"
      time_points: [0.101506, 0.201783, 0.302022]
      values: [1.0, 0.5, 0.3333333333333333]
      steps: [0, 1, 2]
