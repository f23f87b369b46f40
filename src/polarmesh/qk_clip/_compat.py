"""The private torch names that QK-clip uses."""

import torch


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
