"""Expressions: a statically typed subset of FEEL, compiled to a program that one kernel runs over blocks."""
