"""The scoring core: a C library, how it is built, and how Python reaches it."""
