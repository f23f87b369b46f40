"""Runs the kernels in Triton's interpreter, less two faults and work that changes no result."""

import dataclasses
import functools
import importlib
import inspect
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
    _remember_lookups(interpreter)
    _type_comparisons_as_booleans(interpreter)
    _round_to_bf16(interpreter)


def _skip_unread_overflow_checks(builder):
    """It repeats each 32-bit sum in 64 bits, for an assertion that only debug mode makes."""
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_a_launch(interpreter):
    """It scans all of `triton.language` on every call of a helper, which is half of its time."""
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    tl, patched = interpreter.tl, set()

    @functools.cache
    def languages_of(function):
        return frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)

    def patch_if_new(function):
        if languages_of(function) in patched:
            return None
        patched.add(languages_of(function))
        return patch_language(function)

    def launch_anew(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_anew


def _remember_lookups(interpreter):
    """It lists the builtins for every launch, and builds a table of dtypes for every value."""
    is_builtin, look_up, dtypes = interpreter.tl.core.is_builtin, interpreter._get_np_dtype, {}

    @functools.cache
    def builtins_of(package):
        return [name for name, _ in inspect.getmembers(package, is_builtin)]

    def patch_builtins(package, builder, scope):
        for name in builtins_of(package):
            if is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, builder, scope)

    def numpy_dtype(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    interpreter._patch_builtin, interpreter._get_np_dtype = patch_builtins, numpy_dtype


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
