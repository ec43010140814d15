"""The solve of one matrix, with its rows along the lanes. `driver.py` lists the stages.

A stage works in one block of scratch memory, which `layout.py` divides. One that threads can share
ends in (seat, start, stop): it does those of its tasks, in the private memory of that seat.
"""
