"""Schedules that carry a scan along its readers, with the loops over its columns outside those over its steps."""
