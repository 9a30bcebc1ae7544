"""Utilities with no domain knowledge: JIT compilation, threads, SIMD, bitsets and database engines."""
