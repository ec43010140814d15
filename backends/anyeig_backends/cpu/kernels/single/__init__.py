"""The solve of one matrix, with its rows along the lanes. `driver.py` lists the stages.

A stage works in one block of scratch memory, which `layout.py` divides. One that threads can share
does one `task` in a call, in the private memory of the thread's `seat`.
"""
