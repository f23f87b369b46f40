"""Runs the kernels in Triton's interpreter, less two kinds of work that change no result."""

import dataclasses
import importlib
import os
import pkgutil
from unittest import mock


def start():
    # Triton chooses between compiling and interpreting when a kernel is defined.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        from triton.runtime import interpreter

        from polarmesh import kernels

        for module in pkgutil.walk_packages(kernels.__path__, "polarmesh.kernels."):
            importlib.import_module(module.name)

    _skip_unread_overflow_checks(interpreter.interpreter_builder)
    _patch_language_once_a_launch(interpreter)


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
