"""The parts of Linux that the guard is built on, and that Python's library does not offer.

A system call is a program's request to the kernel, such as "open this file".

- `seccomp` pauses a process at chosen system calls, so that another process can answer them.
- `seccomp_filter` builds the small program that chooses those calls.
- `system_calls` is the table of the calls that concern files.
- `restart` makes a paused process repeat its call with other arguments.
- `mounts` gives a process a private tree of files, in which changes go to another folder.
- `landlock` makes the kernel refuse writes outside a few folders.
- `libc` calls the C library for the others.

The numeric constants are those of Linux's headers, under more readable names.
"""
