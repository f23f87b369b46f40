"""The private names of Gluon that the chain uses."""

from triton.experimental.gluon import language as gl

reinterpret = gl.shared_memory_descriptor._reinterpret
