"""Runs the kernels in Triton's interpreter, less two faults and work that changes no result."""

import dataclasses
import importlib
import os
import pkgutil
from unittest import mock

import numpy as np
import torch


def start():
    # Triton chooses between compiling and interpreting when a kernel is defined.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from triton.runtime import interpreter

        from polarmesh import kernels

        for module in pkgutil.walk_packages(kernels.__path__, "polarmesh.kernels."):
            importlib.import_module(module.name)

    _skip_unread_overflow_checks(interpreter.interpreter_builder)
    _patch_language_once_a_launch(interpreter)
    _type_comparisons_as_booleans(interpreter)
    _round_to_bf16(interpreter)


def _skip_unread_overflow_checks(builder):
    """It repeats each 32-bit sum in 64 bits, for an assertion that only debug mode makes."""
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_a_launch(interpreter):
    """It scans all of `triton.language` on every call of a helper, which is half of its time."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_if_new(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_anew(*arguments, **keywords):
        patched_modules.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_anew


def _type_comparisons_as_booleans(interpreter):
    """It gives a comparison its operands' type, so that a broadcast one is no mask any more."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed(*arguments):
        result = binary_op(*arguments)
        is_boolean = result.data.dtype == bool
        return interpreter.TensorHandle(result.data, interpreter.tl.int1) if is_boolean else result

    interpreter.InterpreterBuilder.binary_op = typed


def _round_to_bf16(interpreter):
    """It truncates, where a GPU rounds to nearest."""
    cast, tl = interpreter.InterpreterBuilder.cast_impl, interpreter.tl

    def rounding(builder, source, dtype):
        if (source.dtype.scalar, dtype.scalar) != (tl.float32, tl.bfloat16):
            return cast(builder, source, dtype)
        rounded = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(rounded.numpy(), tl.bfloat16)

    interpreter.InterpreterBuilder.cast_impl = rounding
