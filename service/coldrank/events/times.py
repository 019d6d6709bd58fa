"""The times of events and requests. Their parser is in `kinds`, where the columns of times share it."""

from coldrank.kinds.moments import microseconds, parse_times

__all__ = ["microseconds", "parse_times"]
